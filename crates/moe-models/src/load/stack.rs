//! One tensor of a layer, `[matrices, rows, columns]`, from the tensors on disk that make it up.

use std::ops::Range;

use moe_core::internal::Format;
use moe_core::{Backend, DType, OwnedWeights, Result, Tensor, convert, convert_into};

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
struct Piece {
    values: StoredTensor,
    /// None if the values are dense.
    storage: Option<Storage>,
    matrices: Range<usize>,
    first_row: usize,
}

/// One matrix of a piece.
struct Matrix<'a> {
    piece: &'a Piece,
    /// Its place in the piece.
    source: usize,
    /// Its place among the matrices that are loaded.
    target: usize,
}

pub(super) struct Stack {
    shape: [usize; 3],
    rows_per_piece: usize,
    is_transposed: bool,
    is_interleaved: bool,
    /// There is at least one, and all are dense or all have one format.
    pieces: Vec<Piece>,
}

pub(super) fn common_dtype(first: DType, second: DType) -> DType {
    if first == second { first } else { DType::F32 }
}

impl Piece {
    fn format(&self) -> Option<Format> {
        self.storage.as_ref().map(Storage::format)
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
                has_gate_and_up: has_gate_and_up && names.len() == 1,
            };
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
                if let Some(other) = pieces.first().filter(|other| other.format() != piece.format()) {
                    let like = format!("{} like `{}`", other.values.format(), other.values.name);
                    return Err(piece.values.wrong_type(&like));
                }
                pieces.push(piece);
            }
        }
        Ok(Self { shape, rows_per_piece, is_transposed, is_interleaved, pieces })
    }

    /// Its format, if it is quantised.
    pub fn format(&self) -> Option<Format> {
        self.pieces[0].format()
    }

    /// A dtype that holds every piece, if it is dense.
    pub fn dtype(&self) -> Option<DType> {
        let dtypes = self.pieces.iter().filter_map(|piece| piece.values.float_dtype());
        dtypes.reduce(common_dtype).filter(|_| self.format().is_none())
    }

    pub fn format_name(&self) -> String {
        self.format().map_or_else(|| self.pieces[0].values.format(), |format| format.name().into())
    }

    pub fn stored_bytes(&self) -> usize {
        let bytes_of =
            |piece: &Piece| piece.values.bytes.len() + piece.storage.as_ref().map_or(0, Storage::extra_bytes);
        self.pieces.iter().map(bytes_of).sum()
    }

    /// The matrices `held`: in their own format if they are quantised, or else as [`load_dense`](Self::load_dense).
    pub fn load_weights<B: Backend>(
        &self,
        device: &B,
        dtype: Option<DType>,
        held: Range<usize>,
    ) -> Result<OwnedWeights<B>> {
        match self.format() {
            Some(format) => self.load_quantized(device, format, held),
            None => Ok(self.load_dense(device, dtype, held)?.into()),
        }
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
        if let ([piece], false) = (self.pieces.as_slice(), self.is_transposed || self.is_interleaved) {
            let whole = piece.values.load(device, held, piece.matrices.len(), &shape)?;
            return if whole.dtype() == dtype { Ok(whole) } else { convert(device, &whole, dtype) };
        }
        // Each matrix is unmapped once it is copied, so memory holds the weights only once.
        let (mut stack, halves) =
            (Tensor::empty(device, dtype, &shape)?, 1 + usize::from(self.is_interleaved));
        for Matrix { piece, source, target } in self.matrices(held) {
            let shape = if self.is_transposed { [columns, rows] } else { [rows, columns] };
            let matrix = piece.values.load(device, source..source + 1, piece.matrices.len(), &shape)?;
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

    fn load_quantized<B: Backend>(
        &self,
        device: &B,
        format: Format,
        held: Range<usize>,
    ) -> Result<OwnedWeights<B>> {
        let (matrices, [_, rows, columns], row) = (held.len(), self.shape, format.row());
        let storages = self.pieces.iter().filter_map(|piece| piece.storage.as_ref());
        let rows_per_scale =
            storages.map(Storage::rows_per_scale).min().filter(|_| !self.is_interleaved).unwrap_or(1);
        let mut codes =
            Tensor::empty(device, row.codes.0, &[matrices, rows, columns * row.codes.1 / row.block])?;
        let scales_shape = [matrices, rows / rows_per_scale, columns.div_ceil(row.block) * row.scales.1];
        let mut scales = Tensor::empty(device, row.scales.0, &scales_shape)?;
        for Matrix { piece, source, target } in self.matrices(held) {
            let storage = piece.storage.as_ref().expect("all pieces have the first one's format");
            let planes = storage.read(&piece.values, source, piece.matrices.len(), rows_per_scale)?;
            let first_row = target * rows + piece.first_row;
            self.write_rows(&mut codes, first_row, planes.codes)?;
            self.write_rows(&mut scales, first_row / rows_per_scale, planes.scales)?;
        }
        OwnedWeights::packed(format.packing(), codes, scales)
    }

    /// Writes the rows of one matrix to `plane`, with the gate's rows before the up rows.
    fn write_rows<B: Backend>(
        &self,
        plane: &mut Tensor<B>,
        first_row: usize,
        mut bytes: Vec<u8>,
    ) -> Result<()> {
        let (device, row_bytes) = (plane.device().clone(), plane.shape()[2] * plane.dtype().size());
        if self.is_interleaved {
            let rows = [0, 1].into_iter().flat_map(|half| bytes.chunks(row_bytes).skip(half).step_by(2));
            bytes = rows.collect::<Vec<_>>().concat();
        }
        device.write(plane.view_mut().into_memory(), first_row * row_bytes, &bytes)
    }

    /// Each piece's matrices that are among `held`.
    fn matrices(&self, held: Range<usize>) -> impl Iterator<Item = Matrix<'_>> {
        self.pieces.iter().flat_map(move |piece| {
            let (own, first_held) = (&piece.matrices, held.start);
            let both = own.start.max(held.start)..own.end.min(held.end);
            both.map(move |matrix| Matrix { piece, source: matrix - own.start, target: matrix - first_held })
        })
    }
}

fn take_dense(block: &mut BlockTensors, name: &str, expected: Expected) -> Result<StoredTensor> {
    let values = block.take(name)?;
    if !values.is_dense() {
        return Err(values.wrong_type("f32, f16 or bf16"));
    }
    expected.check(&values).map(|()| values)
}
