//! Times a block of Granite's shape beside the same block in candle's own ops, which run one expert after another as
//! candle's models do.
//!
//! `cargo run --release -p moekit-candle --example beside_candle`

use std::sync::Arc;
use std::time::Instant;

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{Device, Module, Result, Tensor};
use moe_candle::{Activation, ActivationFormat, Gate, MoeBlock};

const EXPERTS: usize = 32;
const HIDDEN: usize = 1024;
const WIDTH: usize = 512;
const TOP_K: usize = 8;

struct OneByOne {
    router: Tensor,
    /// Each expert's gate and up, and its down.
    experts: Vec<[QMatMul; 2]>,
}

impl Module for OneByOne {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (logits, ids) = x.matmul(&self.router.t()?)?.sort_last_dim(false)?;
        let shares =
            candle_nn::ops::softmax_last_dim(&logits.narrow(1, 0, TOP_K)?.contiguous()?)?.to_vec2::<f32>()?;
        let mut chosen = vec![(Vec::new(), Vec::new()); EXPERTS];
        for (token, (ids, shares)) in (0u32..).zip(ids.to_vec2::<u32>()?.iter().zip(shares)) {
            for (&id, share) in ids.iter().zip(shares) {
                chosen[id as usize].0.push(token);
                chosen[id as usize].1.push(share);
            }
        }
        let mut y = x.zeros_like()?;
        for ((tokens, shares), [gate_up, down]) in
            chosen.into_iter().zip(&self.experts).filter(|(own, _)| !own.0.is_empty())
        {
            let (tokens, shares) =
                (Tensor::new(tokens, x.device())?, Tensor::new(shares, x.device())?.unsqueeze(1)?);
            let activated = candle_nn::ops::swiglu(&gate_up.forward(&x.index_select(&tokens, 0)?)?)?;
            y = y.index_add(&tokens, &down.forward(&activated)?.broadcast_mul(&shares)?, 0)?;
        }
        Ok(y)
    }
}

/// The median of several runs. Each has new tokens, so that few tokens do not keep their experts in a cache.
fn microseconds(block: &dyn Module, tokens: usize, device: &Device) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..(2048 / tokens).clamp(9, 101) {
        let x = Tensor::randn(0f32, 1.0, (tokens, HIDDEN), device)?;
        device.synchronize()?;
        let start = Instant::now();
        block.forward(&x)?;
        device.synchronize()?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let device = &Device::cuda_if_available(0)?;
    let random = |shape: &[usize]| Tensor::randn(0f32, 0.03, shape, device);
    let (router, gate) = (random(&[EXPERTS, HIDDEN])?, Gate::softmax(TOP_K).renormalize());
    let stacks = [random(&[EXPERTS, 2 * WIDTH, HIDDEN])?, random(&[EXPERTS, HIDDEN, WIDTH])?];
    println!("| Weights | T | candle | moekit |\n|---|---|---|---|");
    for (name, kind) in [("f32", GgmlDType::F32), ("Q4_K, with int8 activations", GgmlDType::Q4K)] {
        let quantized = |weights: &Tensor| QTensor::quantize(&weights.force_contiguous()?, kind);
        let matrix = |stack: &Tensor, expert| QMatMul::from_qtensor(quantized(&stack.get(expert)?)?);
        let experts =
            (0..EXPERTS).map(|expert| Ok([matrix(&stacks[0], expert)?, matrix(&stacks[1], expert)?]));
        let theirs = OneByOne { router: router.clone(), experts: experts.collect::<Result<_>>()? };
        let ours = if kind == GgmlDType::F32 {
            MoeBlock::new(&router, gate, stacks[0].clone(), stacks[1].clone(), Activation::SwiGlu)?
        } else {
            let (gate_up, down) = (Arc::new(quantized(&stacks[0])?), Arc::new(quantized(&stacks[1])?));
            // candle always rounds the activations of quantised weights.
            MoeBlock::new(&router, gate, gate_up, down, Activation::SwiGlu)?
                .with_activation_format(ActivationFormat::Int8)?
        };
        let x = Tensor::randn(0f32, 1.0, (16, HIDDEN), device)?;
        let (y, expected) = (ours.forward(&x)?, theirs.forward(&x)?);
        let error =
            ((y - &expected)?.sqr()?.sum_all()? / expected.sqr()?.sum_all()?)?.sqrt()?.to_scalar::<f32>()?;
        assert!(error < if kind == GgmlDType::F32 { 1e-4 } else { 0.04 }, "the blocks differ by {error}");
        for tokens in [1, 16, 512] {
            let (candle, moekit) =
                (microseconds(&theirs, tokens, device)?, microseconds(&ours, tokens, device)?);
            println!("| {name} | {tokens} | {candle:.0} | {moekit:.0} |");
        }
    }
    Ok(())
}
