//! A decoder with grouped attention, rotary positions and an MoE block in each layer.

use std::path::Path;

use candle_core::quantized::QMatMul;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::RmsNorm;
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::{rope, rope_i};
use moe_candle::{ActivationFormat, Checkpoint, LoadOptions, MoeBlock};

use crate::Result;
use crate::files::Files;

/// The tokens by which a cache grows.
const CACHE_STEP: usize = 256;

pub struct Model {
    embedding: QMatMul,
    layers: Vec<Layer>,
    norm: RmsNorm,
    output: QMatMul,
    settings: Settings,
    device: Device,
}

struct Settings {
    head_size: usize,
    rope_base: f64,
    /// Whether the rotated pairs of a head are adjacent, as llama.cpp's converter leaves those of Granite.
    is_interleaved: bool,
    /// Granite's factors of the embedding, the scores, each branch and the logits.
    embedding_scale: f64,
    attention_scale: f64,
    residual_scale: f64,
    logit_scale: f64,
}

struct Layer {
    attention_norm: RmsNorm,
    /// Of the queries, the keys, the values and the output.
    projections: [QMatMul; 4],
    /// Qwen3 has one for each head of the queries and of the keys.
    head_norms: Option<[RmsNorm; 2]>,
    cache: KvCache,
    block_norm: RmsNorm,
    block: MoeBlock,
}

impl Model {
    pub fn load(files: &mut Files, path: &Path, format: ActivationFormat, device: &Device) -> Result<Self> {
        let is_granite = match files.family() {
            "granitemoe" => true,
            "qwen3_moe" | "qwen3moe" => false,
            other => {
                return Err(format!("the model is a {other}, expected a Granite MoE or a Qwen3-MoE").into());
            }
        };
        if files.scales_positions()
            || files.has(["model.layers.0.self_attn.q_proj.bias", "blk.0.attn_q.bias"])
        {
            return Err(
                "the model's attention has biases or scaled positions, which this example lacks".into()
            );
        }
        let heads = files.number(["num_attention_heads", "attention.head_count"])?;
        let hidden = files.number(["hidden_size", "embedding_length"])?;
        let head_size = files.optional(["head_dim", "attention.key_length"]).unwrap_or(hidden / heads);
        let rope_base = files.optional(["rope_parameters.rope_theta", "rope.freq_base"]);
        let settings = Settings {
            head_size: head_size as usize,
            rope_base: rope_base.map_or_else(|| files.number(["rope_theta", "rope.freq_base"]), Ok)?,
            is_interleaved: is_granite && matches!(files, Files::Gguf { .. }),
            embedding_scale: files.optional(["embedding_multiplier", "embedding_scale"]).unwrap_or(1.0),
            attention_scale: files
                .optional(["attention_multiplier", "attention.scale"])
                .unwrap_or(head_size.powf(-0.5)),
            residual_scale: files.optional(["residual_multiplier", "residual_scale"]).unwrap_or(1.0),
            logit_scale: files.optional(["logits_scaling", "logit_scale"]).unwrap_or(1.0).recip(),
        };
        let epsilon = files.number(["rms_norm_eps", "attention.layer_norm_rms_epsilon"])?;
        let (checkpoint, count) =
            (Checkpoint::open(path)?, files.number(["num_hidden_layers", "block_count"])? as usize);
        let mut load_layer = |index: usize| -> Result<Layer> {
            let names = |[own, gguf]: [&str; 2]| {
                [format!("model.layers.{index}.{own}.weight"), format!("blk.{index}.{gguf}.weight")]
            };
            let mut norm = |name| -> Result<RmsNorm> {
                Ok(RmsNorm::new(files.vector(names(name).each_ref().map(String::as_str), device)?, epsilon))
            };
            let (attention_norm, block_norm) =
                (norm(["input_layernorm", "attn_norm"])?, norm(["post_attention_layernorm", "ffn_norm"])?);
            let head_norms = match is_granite {
                true => None,
                false => Some([
                    norm(["self_attn.q_norm", "attn_q_norm"])?,
                    norm(["self_attn.k_norm", "attn_k_norm"])?,
                ]),
            };
            let [queries, keys, values, output] =
                [["q", "q"], ["k", "k"], ["v", "v"], ["o", "output"]].map(|[own, gguf]| {
                    let names = names([&format!("self_attn.{own}_proj"), &format!("attn_{gguf}")]);
                    files.matrix(names.each_ref().map(String::as_str), device)
                });
            let block = MoeBlock::from_checkpoint(&checkpoint, index, &LoadOptions::new(), device)?;
            Ok(Layer {
                attention_norm,
                projections: [queries?, keys?, values?, output?],
                head_norms,
                cache: KvCache::new(1, CACHE_STEP),
                block_norm,
                block: block.with_activation_format(format)?,
            })
        };
        let layers = (0..count).map(&mut load_layer).collect::<Result<_>>()?;
        let (embedding, head) = (
            files.matrix(["model.embed_tokens.weight", "token_embd.weight"], device)?,
            ["lm_head.weight", "output.weight"],
        );
        let output = if files.has(head) { files.matrix(head, device)? } else { embedding.clone() };
        let norm = RmsNorm::new(files.vector(["model.norm.weight", "output_norm.weight"], device)?, epsilon);
        Ok(Self { embedding, layers, norm, output, settings, device: device.clone() })
    }

