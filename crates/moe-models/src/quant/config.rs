//! What a `config.json` says about quantisation.

use moe_core::Result;
use serde_json::Map;

use super::fp8;
use crate::container::Metadata;
use crate::error::unsupported;

/// A value of `quant_method`.
pub(crate) struct Method {
    pub name: &'static str,
    /// With the scales, for an estimate of the memory.
    pub bytes_per_weight: f64,
}

const METHODS: &[Method] =
    &[Method { name: "fp8", bytes_per_weight: 1.0 }, Method { name: "mxfp4", bytes_per_weight: 17.0 / 32.0 }];

#[derive(Default)]
pub(crate) struct Quantization {
    pub method: Option<&'static Method>,
    pub(super) scale_block: fp8::ScaleBlock,
}

impl Quantization {
    pub fn from_config(config: &Metadata) -> Result<Self> {
        let Some(values) = config.get_nullable::<&Map<_, _>>("quantization_config")? else {
            return Ok(Self::default());
        };
        let name = values.get("quant_method").cloned().unwrap_or_default();
        let method = METHODS.iter().find(|method| name == method.name).ok_or_else(|| {
            let known = METHODS.iter().map(|method| method.name).collect::<Vec<_>>().join(" and ");
            let cause =
                format!("the weights are quantised with `quant_method` {name}; supported are {known}");
            unsupported(&config.path, cause)
        })?;
        let own = Metadata { path: config.path.clone(), values: values.clone() };
        Ok(Self { method: Some(method), scale_block: fp8::ScaleBlock::from_config(&own)? })
    }
}
