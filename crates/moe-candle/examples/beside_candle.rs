//! Times a block of Granite's shape beside the same block as candle's models have it: one expert after another on the
//! CPU, and in candle's MoE kernels on a GPU.
//!
//! `cargo run --release -p moekit-candle --example beside_candle`, with `--features cuda` for a GPU.

use std::sync::Arc;
use std::time::Instant;

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::moe::{moe_gemm, moe_gemm_gguf};
use moe_candle::{Activation, ActivationFormat, Gate, MoeBlock};

const EXPERTS: usize = 32;
const HIDDEN: usize = 1024;
const WIDTH: usize = 512;
const TOP_K: usize = 8;

/// The experts of each token, and their shares.
fn route(router: &Tensor, x: &Tensor) -> Result<[Tensor; 2]> {
    let (logits, ids) = x.to_dtype(DType::F32)?.matmul(&router.t()?)?.sort_last_dim(false)?;
    let best = |sorted: Tensor| sorted.narrow(1, 0, TOP_K)?.contiguous();
    Ok([best(ids)?, candle_nn::ops::softmax_last_dim(&best(logits)?)?])
}

struct OneByOne {
    router: Tensor,
    /// Each expert's gate and up, and its down.
    experts: Vec<[QMatMul; 2]>,
}

impl Module for OneByOne {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [ids, shares] = route(&self.router, x)?;
        let shares = shares.to_vec2::<f32>()?;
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

enum Stack {
    Dense(Tensor),
    Quantized(Arc<QTensor>),
}

struct InMoeKernels {
    router: Tensor,
    /// The gate and up, and the down.
    stacks: [Stack; 2],
}

impl Module for InMoeKernels {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let ([ids, shares], tokens) = (route(&self.router, x)?, x.dim(0)?);
        let ((experts, pairs), is_prefill) = (ids.flatten_all()?.sort_last_dim(true)?, tokens > 1);
        let project = |stack: &Stack, rows: &Tensor, shares| match stack {
            Stack::Dense(weights) => moe_gemm(rows, weights, &shares, &pairs, &experts, TOP_K, is_prefill),
            Stack::Quantized(weights) => {
                let rows = rows.to_dtype(DType::F32)?;
                moe_gemm_gguf(&rows, weights, &shares, &pairs, &experts, TOP_K, is_prefill, x.dtype())
            }
        };
        let activated = candle_nn::ops::swiglu(&project(&self.stacks[0], x, None)?)?;
        let results = project(&self.stacks[1], &activated, Some(shares))?;
        results.reshape((tokens, TOP_K, HIDDEN))?.sum(1)?.to_dtype(x.dtype())
    }
}

/// The median of several runs. Each has new tokens, so that few tokens do not keep their experts in a cache.
fn microseconds(block: &dyn Module, tokens: usize, dtype: DType, device: &Device) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..(2048 / tokens).clamp(9, 101) {
        let x = Tensor::randn(0f32, 1.0, (tokens, HIDDEN), device)?.to_dtype(dtype)?;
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
    let dtype = if device.is_cuda() { DType::BF16 } else { DType::F32 };
    let random = |shape: &[usize], deviation| Tensor::randn(0f32, deviation, shape, device)?.to_dtype(dtype);
    let (router, gate) = (random(&[EXPERTS, HIDDEN], 0.03)?, Gate::softmax(TOP_K).renormalize());
    let stacks = [random(&[EXPERTS, 2 * WIDTH, HIDDEN], 0.03)?, random(&[EXPERTS, HIDDEN, WIDTH], 0.03)?];
    println!("| Weights | T | candle | moekit |\n|---|---|---|---|");
    for (name, kind) in [(dtype.as_str(), GgmlDType::F32), ("Q4_K", GgmlDType::Q4K)] {
        let quantized = |weights: &Tensor| QTensor::quantize(&weights.force_contiguous()?, kind);
        let (ours, same_stacks) = if kind == GgmlDType::F32 {
            let ours =
                MoeBlock::new(&router, gate, stacks[0].clone(), stacks[1].clone(), Activation::SwiGlu)?;
            (ours, stacks.clone().map(Stack::Dense))
        } else {
            let [gate_up, down] = [Arc::new(quantized(&stacks[0])?), Arc::new(quantized(&stacks[1])?)];
            let ours = MoeBlock::new(&router, gate, gate_up.clone(), down.clone(), Activation::SwiGlu)?;
            // On the CPU, candle always rounds the activations of quantised weights.
            let ours =
                if device.is_cuda() { ours } else { ours.with_activation_format(ActivationFormat::Int8)? };
            (ours, [gate_up, down].map(Stack::Quantized))
        };
        let router = router.to_dtype(DType::F32)?;
        let one_by_one = |matrix: &dyn Fn(QTensor) -> Result<QMatMul>| -> Result<OneByOne> {
            let of = |stack: &Tensor, expert| matrix(quantized(&stack.get(expert)?)?);
            let experts = (0..EXPERTS).map(|expert| Ok([of(&stacks[0], expert)?, of(&stacks[1], expert)?]));
            Ok(OneByOne { router: router.clone(), experts: experts.collect::<Result<_>>()? })
        };
        let theirs: Box<dyn Module> = if device.is_cuda() {
            Box::new(InMoeKernels { router: router.clone(), stacks: same_stacks })
        } else {
            Box::new(one_by_one(&QMatMul::from_qtensor)?)
        };
        let (x, in_f32) =
            (random(&[16, HIDDEN], 1.0)?, |weights: QTensor| weights.dequantize(device).map(QMatMul::Tensor));
        let expected = one_by_one(&in_f32)?.forward(&x.to_dtype(DType::F32)?)?;
        let error = |block: &dyn Module| {
            let difference = (block.forward(&x)?.to_dtype(DType::F32)? - &expected)?;
            (difference.sqr()?.sum_all()? / expected.sqr()?.sum_all()?)?.sqrt()?.to_scalar::<f32>()
        };
        let (our_error, their_error) = (error(&ours)?, error(theirs.as_ref())?);
        eprintln!(
            "{name}, error against the same weights in f32: candle {their_error:.1e}, moekit {our_error:.1e}"
        );
        let is_exact = kind == GgmlDType::F32 && dtype == DType::F32;
        assert!(our_error < if is_exact { 1e-4 } else { 0.04 });
        for tokens in [1, 16, 512] {
            let time = |block: &dyn Module| microseconds(block, tokens, dtype, device);
            println!("| {name} | {tokens} | {:.0} | {:.0} |", time(theirs.as_ref())?, time(&ours)?);
        }
    }
    Ok(())
}
