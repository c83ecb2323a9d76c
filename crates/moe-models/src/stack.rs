//! One tensor of a layer, `[matrices, rows, columns]`, from the tensors on disk that make it up.

use std::ops::Range;

use moe_core::{Backend, DType, OwnedWeights, Packing, Result, Tensor, convert, convert_into};

use crate::packed::{self, Scales};
use crate::stored::{Encoding, Stored};

/// Finds a tensor by its name within the block.
pub(crate) trait Lookup {
    fn contains(&self, name: &str) -> bool;

    fn get(&mut self, name: &str) -> Result<Stored>;
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Arrangement {
    /// Whether dense matrices are stored `[columns, rows]`.
    pub is_transposed: bool,
    /// Whether the rows of the two halves take turns.
    pub is_interleaved: bool,
    /// Whether the rows are a gate's and then its up rows.
    pub has_halves: bool,
    /// Whether it may be quantised, and then with this [`Config::scale_block`](crate::config::Config).
    pub scale_block: Option<Option<[usize; 2]>>,
}

/// A tensor on disk, which has some rows of one matrix or of all.
pub(crate) struct Piece {
    pub values: Stored,
    /// Where they are not among the values.
    pub scales: Option<Scales>,
    pub first_matrix: usize,
    pub matrices: usize,
    pub first_row: usize,
}

pub(crate) struct Stack {
    pub shape: [usize; 3],
    /// Of each piece.
    pub rows: usize,
    pub arrangement: Arrangement,
    pub pieces: Vec<Piece>,
    pub packing: Option<Packing>,
}

pub(crate) fn common_dtype(first: DType, second: DType) -> DType {
    if first == second { first } else { DType::F32 }
}

impl Stack {
    /// Checks the headers, and reads no weight.
    pub fn find(
        block: &mut impl Lookup,
        names: &[&str],
        shape: [usize; 3],
        arrangement: Arrangement,
    ) -> Result<Self> {
        let mut stack =
            Self { shape, rows: shape[1] / names.len(), arrangement, pieces: Vec::new(), packing: None };
        for (index, name) in names.iter().enumerate() {
            let (count, matrices) = if name.contains("{e}") { (shape[0], 1) } else { (1, shape[0]) };
            for first_matrix in 0..count {
                let (values, scales, packing) =
                    stack.find_piece(block, &name.replace("{e}", &first_matrix.to_string()), matrices)?;
                if let Some(first) = stack.pieces.first().filter(|_| packing != stack.packing) {
                    return Err(values.wrong_type(&format!(
                        "{} like `{}`",
                        first.values.format(),
                        first.values.name
                    )));
                }
                stack.packing = packing;
                stack.pieces.push(Piece {
                    values,
                    scales,
                    first_matrix,
                    matrices,
                    first_row: index * stack.rows,
                });
            }
        }
        Ok(stack)
    }

    fn find_piece(
        &self,
        block: &mut impl Lookup,
        name: &str,
        matrices: usize,
    ) -> Result<(Stored, Option<Scales>, Option<Packing>)> {
        let (shape, Arrangement { is_transposed, scale_block, .. }) =
            ([matrices, self.rows, self.shape[2]], self.arrangement);
        if scale_block.is_some() && block.contains(&format!("{name}_blocks")) {
            let (codes, scales) = packed::find_mxfp4(block, name, shape)?;
            return Ok((codes, Some(scales), Some(Packing::Mxfp4)));
        }
        let values = block.get(name)?;
        let packing = match values.encoding {
            _ if values.float_dtype().is_some_and(|dtype| dtype.size() > 1) => None,
            Encoding::Blocks(packing)
                if scale_block.is_some() && shape[2].is_multiple_of(packing.block()) =>
            {
                Some(packing)
            }
            Encoding::Plain(DType::F8E4M3) if is_transposed => {
                return Err(values.wrong_type("another type: FP8 cannot be read from [inputs, outputs]"));
            }
            Encoding::Plain(DType::F8E4M3) if scale_block.is_some() => Some(Packing::Fp8),
            _ if scale_block.is_some() => {
                return Err(values.wrong_type("f32, f16, bf16, FP8 with scales, MXFP4, Q8_0, Q4_K or Q6_K"));
            }
            _ => return Err(values.wrong_type("f32, f16 or bf16")),
        };
        let stored = if is_transposed { [matrices, shape[2], shape[1]] } else { shape };
        values.expect_shape(&stored[usize::from(matrices == 1)..])?;
        let has_halves = self.arrangement.has_halves && self.rows == self.shape[1];
        let scales = (packing == Some(Packing::Fp8))
            .then(|| packed::find_fp8_scales(block, name, shape, scale_block.flatten(), has_halves));
        Ok((values, scales.transpose()?, packing))
    }

