//! The steps of sparse attention on 4096 tokens, with rows of 128.

use moe_core::{DType, Result, Tensor, View};
use moe_cpu::reference;
use moe_sparse::{
    Attention, Format, Pattern, SoftmaxOptions, SparseBackend, SparseTensor, masked_matmul_into,
    softmax_into, sparse_dense_matmul_into,
};
use ndarray::{Array1, Array2, Axis};

use super::data::download;
use super::verify::worst_row_error;
use super::{Prepared, random_tensor};
use crate::random::Random;

const TOKENS: usize = 4096;
const WIDTH: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(super) enum Sparsity {
    /// One matrix, with this many entries in 1000.
    Csr(usize),
    /// One matrix with 16 full rows, which hold four fifths of its entries.
    Skewed,
    /// Eight matrices of blocks of this size: the diagonal, and a tenth of the rest.
    Blocks(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Spmm,
    Sddmm,
    Softmax,
    Attention,
}

impl Sparsity {
    /// Also returns the batch.
    pub(super) fn pattern<B: SparseBackend>(self, device: &B) -> Result<(Pattern<B>, usize)> {
        let (mut random, side) =
            (Random::new(5), TOKENS / if let Self::Blocks(block) = self { block } else { 1 });
        let mut flags = vec![0u8; side * side];
        if let Self::Blocks(block) = self {
            flags.iter_mut().step_by(side + 1).for_each(|flag| *flag = 1);
            for other in random.distinct(side * (side - 1) / 10, side * (side - 1)) {
                flags[other + other / side + 1] = 1;
            }
            return Ok((
                Pattern::from_layout(device, &Tensor::from_slice(device, &flags, &[1, side, side])?, block)?,
                8,
            ));
        }
        for (row, flags) in flags.chunks_mut(side).enumerate() {
            let chance = if let Self::Csr(chance) = self {
                chance
            } else if row < 16 {
                1000
            } else {
                1
            };
            flags.fill_with(|| (random.below(1000) < chance).into());
        }
        Ok((Pattern::from_mask(device, &Tensor::from_slice(device, &flags, &[side, side])?, Format::Csr)?, 1))
    }
}

pub(super) fn prepare<B: SparseBackend>(
    device: &B,
    sparsity: Sparsity,
    step: Step,
    dtype: DType,
) -> Result<Prepared> {
    let (pattern, batch) = sparsity.pattern(device)?;
    let mut values = SparseTensor::empty(&pattern, dtype, batch)?;
    let matrix = SparseTensor::new(&pattern, random_tensor(device, dtype, values.values().shape(), 1.0, 0)?)?;
    let mut shape = matrix.shape();
    shape.pop();
    shape.push(WIDTH);
    let dense = |seed| random_tensor(device, dtype, &shape, 1.0, seed);
    let (operands, mut out) = (Operands { matrix, dense: [dense(1)?, dense(2)?, dense(3)?] }, dense(4)?);

    operands.run(step, &mut values, &mut out)?;
    let results = match step {
        Step::Spmm | Step::Attention => operands.first_rows(&out)?,
        Step::Sddmm | Step::Softmax => operands.first_entries(&values)?.insert_axis(Axis(0)),
    };
    worst_row_error(&results, &operands.expected(step)?, dtype)?;

    let (elements, dense) =
        (values.values().view().layout().element_count(), out.view().layout().element_count());
    let [products, moved] = match step {
        Step::Spmm | Step::Sddmm => [1, elements + 2 * dense],
        Step::Softmax => [0, 2 * elements],
        Step::Attention => [2, 4 * dense],
    };
    let bytes = moved * dtype.size() + if step == Step::Softmax { 0 } else { 4 * pattern.entries() };
    let run = move || operands.run(step, &mut values, &mut out);
    Ok(Prepared::new(run, (2 * products * elements * WIDTH) as f64, bytes as f64))
}

struct Operands<B: SparseBackend> {
    matrix: SparseTensor<B>,
    /// Queries, keys and values.
    dense: [Tensor<B>; 3],
}

/// The check takes the first line of the last matrix.
impl<B: SparseBackend> Operands<B> {
    fn run(&self, step: Step, sparse: &mut SparseTensor<B>, dense: &mut Tensor<B>) -> Result<()> {
        let (pattern, [queries, keys, values]) = (self.matrix.pattern(), &self.dense);
        let (device, last) = (pattern.device(), keys.shape().len() - 1);
        match step {
            Step::Spmm => sparse_dense_matmul_into(device, dense, &self.matrix, values),
            Step::Sddmm => masked_matmul_into(
                device,
                sparse.values_mut(),
                queries,
                keys.view().transpose(last - 1, last)?,
                pattern,
            ),
            Step::Softmax => softmax_into(device, sparse.values_mut(), &self.matrix, SoftmaxOptions::new()),
            Step::Attention => {
                Attention::new(pattern).forward(queries, keys, values).map(|(output, _)| *dense = output)
            }
        }
    }

    fn block(&self) -> usize {
        self.matrix.pattern().format().block()
    }

    fn places(&self) -> Vec<[usize; 2]> {
        let (block, entries) =
            (self.block(), self.matrix.pattern().coordinates().take_while(|[line, _]| *line == 0));
        entries
            .flat_map(|[_, column]| {
                (0..block * block).map(move |index| [index / block, column * block + index % block])
            })
            .collect()
    }

    fn first_entries(&self, sparse: &SparseTensor<B>) -> Result<Array1<f32>> {
        let own = last_of(sparse.values())?;
        let own = own.reshape(&[1, own.layout().element_count()])?.narrow(1, 0, self.places().len())?;
        Ok(download(sparse.pattern().device(), own)?.remove_axis(Axis(0)))
    }

    fn first_rows(&self, dense: &Tensor<B>) -> Result<Array2<f32>> {
        download(dense.device(), last_of(dense)?.reshape(&[TOKENS, WIDTH])?.narrow(0, 0, self.block())?)
    }

    fn expected(&self, step: Step) -> Result<Array2<f32>> {
        let whole = |dense: &Tensor<B>| download(dense.device(), last_of(dense)?.reshape(&[TOKENS, WIDTH])?);
        let (places, [queries, keys, values]) = (self.places(), &self.dense);
        let scores =
            reference::sparse::masked_matmul(self.first_rows(queries)?.view(), whole(keys)?.t(), &places)?;
        let entries = match step {
            Step::Spmm => self.first_entries(&self.matrix)?,
            Step::Sddmm => scores,
            Step::Softmax => reference::sparse::softmax(self.first_entries(&self.matrix)?.view(), &places)?,
            Step::Attention => reference::sparse::softmax((scores / (WIDTH as f32).sqrt()).view(), &places)?,
        };
        match step {
            Step::Spmm | Step::Attention => {
                reference::sparse::matmul(entries.view(), &places, self.block(), whole(values)?.view())
            }
            Step::Sddmm | Step::Softmax => Ok(entries.insert_axis(Axis(0))),
        }
    }
}

fn last_of<B: SparseBackend>(batch: &Tensor<B>) -> Result<View<'_, B>> {
    batch.view().select(batch.shape()[0] - 1)
}
