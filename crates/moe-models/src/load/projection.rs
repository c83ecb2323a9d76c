//! The two projections of a set of experts, in the form in which a layer holds them.
//!
//! Act-order leaves each matrix with its columns in an order of its own. The first projection keeps its order, and the
//! kernels gather the tokens' columns to match. The second needs none: the rows of the first, which are its inputs, are
//! put in its order instead.

use std::ops::Range;

use moe_core::{Backend, DType, OwnedWeights, Packing, Result, Tensor, dequantize};
use rayon::prelude::*;

use super::options::Conversion;
use super::planes::{PlaneWriter, quantize_each, write_rows};
use super::stack::{Matrix, Stack};
use crate::quant::round::Quantizer;
use crate::quant::shuffle::gather_rows;
use crate::quant::{Planes, Storage};

/// An order for each matrix that is loaded.
pub(super) type Orders = Vec<Vec<usize>>;

/// Loads the matrices `held` of stacks.
pub(super) struct Loader<'a, B> {
    pub device: &'a B,
    /// Of dense weights. None keeps theirs.
    pub dtype: Option<DType>,
    pub held: Range<usize>,
}

/// A set of experts' weights.
pub(super) struct Projections<B: Backend> {
    pub gate_up: OwnedWeights<B>,
    pub down: OwnedWeights<B>,
    /// The order that the rows of the gate and of the up projection were given. Their biases need it too.
    pub row_orders: Option<Orders>,
}