    /// One that holds every piece, unless it is packed.
    pub fn dtype(&self) -> Option<DType> {
        let dtypes = self.pieces.iter().filter_map(|piece| piece.values.float_dtype());
        dtypes.reduce(common_dtype).filter(|_| self.packing.is_none())
    }

    pub fn format(&self) -> String {
        self.packing.map_or_else(|| self.pieces[0].values.format(), |packing| packing.to_string())
    }

    pub fn stored_bytes(&self) -> usize {
        let of = |piece: &Piece| {
            piece.values.bytes.len() + piece.scales.as_ref().map_or(0, |scales| scales.stored.bytes.len())
        };
        self.pieces.iter().map(of).sum()
    }

    pub fn load_weights<B: Backend>(
        &self,
        device: &B,
        dtype: Option<DType>,
        held: Range<usize>,
    ) -> Result<OwnedWeights<B>> {
        match self.packing {
            Some(packing) => packed::load(device, self, packing, held),
            None => Ok(self.load(device, dtype, held)?.into()),
        }
    }

    /// The matrices `held` of a stack of floats, in `dtype` or else in its own. No other is touched.
    pub fn load<B: Backend>(
        &self,
        device: &B,
        dtype: Option<DType>,
        held: Range<usize>,
    ) -> Result<Tensor<B>> {
        let (dtype, rows) = (dtype.or(self.dtype()).unwrap_or(DType::F32), self.rows);
        let shape @ [.., columns] = [held.len(), self.shape[1], self.shape[2]];
        let Arrangement { is_transposed, is_interleaved, .. } = self.arrangement;
        if let ([piece], false) = (self.pieces.as_slice(), is_transposed || is_interleaved) {
            let whole = piece.values.load(device, (held, piece.matrices), &shape)?;
            return if whole.dtype() == dtype { Ok(whole) } else { convert(device, &whole, dtype) };
        }
        // Each matrix is unmapped once it is copied, so memory holds the weights only once.
        let (mut stack, turns) = (Tensor::empty(device, dtype, &shape)?, 1 + usize::from(is_interleaved));
        for (piece, index, place) in self.matrices(held) {
            let shape = if is_transposed { [columns, rows] } else { [rows, columns] };
            let matrix = piece.values.load(device, (index..index + 1, piece.matrices), &shape)?;
            let view = matrix.view().transpose(0, usize::from(is_transposed))?;
            for turn in 0..turns {
                let own = view.reshape(&[rows / turns, turns, columns])?.transpose(0, 1)?.select(turn)?;
                let out = stack.view_mut().select(place)?;
                convert_into(
                    device,
                    out.narrow(0, piece.first_row + turn * rows / turns, rows / turns)?,
                    own,
                )?;
            }
        }
        Ok(stack)
    }

    /// Each piece's matrices among `held`, with their places in the piece and in `held`.
    pub fn matrices(&self, held: Range<usize>) -> impl Iterator<Item = (&Piece, usize, usize)> {
        self.pieces.iter().flat_map(move |piece| {
            let own = piece.first_matrix.max(held.start)..(piece.first_matrix + piece.matrices).min(held.end);
            own.map(move |matrix| (piece, matrix - piece.first_matrix, matrix - held.start))
        })
    }
}
