//! moekit's Mixture-of-Experts block as a [candle](candle_core) module, on candle's own memory and stream.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//! use moe_candle::{Activation, Gate, MoeBlock};
//!
//! let variables = VarMap::new();
//! let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
//! let gate = Gate::softmax(2).renormalize();
//! let block = MoeBlock::from_var_builder([8, 64, 32], gate, Activation::SwiGlu, builder.pp("mlp"))?;
//!
//! let y = block.forward(&Tensor::randn(0f32, 1.0, (5, 64), &Device::Cpu)?)?;
//! let gradients = y.sqr()?.sum_all()?.backward()?;
//! assert!(variables.all_vars().iter().all(|variable| gradients.get(variable).is_some()));
//! # Ok::<(), candle_core::Error>(())
//! ```

mod autograd;
mod block;
mod bridge;
#[cfg(feature = "cuda")]
mod cuda;
mod engine;
mod projection;

pub use block::MoeBlock;
pub use moe_core::{Activation, ActivationFormat, Gate, GroupScore};
pub use moe_models::{Checkpoint, LoadOptions};
pub use projection::Projection;

/// moekit's errors and candle's, so that `?` takes both. It reaches the caller as candle's.
struct Failure(candle_core::Error);

type Result<T> = std::result::Result<T, Failure>;

impl From<candle_core::Error> for Failure {
    fn from(error: candle_core::Error) -> Self {
        Self(error)
    }
}

impl From<moe_core::Error> for Failure {
    fn from(error: moe_core::Error) -> Self {
        Self(candle_core::Error::wrap(error))
    }
}

impl From<Failure> for candle_core::Error {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

fn invalid(message: String) -> Failure {
    moe_core::Error::new(moe_core::ErrorKind::InvalidArgument, "MoeBlock", message).into()
}
