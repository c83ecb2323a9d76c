//! An op of many inputs and two results in candle's graph, whose own ops have at most three inputs and one result.
//!
//! ```text
//! input 0    input 1        input n
//!    |          |              |       +--> output
//!  link 0 --> link 1 ... --> link n ---+
//!                                      +--> logits
//! ```
//!
//! A link is a tensor of one element that only orders the backward pass. There, each result leaves its gradient in a
//! shared state. The last link, which candle visits after both, computes every gradient, and each link hands over its own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Layout, Shape, Storage, Tensor};

use crate::Result;
use crate::bridge::Fresh;

/// The gradients of the results that a loss depends on.
#[derive(Default)]
pub struct Wanted {
    pub output: Option<Tensor>,
    pub logits: Option<Tensor>,
}

/// It returns a gradient for each input.
pub type Backward = Box<dyn Fn(Wanted) -> Result<Vec<Fresh>> + Send + Sync>;

struct State {
    backward: Backward,
    wanted: Mutex<Wanted>,
    gradients: Mutex<Vec<Option<Tensor>>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn untracked(fresh: Fresh) -> Tensor {
    Tensor::from_storage(fresh.storage, fresh.layout.shape(), BackpropOp::none(), false)
}

/// The results as tensors that depend on `inputs`, of which there is at least one.
pub fn tracked(
    inputs: Vec<Tensor>,
    output: Fresh,
    logits: Option<Fresh>,
    backward: Backward,
) -> Result<(Tensor, Option<Tensor>)> {
    let state = Arc::new(State { backward, wanted: Mutex::default(), gradients: Mutex::default() });
    let mut last = Tensor::zeros(1, DType::F32, inputs[0].device())?;
    for (index, input) in inputs.iter().enumerate() {
        last =
            last.apply_op2(input, Link { state: state.clone(), index, is_last: index + 1 == inputs.len() })?;
    }
    let result = |fresh, is_logits| {
        last.apply_op1(Outcome { state: state.clone(), fresh: Mutex::new(Some(fresh)), is_logits })
    };
    Ok((result(output, false)?, logits.map(|logits| result(logits, true)).transpose()?))
}

struct Link {
    state: Arc<State>,
    index: usize,
    is_last: bool,
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        "moekit-input"
    }

    fn cpu_fwd(
        &self,
        link: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((link.clone(), 1.into()))
    }

    fn cuda_fwd(
        &self,
        link: &CudaStorage,
        layout: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        Ok((candle_core::backend::BackendStorage::try_clone(link, layout)?, 1.into()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>)> {
        let mut gradients = locked(&self.state.gradients);
        if self.is_last {
            let all = (self.state.backward)(std::mem::take(&mut locked(&self.state.wanted)))?;
            *gradients = all.into_iter().map(|fresh| Some(untracked(fresh))).collect();
        }
        Ok(((self.index > 0).then(|| gradient.clone()), gradients[self.index].take()))
    }
}

/// A result that is already computed.
struct Outcome {
    state: Arc<State>,
    fresh: Mutex<Option<Fresh>>,
    is_logits: bool,
}

impl Outcome {
    fn take(&self) -> (Storage, Shape) {
        let Fresh { storage, layout } = locked(&self.fresh).take().expect("candle runs an op once");
        (storage, layout.shape().into())
    }
}

impl CustomOp1 for Outcome {
    fn name(&self) -> &'static str {
        "moekit-block"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        let (Storage::Cpu(storage), shape) = self.take() else { unreachable!("it is on the links' device") };
        Ok((storage, shape))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        let (Storage::Cuda(storage), shape) = self.take() else { unreachable!("it is on the links' device") };
        Ok((storage, shape))
    }

    fn bwd(&self, link: &Tensor, _: &Tensor, gradient: &Tensor) -> candle_core::Result<Option<Tensor>> {
        let mut wanted = locked(&self.state.wanted);
        *(if self.is_logits { &mut wanted.logits } else { &mut wanted.output }) = Some(gradient.clone());
        link.zeros_like().map(Some)
    }
}
