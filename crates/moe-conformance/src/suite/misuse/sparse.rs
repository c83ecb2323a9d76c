//! The sparse ops, on a batch of `B` matrices of `M` by `N` with `Z` entries.

use moe_core::{DType, Result};
use moe_sparse::*;

use super::{Argument, Trial, WIDE};
use crate::suite::Outcome;

const VALUES: Argument = (WIDE, "BZ");
const DENSE: Argument = (WIDE, "BMN");

impl<B: SparseBackend> Trial<'_, B> {
    fn pattern(&mut self) -> Result<Pattern<B>> {
        let shape @ [rows, columns] = self.sizes_of("MN");
        let places = self.random.distinct(rows * columns / 2, rows * columns);
        self.set('Z', places.len());
        let coordinates: Vec<_> =
            places.into_iter().map(|place| [place / columns, place % columns]).collect();
        Pattern::from_coordinates(self.device, shape, &coordinates)
    }
}

pub fn ops<B: SparseBackend>(trial: &mut Trial<'_, B>) -> Outcome {
    let (device, pattern, options) = (trial.device, &trial.pattern()?, SoftmaxOptions::new());
    let (any, two) = ([(WIDE, "bZ")], [VALUES; 2]);
    trial.op("to_dense", [], any, |[], [x]| to_dense(device, SparseView::new(pattern, x)?).map(drop))?;
    trial.op("to_dense_into", [DENSE], [VALUES], |[out], [x]| {
        to_dense_into(device, out, SparseView::new(pattern, x)?)
    })?;
    trial.op("sample", [], [(WIDE, "bMN")], |[], [dense]| sample(device, dense, pattern).map(drop))?;
    trial.op("sample_into", [VALUES], [DENSE], |[out], [dense]| sample_into(device, out, dense, pattern))?;
    trial.op("from_dense", [], [(WIDE, "bmn")], |[], [dense]| {
        SparseTensor::from_dense(device, dense, Format::Csr).map(drop)
    })?;
    trial.op("add", [], two, |[], [a, b]| {
        add(device, SparseView::new(pattern, a)?, SparseView::new(pattern, b)?).map(drop)
    })?;
    trial.op("add_into", [VALUES], two, |[out], [a, b]| {
        add_into(device, out, SparseView::new(pattern, a)?, SparseView::new(pattern, b)?)
    })?;
    trial.op("mul", [], two, |[], [a, b]| {
        mul(device, SparseView::new(pattern, a)?, SparseView::new(pattern, b)?).map(drop)
    })?;
    trial.op("mul_into", [VALUES], two, |[out], [a, b]| {
        mul_into(device, out, SparseView::new(pattern, a)?, SparseView::new(pattern, b)?)
    })?;
    trial.op("scale", [], any, |[], [x]| scale(device, SparseView::new(pattern, x)?, 2.0).map(drop))?;
    trial.op("scale_into", [VALUES], [VALUES], |[out], [x]| {
        scale_into(device, out, SparseView::new(pattern, x)?, 2.0)
    })?;
    trial
        .op("softmax", [], any, |[], [x]| softmax(device, SparseView::new(pattern, x)?, options).map(drop))?;
    trial.op("softmax_into", [VALUES], [VALUES], |[out], [x]| {
        softmax_into(device, out, SparseView::new(pattern, x)?, options)
    })?;
    trial.op("softmax_backward", [], two, |[], [gradient, shares]| {
        softmax_backward(
            device,
            SparseView::new(pattern, gradient)?,
            SparseView::new(pattern, shares)?,
            options,
        )
        .map(drop)
    })?;
    trial.op("softmax_backward_into", [VALUES], two, |[out], [gradient, shares]| {
        softmax_backward_into(
            device,
            out,
            SparseView::new(pattern, gradient)?,
            SparseView::new(pattern, shares)?,
            options,
        )
    })?;

    let (tall, deep, flat, wide) = ((WIDE, "BMD"), (WIDE, "BND"), (WIDE, "BDM"), (WIDE, "BDN"));
    trial
        .op("masked_matmul", [], [tall, wide], |[], [a, b]| masked_matmul(device, a, b, pattern).map(drop))?;
    trial.op("masked_matmul_into", [VALUES], [tall, wide], |[out], [a, b]| {
        masked_matmul_into(device, out, a, b, pattern)
    })?;
    trial.op("masked_matmul_backward", [], [VALUES, tall, wide], |[], [gradient, a, b]| {
        masked_matmul_backward(device, SparseView::new(pattern, gradient)?, a, b).map(drop)
    })?;
    trial.op("sparse_dense_matmul", [], [VALUES, (WIDE, "BNd")], |[], [a, b]| {
        sparse_dense_matmul(device, SparseView::new(pattern, a)?, b).map(drop)
    })?;
    trial.op("sparse_dense_matmul_into", [tall], [VALUES, deep], |[out], [a, b]| {
        sparse_dense_matmul_into(device, out, SparseView::new(pattern, a)?, b)
    })?;
    trial.op("sparse_dense_matmul_backward", [], [tall, VALUES, deep], |[], [gradient, a, b]| {
        sparse_dense_matmul_backward(device, gradient, SparseView::new(pattern, a)?, b).map(drop)
    })?;
    trial.op("dense_sparse_matmul", [], [(WIDE, "BdM"), VALUES], |[], [a, b]| {
        dense_sparse_matmul(device, a, SparseView::new(pattern, b)?).map(drop)
    })?;
    trial.op("dense_sparse_matmul_into", [wide], [flat, VALUES], |[out], [a, b]| {
        dense_sparse_matmul_into(device, out, a, SparseView::new(pattern, b)?)
    })?;
    trial.op("dense_sparse_matmul_backward", [], [wide, flat, VALUES], |[], [gradient, a, b]| {
        dense_sparse_matmul_backward(device, gradient, a, SparseView::new(pattern, b)?).map(drop)
    })
}

pub fn attention<B: SparseBackend>(trial: &mut Trial<'_, B>) -> Outcome {
    let (device, pattern) = (trial.device, &trial.pattern()?);
    let (attention, queries, keys) = (Attention::new(pattern), (WIDE, "BML"), (WIDE, "BNL"));
    trial.op("forward", [], [queries, keys, (WIDE, "BNd")], |[], [queries, keys, values]| {
        attention.forward(queries, keys, values).map(drop)
    })?;
    let inputs = [(WIDE, "BMD"), queries, keys, (WIDE, "BND"), VALUES];
    trial.op("backward", [], inputs, |[], [gradient, queries, keys, values, shares]| {
        attention.backward(gradient, queries, keys, values, SparseView::new(pattern, shares)?).map(drop)
    })?;

    let (a, b, mask) =
        ((WIDE, "BAL"), (WIDE, "BLC"), (&[DType::U8, DType::F32, DType::F16, DType::BF16][..], "AC"));
    trial.op("dense_masked_matmul", [], [a, b, mask], |[], [a, b, mask]| {
        dense_masked_matmul(device, a, b, mask).map(drop)
    })?;
    trial.op("dense_masked_matmul_backward", [], [(WIDE, "BAC"), a, b, mask], |[], [gradient, a, b, mask]| {
        dense_masked_matmul_backward(device, gradient, a, b, mask).map(drop)
    })
}