    /// Appends `ids` to the text so far, and returns the logits of the token after them.
    pub fn next_logits(&mut self, ids: &[u32]) -> Result<Tensor> {
        let (settings, device) = (&self.settings, &self.device);
        let start = self.layers.first().map_or(0, |layer| layer.cache.current_seq_len());
        let positions = Positions::new(settings, start, ids.len(), device)?;
        let mut x = (self.embedding.embedding(&Tensor::new(ids, device)?)? * settings.embedding_scale)?;
        // moekit's fast kernels on a GPU take 16 bits.
        let block_dtype = if device.is_cpu() { DType::F32 } else { DType::BF16 };
        for layer in &mut self.layers {
            let attended = layer.attend(&layer.attention_norm.forward(&x)?, settings, &positions)?;
            x = (x + attended * settings.residual_scale)?;
            let mixed = layer.block.forward(&layer.block_norm.forward(&x)?.to_dtype(block_dtype)?)?;
            x = (x + mixed.to_dtype(DType::F32)? * settings.residual_scale)?;
        }
        let last = self.norm.forward(&x.narrow(0, ids.len() - 1, 1)?)?;
        Ok((self.output.forward(&last)?.squeeze(0)? * settings.logit_scale)?)
    }
}

/// What the new tokens' places decide: their rotations, and the keys that they must not see.
struct Positions {
    cosines: Tensor,
    sines: Tensor,
    mask: Tensor,
}

impl Positions {
    fn new(settings: &Settings, start: usize, count: usize, device: &Device) -> Result<Self> {
        let (pairs, places) = (settings.head_size / 2, start..start + count);
        let angle = |place: usize, pair: usize| {
            (place as f64 * settings.rope_base.powf(-(pair as f64) / pairs as f64)) as f32
        };
        let angles = places.clone().flat_map(|place| (0..pairs).map(move |pair| angle(place, pair)));
        let angles = Tensor::from_iter(angles, device)?.reshape((count, pairs))?;
        let mask = places.flat_map(|place| {
            (0..start + count).map(move |key| if key > place { f32::NEG_INFINITY } else { 0.0 })
        });
        let mask = Tensor::from_iter(mask, device)?.reshape((count, start + count))?;
        Ok(Self { cosines: angles.cos()?, sines: angles.sin()?, mask })
    }
}

impl Layer {
    fn attend(
        &mut self,
        x: &Tensor,
        settings: &Settings,
        positions: &Positions,
    ) -> candle_core::Result<Tensor> {
        let (tokens, size) = (x.dim(0)?, settings.head_size);
        let heads = |index: usize| {
            self.projections[index].forward(x)?.reshape((tokens, (), size))?.transpose(0, 1)?.contiguous()
        };
        let rotated = |index: usize| {
            let own = heads(index)?;
            let own = self.head_norms.as_ref().map_or(Ok(own.clone()), |norms| norms[index].forward(&own))?;
            let rotate = if settings.is_interleaved { rope_i } else { rope };
            rotate(&own.unsqueeze(0)?, &positions.cosines, &positions.sines)?.squeeze(0)
        };
        let (queries, keys, values) = (rotated(0)?, rotated(1)?, heads(2)?);
        let (keys, values) = self.cache.append(&keys, &values)?;
        // The queries that share a head of the keys become the rows of one matrix.
        let (key_heads, seen) = (keys.dim(0)?, keys.dim(1)?);
        let scores =
            (queries.reshape((key_heads, (), size))?.matmul(&keys.t()?)? * settings.attention_scale)?;
        let weights = softmax_last_dim(&scores.reshape(((), tokens, seen))?.broadcast_add(&positions.mask)?)?;
        let mixed = weights.reshape((key_heads, (), seen))?.matmul(&values)?;
        self.projections[3]
            .forward(&mixed.reshape(((), tokens, size))?.transpose(0, 1)?.reshape((tokens, ()))?)
    }
}
