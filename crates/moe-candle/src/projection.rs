//! The weights of one projection of all experts, as candle has them.

use std::borrow::Cow;
use std::ops::Deref;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Tensor, Var};
use moe_core::{OwnedWeights, Packing};
use moe_cpu::Cpu;

use crate::{Result, invalid};

/// `[E, outputs, inputs]`, from a [`Tensor`], a [`Var`] or an `Arc<QTensor>`. A gated first projection has its gate rows
/// first, or is a pair of `Arc<QTensor>`, as GGUF has it.
#[derive(Clone, Debug)]
pub struct Projection(pub(crate) Stored);

#[derive(Clone, Debug)]
pub(crate) enum Stored {
    Dense(Tensor),
    Quantized(Arc<QTensor>),
    GateAndUp([Arc<QTensor>; 2]),
}

impl From<Tensor> for Projection {
    fn from(weights: Tensor) -> Self {
        Self(Stored::Dense(weights))
    }
}

impl From<&Var> for Projection {
    fn from(weights: &Var) -> Self {
        weights.as_tensor().clone().into()
    }
}

impl From<Arc<QTensor>> for Projection {
    fn from(weights: Arc<QTensor>) -> Self {
        Self(Stored::Quantized(weights))
    }
}

impl From<[Arc<QTensor>; 2]> for Projection {
    fn from(halves: [Arc<QTensor>; 2]) -> Self {
        Self(Stored::GateAndUp(halves))
    }
}

/// The blocks of a tensor on the CPU, which never change.
struct Shared(AssertUnwindSafe<Arc<QTensor>>);

impl Deref for Shared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let Ok(Cow::Borrowed(bytes)) = self.0.data() else { unreachable!("it lent them before") };
        bytes
    }
}

/// The argument `name` as weights on the host. Blocks that already lie there are not copied.
pub(crate) fn on_host(name: &str, weights: &Arc<QTensor>) -> Result<OwnedWeights<Cpu>> {
    let &[experts, outputs, inputs] = weights.shape().dims() else {
        return Err(invalid(format!(
            "`{name}` has shape {:?}, expected [experts, outputs, inputs]",
            weights.shape()
        )));
    };
    let (cpu, kind) = (Cpu::new(), weights.dtype());
    let floats = |dtype| {
        Ok(moe_core::Tensor::from_bytes(&cpu, dtype, &weights.data()?, &[experts, outputs, inputs])?.into())
    };
    let packing = match kind {
        GgmlDType::Q4_0 => Packing::Q4_0,
        GgmlDType::Q4_1 => Packing::Q4_1,
        GgmlDType::Q5_0 => Packing::Q5_0,
        GgmlDType::Q5_1 => Packing::Q5_1,
        GgmlDType::Q8_0 => Packing::Q8_0,
        GgmlDType::Q2K => Packing::Q2K,
        GgmlDType::Q3K => Packing::Q3K,
        GgmlDType::Q4K => Packing::Q4K,
        GgmlDType::Q5K => Packing::Q5K,
        GgmlDType::Q6K => Packing::Q6K,
        GgmlDType::F32 => return floats(moe_core::DType::F32),
        GgmlDType::F16 => return floats(moe_core::DType::F16),
        GgmlDType::BF16 => return floats(moe_core::DType::BF16),
        GgmlDType::Q8_1 | GgmlDType::Q8K => {
            return Err(invalid(format!(
                "`{name}` is {kind:?}, which is a format of activations, not of weights"
            )));
        }
    };
    let shape = [experts, outputs, inputs / kind.block_size() * kind.type_size()];
    Ok(match weights.data()? {
        Cow::Borrowed(_) => {
            OwnedWeights::blocks(&cpu, packing, Shared(AssertUnwindSafe(weights.clone())), &shape)
        }
        Cow::Owned(copy) => OwnedWeights::blocks(&cpu, packing, copy, &shape),
    }?)
}
