//! The tokens that `moekit run` feeds to a layer.

use std::path::Path;

use moe_conformance::internal::random_tensor;
use moekit::models::internal::TensorFile;
use moekit::{Backend, Cpu, DType, Tensor, f16};

use crate::Result;

/// Where the tokens come from.
pub enum Tokens {
    Random { count: usize },
    File { file: TensorFile, shape: Vec<usize> },
}

/// The tokens on a device.
pub struct Input<B: Backend> {
    pub x: Tensor<B>,
    pub dy: Option<Tensor<B>>,
}

impl Tokens {
    /// Reads the header of the file given as `--input`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = TensorFile::open(path)?;
        if !file.contains("x") {
            return Err(format!("--input {} has no tensor `x`", path.display()).into());
        }
        let shape = file.float_shape("x")?;
        let of_dy = file.contains("dy").then(|| file.float_shape("dy")).transpose()?;
        if let Some(of_dy) = of_dy.filter(|of_dy| *of_dy != shape) {
            return Err(format!("`dy` of --input has shape {of_dy:?}, but `x` has {shape:?}").into());
        }
        Ok(Self::File { file, shape })
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Random { count } => *count,
            Self::File { shape, .. } => shape.iter().rev().skip(1).product(),
        }
    }

    pub fn check_hidden_size(&self, hidden: usize) -> Result {
        match self {
            Self::File { shape, .. } if shape.last() != Some(&hidden) => {
                Err(format!("`x` of --input has shape {shape:?}, expected [..., hidden = {hidden}]").into())
            }
            Self::File { .. } | Self::Random { .. } => Ok(()),
        }
    }

    /// Refuses a finite value that would become infinite in f16.
    pub fn check_range_of_f16(&self) -> Result {
        let Self::File { file, .. } = self else { return Ok(()) };
        for name in ["x", "dy"].into_iter().filter(|name| file.contains(name)) {
            let values = file.load(&Cpu::new(), name, DType::F32)?.to_vec::<f32>()?;
            let overflows = |value: &f32| value.is_finite() && f16::from_f32(*value).is_infinite();
            if let Some(value) = values.into_iter().find(overflows) {
                let advice = "use --dtype bf16 or f32";
                return Err(
                    format!("`{name}` of --input has {value}, which f16 cannot hold; {advice}").into()
                );
            }
        }
        Ok(())
    }

    pub fn load<B: Backend>(&self, device: &B, hidden: usize, dtype: DType) -> Result<Input<B>> {
        Ok(match self {
            Self::Random { count } => {
                Input { x: random_tensor(device, dtype, &[*count, hidden], 1.0, 0)?, dy: None }
            }
            Self::File { file, .. } => Input {
                x: file.load(device, "x", dtype)?,
                dy: file.contains("dy").then(|| file.load(device, "dy", dtype)).transpose()?,
            },
        })
    }
}
