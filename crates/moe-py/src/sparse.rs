//! Sparse patterns, and the ops on their values.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use moe_core::Result;
use moe_cpu::Cpu;
use moe_cuda::Cuda;
use moe_sparse::{Format, SoftmaxOptions, SparseView};
use pyo3::prelude::*;

use crate::device::{Call, Host, on_device};
use crate::error::to_python;
use crate::pool;
use crate::tensor::{Foreign, Place};

/// A checked pattern, with a copy on each GPU that has used it.
#[pyclass(frozen, module = "moekit._native")]
pub struct Pattern {
    host: moe_sparse::Pattern<Cpu>,
    copies: Mutex<BTreeMap<usize, moe_sparse::Pattern<Cuda>>>,
}

#[pymethods]
impl Pattern {
    /// `offsets` and `columns` are vectors on the CPU, and `block` is 1 for CSR.
    #[new]
    fn new(
        py: Python<'_>,
        block: usize,
        shape: Vec<usize>,
        offsets: Foreign,
        columns: Foreign,
    ) -> PyResult<Self> {
        let call = Call { device: Cpu::new(), place: Place::Cpu };
        let format = if block == 1 { Format::Csr } else { Format::Blocks(block) };
        let read = |name, tensor| call.lend(name, tensor)?.view().to_vec::<i64>(&call.device);
        let host = pool::run(py, || {
            moe_sparse::Pattern::new(
                &call.device,
                format,
                &shape,
                &read("offsets", &offsets)?,
                &read("columns", &columns)?,
            )
        });
        Ok(Self { host: host.map_err(to_python)?, copies: Mutex::default() })
    }
}

pub trait OnDevice<B: Host> {
    fn on(&self, call: &Call<B>) -> Result<moe_sparse::Pattern<B>>;
}

impl OnDevice<Cpu> for Pattern {
    fn on(&self, _: &Call<Cpu>) -> Result<moe_sparse::Pattern<Cpu>> {
        Ok(self.host.clone())
    }
}

impl OnDevice<Cuda> for Pattern {
    fn on(&self, call: &Call<Cuda>) -> Result<moe_sparse::Pattern<Cuda>> {
        let Place::Cuda(ordinal) = call.place else { unreachable!("the call is on a GPU") };
        let copies = || self.copies.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(copy) = copies().get(&ordinal) {
            return Ok(copy.clone());
        }
        // The transpose is made now, while the stream that the copy allocates for is the current one.
        let copy = self.host.to_device(&call.device)?;
        copy.transpose()?;
        Ok(copies().entry(ordinal).or_insert(copy).clone())
    }
}

#[pyfunction]
pub fn to_dense(py: Python<'_>, out: Foreign, values: Foreign, pattern: &Pattern) -> PyResult<()> {
    on_device!(py, values, |call| {
        let values = call.lend("values", &values)?;
        let sparse = SparseView::new(&pattern.on(call)?, values.view())?;
        moe_sparse::to_dense_into(&call.device, call.lend("out", &out)?.output()?, sparse)
    })
}

#[pyfunction]
pub fn sample(py: Python<'_>, out: Foreign, dense: Foreign, pattern: &Pattern) -> PyResult<()> {
    on_device!(py, dense, |call| {
        let (mut out, dense) = (call.lend("out", &out)?, call.lend("dense", &dense)?);
        moe_sparse::sample_into(&call.device, out.output()?, dense.view(), &pattern.on(call)?)
    })
}

#[pyfunction]
pub fn masked_matmul(
    py: Python<'_>,
    out: Foreign,
    a: Foreign,
    b: Foreign,
    pattern: &Pattern,
) -> PyResult<()> {
    on_device!(py, a, |call| {
        let (mut out, a, b) = (call.lend("out", &out)?, call.lend("a", &a)?, call.lend("b", &b)?);
        moe_sparse::masked_matmul_into(&call.device, out.output()?, a.view(), b.view(), &pattern.on(call)?)
    })
}

#[pyfunction]
pub fn sparse_matmul(
    py: Python<'_>,
    out: Foreign,
    values: Foreign,
    b: Foreign,
    is_transposed: bool,
    pattern: &Pattern,
) -> PyResult<()> {
    on_device!(py, values, |call| {
        let (mut out, values, b) =
            (call.lend("out", &out)?, call.lend("values", &values)?, call.lend("b", &b)?);
        let sparse = SparseView::new(&pattern.on(call)?, values.view())?;
        let sparse = if is_transposed { sparse.transpose()? } else { sparse };
        moe_sparse::sparse_dense_matmul_into(&call.device, out.output()?, sparse, b.view())
    })
}

#[pyfunction]
pub fn softmax(py: Python<'_>, out: Foreign, values: Foreign, pattern: &Pattern) -> PyResult<()> {
    on_device!(py, values, |call| {
        let (mut out, values) = (call.lend("out", &out)?, call.lend("values", &values)?);
        let sparse = SparseView::new(&pattern.on(call)?, values.view())?;
        moe_sparse::softmax_into(&call.device, out.output()?, sparse, SoftmaxOptions::new())
    })
}

#[pyfunction]
pub fn softmax_backward(
    py: Python<'_>,
    out: Foreign,
    gradient: Foreign,
    results: Foreign,
    pattern: &Pattern,
) -> PyResult<()> {
    on_device!(py, results, |call| {
        let (pattern, mut out) = (pattern.on(call)?, call.lend("out", &out)?);
        let (gradient, results) = (call.lend("gradient", &gradient)?, call.lend("results", &results)?);
        let (gradient, results) =
            (SparseView::new(&pattern, gradient.view())?, SparseView::new(&pattern, results.view())?);
        moe_sparse::softmax_backward_into(
            &call.device,
            out.output()?,
            gradient,
            results,
            SoftmaxOptions::new(),
        )
    })
}
