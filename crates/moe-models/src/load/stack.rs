//! One tensor of a layer, `[matrices, rows, columns]`, from the tensors on disk that make it up.

use std::ops::Range;

use moe_core::internal::Format;
use moe_core::{Backend, DType, Result, Tensor, convert, convert_into};

use crate::container::{BlockTensors, StoredTensor};
use crate::quant::{self, Expected, Quantization, Storage};

/// How a stack may lie on disk.
#[derive(Clone, Copy, Default)]
pub(super) struct Arrangement<'a> {
    /// Whether dense matrices are stored `[columns, rows]`.
    pub is_transposed: bool,
    /// Whether gate and up rows alternate.
    pub is_interleaved: bool,
    /// Whether the rows hold both the gate and the up projection.
    pub has_gate_and_up: bool,
    /// The checkpoint's settings, for a stack that may be quantised.
    pub quantization: Option<&'a Quantization>,
}

/// A tensor on disk, which has some rows of one matrix or of all.
#[derive(Clone)]
pub(super) struct Piece {
    pub values: StoredTensor,
    /// None if the values are dense.
    pub storage: Option<Storage>,
    pub matrices: Range<usize>,
    pub first_row: usize,
}

/// One matrix of a piece.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub piece: &'a Piece,
    /// Its place in the piece.
    pub source: usize,
    /// Its place among the matrices that are loaded.
    pub target: usize,
}

pub(super) struct Stack {
    shape: [usize; 3],
    rows_per_piece: usize,
    is_transposed: bool,
    is_interleaved: bool,
    /// There is at least one. Those with the same rows are all dense, or all have one format.
    pieces: Vec<Piece>,
}

pub(super) fn common_dtype(first: DType, second: DType) -> DType {
    if first == second { first } else { DType::F32 }
}

impl Piece {
    fn format(&self) -> Option<Format> {
        self.storage.as_ref().and_then(Storage::format)
    }

    /// Its matrix number `index`, if it has no format.
    fn load_matrix<B: Backend>(&self, device: &B, index: usize, shape: &[usize]) -> Result<Tensor<B>> {
        match &self.storage {
            Some(Storage::Decoded(scales)) => {
                Tensor::from_slice(device, &scales.decode(&self.values, index)?, shape)
            }
            _ => self.values.load(device, index..index + 1, self.matrices.len(), shape),
        }
    }
}

impl Stack {
    /// Takes the tensors `names`, whose rows follow each other, from `block`. It checks headers and reads no weight.
    pub fn take(
        block: &mut BlockTensors,
        names: &[&str],
        shape: [usize; 3],
        arrangement: Arrangement<'_>,
    ) -> Result<Self> {
        let Arrangement { is_transposed, is_interleaved, has_gate_and_up, quantization } = arrangement;
        let (rows_per_piece, mut pieces) = (shape[1] / names.len(), Vec::<Piece>::new());
        for (index, name) in names.iter().enumerate() {
            let matrices = if name.contains("{e}") { 1 } else { shape[0] };
            let expected = Expected {
                shape: [matrices, rows_per_piece, shape[2]],
                is_transposed,
                has_gate_and_up: has_gate_and_up && names.len() == 1 && !is_interleaved,
            };
            let start = pieces.len();
            for first in (0..shape[0]).step_by(matrices) {
                let name = name.replace("{e}", &first.to_string());
                let (values, storage) = match quantization {
                    Some(quantization) => quant::take_weights(block, &name, expected, quantization)?,
                    None => (take_dense(block, &name, expected)?, None),
                };
                let piece = Piece {
                    values,
                    storage,
                    matrices: first..first + matrices,
                    first_row: index * rows_per_piece,
                };
                if let Some(other) = pieces.get(start).filter(|other| other.format() != piece.format()) {
                    let like = format!("{} like `{}`", other.values.format(), other.values.name);
                    return Err(piece.values.wrong_type(&like));
                }
                pieces.push(piece);
            }
        }
        Ok(Self { shape, rows_per_piece, is_transposed, is_interleaved, pieces })
    }

    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    pub fn rows_per_piece(&self) -> usize {
        self.rows_per_piece
    }

    pub fn is_interleaved(&self) -> bool {
        self.is_interleaved
    }

    /// The name of the tensor that has this row of this matrix.
    pub fn name_of_row(&self, matrix: usize, row: usize) -> &str {
        let has_row = |piece: &&Piece| piece.matrices.contains(&matrix) && piece.first_row <= row;
        &self.pieces.iter().rfind(has_row).unwrap_or(&self.pieces[0]).values.name
    }

    /// The format of each tensor, or none for a dense one.
    pub fn formats(&self) -> impl Iterator<Item = Option<Format>> {
        self.pieces.iter().map(Piece::format)
    }

