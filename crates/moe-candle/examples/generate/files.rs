//! The settings and the tensors outside the MoE blocks, from either kind of checkpoint.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use candle_core::quantized::QMatMul;
use candle_core::quantized::gguf_file::{Content, Value};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use tokenizers::Tokenizer;

use crate::Result;

/// What transformers calls something, and what GGUF does.
pub type Names<'a> = [&'a str; 2];

pub enum Files {
    Folder { folder: PathBuf, config: serde_json::Value, tensors: MmapedSafetensors },
    Gguf { file: File, content: Content },
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            let mut file = File::open(path)?;
            return Ok(Self::Gguf { content: Content::read(&mut file)?, file });
        }
        let config = fs::read(path.join("config.json")).map_err(|error| format!("config.json: {error}"))?;
        let paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        let shards = Vec::from_iter(
            paths.iter().filter(|path| path.extension().is_some_and(|end| end == "safetensors")),
        );
        // SAFETY: as in any program that maps a model, the files must not change while it runs.
        let tensors = unsafe { MmapedSafetensors::multi(&shards) }?;
        Ok(Self::Folder { folder: path.into(), config: serde_json::from_slice(&config)?, tensors })
    }

    pub fn family(&self) -> &str {
        match self {
            Self::Folder { config, .. } => config["model_type"].as_str(),
            Self::Gguf { content, .. } => text(content, "general.architecture"),
        }
        .unwrap_or("unnamed")
    }

    /// A setting, if the model has it. A dot in transformers' name goes into an object.
    pub fn optional(&self, [in_config, in_gguf]: Names<'_>) -> Option<f64> {
        match self {
            Self::Folder { config, .. } => {
                in_config.split('.').fold(config, |value, key| &value[key]).as_f64()
            }
            Self::Gguf { content, .. } => {
                let value = content.metadata.get(&format!("{}.{in_gguf}", self.family()))?;
                value.to_f32().map(f64::from).or_else(|_| value.to_u64().map(|value| value as f64)).ok()
            }
        }
    }

    pub fn number(&self, names: Names<'_>) -> Result<f64> {
        self.optional(names).ok_or_else(|| format!("the setting `{}` is missing", self.own(names)).into())
    }

    /// Whether positions are stretched, as for a long context.
    pub fn scales_positions(&self) -> bool {
        let kind = match self {
            Self::Folder { config, .. } => ["rope_scaling", "rope_parameters"]
                .iter()
                .find_map(|&key| config[key]["rope_type"].as_str().or(config[key]["type"].as_str())),
            Self::Gguf { content, .. } => text(content, &format!("{}.rope.scaling.type", self.family())),
        };
        kind.is_some_and(|kind| !["default", "none"].contains(&kind))
    }

    pub fn has(&self, names: Names<'_>) -> bool {
        match self {
            Self::Folder { tensors, .. } => tensors.get(names[0]).is_ok(),
            Self::Gguf { content, .. } => content.tensor_infos.contains_key(names[1]),
        }
    }

    /// Dense ones become f32, since candle's CPU has no matmul in bf16.
    pub fn matrix(&mut self, names: Names<'_>, device: &Device) -> Result<QMatMul> {
        Ok(match self {
            Self::Folder { .. } => QMatMul::Tensor(self.vector(names, device)?),
            Self::Gguf { file, content } => QMatMul::from_qtensor(content.tensor(file, names[1], device)?)?,
        })
    }

    pub fn vector(&mut self, names: Names<'_>, device: &Device) -> Result<Tensor> {
        Ok(match self {
            Self::Folder { tensors, .. } => match tensors.load(names[0], device)? {
                tensor if matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16) => {
                    tensor.to_dtype(DType::F32)?
                }
                _ => {
                    return Err(format!(
                        "`{}` is quantised, which this example reads only from GGUF",
                        names[0]
                    )
                    .into());
                }
            },
            Self::Gguf { file, content } => content.tensor(file, names[1], device)?.dequantize(device)?,
        })
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match self {
            Self::Folder { folder, .. } => Tokenizer::from_file(folder.join("tokenizer.json"))
                .map_err(|error| format!("tokenizer.json: {error}").into()),
            Self::Gguf { content, .. } => crate::tokenizer::from_gguf(content),
        }
    }

    pub fn end_tokens(&self) -> Vec<u32> {
        match self {
            Self::Folder { config, .. } => {
                let given = &config["eos_token_id"];
                let all = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
                all.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
            }
            Self::Gguf { content, .. } => content
                .metadata
                .get("tokenizer.ggml.eos_token_id")
                .and_then(|id| id.to_u32().ok())
                .into_iter()
                .collect(),
        }
    }

    fn own<'a>(&self, names: Names<'a>) -> &'a str {
        names[usize::from(matches!(self, Self::Gguf { .. }))]
    }
}

pub fn text<'a>(content: &'a Content, key: &str) -> Option<&'a str> {
    if let Value::String(text) = content.metadata.get(key)? { Some(text) } else { None }
}