impl<B: Backend> Loader<'_, B> {
    pub fn projections(
        &self,
        gate_up: &Stack,
        down: &Stack,
        conversion: Conversion,
    ) -> Result<Projections<B>> {
        let converted = |stack: &Stack, row_orders| match conversion {
            Conversion::Quantize(packing) if !has_format(stack, packing) => {
                self.quantized(stack, packing, row_orders).map(Some)
            }
            Conversion::Dequantize => Ok(Some(self.dense(stack, row_orders)?.into())),
            Conversion::Keep | Conversion::Quantize(_) => Ok(None),
        };
        let (down, row_orders) = match converted(down, None)? {
            Some(weights) => (weights, None),
            None => (self.joined(down, None)?, self.column_orders(down)?),
        };
        let gate_up = match converted(gate_up, row_orders.as_ref())? {
            Some(weights) => weights,
            None => self.as_stored(gate_up, row_orders.as_ref())?,
        };
        Ok(Projections { gate_up, down, row_orders })
    }

    /// The values of any stack. With `row_orders`, the rows of its gate and of its up projection are put in those.
    pub fn dense(&self, stack: &Stack, row_orders: Option<&Orders>) -> Result<Tensor<B>> {
        if stack.is_quantized() {
            let weights = self.as_stored(stack, row_orders)?;
            return dequantize(self.device, &weights, self.dtype.unwrap_or(DType::F32));
        }
        let mut values = stack.load_dense(self.device, self.dtype, self.held.clone())?;
        let [_, rows, columns] = stack.shape();
        for (matrix, order) in row_orders.into_iter().flatten().enumerate() {
            let mut bytes = vec![0; rows * columns * values.dtype().size()];
            self.device.read(values.view().memory(), matrix * bytes.len(), &mut bytes)?;
            write_rows(&mut values, matrix, 0, &gather_rows(&bytes, &source_rows(rows, Some(order), false)))?;
        }
        Ok(values)
    }

    fn quantized(
        &self,
        stack: &Stack,
        packing: Packing,
        row_orders: Option<&Orders>,
    ) -> Result<OwnedWeights<B>> {
        let [_, rows, columns] = stack.shape();
        let name = |matrix, row| stack.name_of_row(self.held.start + matrix, row);
        quantize_each(self.device, name, [self.held.len(), rows, columns], packing, |matrix| {
            let first = self.held.start + matrix;
            let one = Loader { device: self.device, dtype: Some(DType::F32), held: first..first + 1 };
            one.dense(stack, row_orders.map(|orders| vec![orders[matrix].clone()]).as_ref())
        })
    }

    /// A stack in its own formats, with its column orders. Gate and up are joined where they can be and must be copied.
    fn as_stored(&self, stack: &Stack, row_orders: Option<&Orders>) -> Result<OwnedWeights<B>> {
        let ordered = |stack: &Stack, orders: Option<Orders>| {
            let weights = self.joined(stack, row_orders)?;
            match orders {
                Some(orders) => weights.with_column_order(&orders.concat()),
                None => Ok(weights),
            }
        };
        let Some([gate, up]) = stack.halves() else { return ordered(stack, self.column_orders(stack)?) };
        let (gate_orders, up_orders) = (self.column_orders(&gate)?, self.column_orders(&up)?);
        let are_in_place = self.device.reads_blocks() && gate.whole_blocks().is_some();
        if gate.format() == up.format() && gate_orders == up_orders && !are_in_place {
            return ordered(stack, gate_orders);
        }
        OwnedWeights::gate_and_up(ordered(&gate, gate_orders)?, ordered(&up, up_orders)?)
    }

    /// A stack of one format as one set of matrices, whose columns are in their stored order.
    fn joined(&self, stack: &Stack, row_orders: Option<&Orders>) -> Result<OwnedWeights<B>> {
        let Some(format) = stack.format() else { return Ok(self.dense(stack, row_orders)?.into()) };
        let ([all, rows, columns], count) = (stack.shape(), self.held.len());
        // Only safetensors have act-order, so blocks never need another order of rows.
        if let Some(blocks) = stack.whole_blocks().filter(|_| self.device.reads_blocks()) {
            let shape = [count, rows, columns / format.block() * format.block_bytes()];
            let bytes = blocks.map_read_only(self.held.clone(), all)?;
            return OwnedWeights::blocks(self.device, format.packing(), bytes, &shape);
        }

        let matrices: Vec<_> = stack.matrices(self.held.clone()).collect();
        let moves_rows = stack.is_interleaved() || row_orders.is_some();
        let heights = matrices.iter().map(|matrix| storage_of(matrix).rows_per_scale());
        let rows_per_scale = heights.min().filter(|_| !moves_rows).unwrap_or(1);
        let read = |matrix: &Matrix<'_>| {
            let Matrix { piece, source, target } = *matrix;
            let planes =
                storage_of(matrix).read(&piece.values, source, piece.matrices.len(), rows_per_scale)?;
            if !moves_rows {
                return Ok(planes);
            }
            let order = row_orders.map(|orders| orders[target].as_slice());
            let sources = source_rows(stack.rows_per_piece(), order, stack.is_interleaved());
            Ok(Planes {
                codes: gather_rows(&planes.codes, &sources),
                scales: gather_rows(&planes.scales, &sources),
            })
        };
        let mut writer = PlaneWriter::new(self.device, format, [count, rows, columns], rows_per_scale)?;
        // The host holds only one matrix for each thread.
        for batch in matrices.chunks(rayon::current_num_threads()) {
            let planes: Vec<Result<_>> = batch.par_iter().map(read).collect();
            for (matrix, planes) in batch.iter().zip(planes) {
                writer.write(matrix.target, matrix.piece.first_row, &planes?)?;
            }
        }
        writer.finish()
    }

    /// For a stack that has each matrix in one tensor. None if all have their columns in order.
    fn column_orders(&self, stack: &Stack) -> Result<Option<Orders>> {
        let order_of = |Matrix { piece, source, .. }| {
            piece.storage.as_ref().map_or(Ok(None), |storage| storage.column_order(source))
        };
        let orders = stack.matrices(self.held.clone()).map(order_of).collect::<Result<Vec<_>>>()?;
        let or_identity = |order: Option<_>| order.unwrap_or_else(|| Vec::from_iter(0..stack.shape()[2]));
        Ok(orders.iter().any(Option::is_some).then(|| orders.into_iter().map(or_identity).collect()))
    }
}

fn storage_of<'a>(matrix: &Matrix<'a>) -> &'a Storage {
    matrix.piece.storage.as_ref().expect("all pieces have the first one's format")
}

/// Whether quantising to `packing` would give the format that all of `stack` has.
fn has_format(stack: &Stack, packing: Packing) -> bool {
    let target = Quantizer::new(packing, stack.shape()[2]);
    target.is_ok_and(|target| stack.formats().all(|format| format == Some(target.format)))
}

/// The stored row for each of `rows` rows in memory, where the gate's come first and each half is in `order`.
fn source_rows(rows: usize, order: Option<&[usize]>, is_interleaved: bool) -> Vec<usize> {
    let width = order.map_or(if is_interleaved { rows / 2 } else { rows }, <[_]>::len);
    let source = |row: usize| {
        let (half, unit) = (row / width, order.map_or(row % width, |order| order[row % width]));
        if is_interleaved { 2 * unit + half } else { half * width + unit }
    };
    (0..rows).map(source).collect()
}