    /// The format of its first rows, if they are quantised.
    pub fn format(&self) -> Option<Format> {
        self.pieces[0].format()
    }

    pub fn is_quantized(&self) -> bool {
        self.formats().any(|format| format.is_some())
    }

    /// A dtype that holds every dense piece, if there is any.
    pub fn dtype(&self) -> Option<DType> {
        let dense = self.pieces.iter().filter(|piece| piece.format().is_none());
        let dtype =
            |piece: &Piece| piece.storage.as_ref().map_or(piece.values.float_dtype(), |_| Some(DType::BF16));
        dense.filter_map(dtype).reduce(common_dtype)
    }

    /// Halves that differ give `q4_k + q5_k`.
    pub fn format_name(&self) -> String {
        let name = |piece: &Piece| {
            piece
                .storage
                .as_ref()
                .map_or_else(|| piece.values.format(), |storage| storage.format_name().into())
        };
        let mut names: Vec<_> =
            self.pieces.iter().filter(|piece| piece.matrices.start == 0).map(name).collect();
        names.dedup();
        names.join(" + ")
    }

    /// The gate and the up projection, if they are in different tensors.
    pub fn halves(&self) -> Option<[Self; 2]> {
        let ([matrices, rows, columns], width) = (self.shape, self.rows_per_piece);
        let half = |first_row| {
            let own = self.pieces.iter().filter(|piece| piece.first_row == first_row);
            let pieces = own.map(|piece| Piece { first_row: 0, ..piece.clone() }).collect();
            Self { shape: [matrices, width, columns], pieces, ..*self }
        };
        (rows == 2 * width).then(|| [0, width].map(half))
    }

    /// Its tensor, if it is a single one of GGUF's blocks.
    pub fn whole_blocks(&self) -> Option<&StoredTensor> {
        let [Piece { values, storage: Some(Storage::GgufBlocks(..)), .. }] = self.pieces.as_slice() else {
            return None;
        };
        Some(values)
    }

    pub fn stored_bytes(&self) -> usize {
        let bytes_of = |piece: &Piece| {
            piece.storage.as_ref().map_or(piece.values.bytes.len(), |storage| storage.bytes(&piece.values))
        };
        self.pieces.iter().map(bytes_of).sum()
    }

    /// The matrices `held` of a dense stack, in `dtype` or else in its own. No other is touched.
    pub fn load_dense<B: Backend>(
        &self,
        device: &B,
        dtype: Option<DType>,
        held: Range<usize>,
    ) -> Result<Tensor<B>> {
        let (dtype, rows) = (dtype.or(self.dtype()).unwrap_or(DType::F32), self.rows_per_piece);
        let shape @ [.., columns] = [held.len(), self.shape[1], self.shape[2]];
        if let ([piece @ Piece { storage: None, .. }], false) =
            (self.pieces.as_slice(), self.is_transposed || self.is_interleaved)
        {
            let whole = piece.values.load(device, held, piece.matrices.len(), &shape)?;
            return if whole.dtype() == dtype { Ok(whole) } else { convert(device, &whole, dtype) };
        }
        // Each matrix is unmapped once it is copied, so memory holds the weights only once.
        let (mut stack, halves) =
            (Tensor::empty(device, dtype, &shape)?, 1 + usize::from(self.is_interleaved));
        for Matrix { piece, source, target } in self.matrices(held) {
            let shape = if self.is_transposed { [columns, rows] } else { [rows, columns] };
            let matrix = piece.load_matrix(device, source, &shape)?;
            let view = matrix.view().transpose(0, usize::from(self.is_transposed))?;
            for half in 0..halves {
                let own = view.reshape(&[rows / halves, halves, columns])?.transpose(0, 1)?.select(half)?;
                let out = stack.view_mut().select(target)?;
                convert_into(
                    device,
                    out.narrow(0, piece.first_row + half * rows / halves, rows / halves)?,
                    own,
                )?;
            }
        }
        Ok(stack)
    }

    /// Each piece's matrices that are among `held`.
    pub fn matrices(&self, held: Range<usize>) -> impl Iterator<Item = Matrix<'_>> {
        self.pieces.iter().flat_map(move |piece| {
            let (own, first_held) = (&piece.matrices, held.start);
            let both = own.start.max(held.start)..own.end.min(held.end);
            both.map(move |matrix| Matrix { piece, source: matrix - own.start, target: matrix - first_held })
        })
    }
}

fn take_dense(block: &mut BlockTensors, name: &str, expected: Expected) -> Result<StoredTensor> {
    let values = block.take(name)?;
    values.expect_dense()?;
    expected.check(&values).map(|()| values)
}
