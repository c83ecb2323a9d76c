//! Causal attention over a long sequence, where each token sees a window and the first block, and its gradients.
//!
//! `cargo run --release --example sparse_attention`. For a GPU, replace `Cpu::new()`: nothing else changes.

use moekit::sparse::{AttentionBuilder, SparseBackend};
use moekit::{Cpu, Result, Tensor};

const HEADS: usize = 2;
const WIDTH: usize = 64;
const BLOCK: usize = 64;

/// Returns the last token's output, and how much the first token's value counts in all outputs together.
fn attend<B: SparseBackend>(device: &B, tokens: usize) -> Result<[f32; 2]> {
    let attention = AttentionBuilder::new(tokens)
        .causal()
        .sliding_window(256)
        .global_tokens([0])
        .blocks(device, HEADS, BLOCK)?;
    let (stored, all) = (attention.pattern().entries(), HEADS * (tokens / BLOCK).pow(2));
    println!("{tokens} tokens: {stored} of {all} blocks are stored");

    // With equal keys, a token takes the mean of what it sees. Each value is its token's position.
    let shape = [1, HEADS, tokens, WIDTH];
    let ones = Tensor::from_slice(device, &vec![1f32; HEADS * tokens * WIDTH], &shape)?;
    let positions: Vec<f32> =
        (0..HEADS * tokens * WIDTH).map(|index| (index / WIDTH % tokens) as f32).collect();
    let (queries, keys, values) = (&ones, &ones, &Tensor::from_slice(device, &positions, &shape)?);

    let (output, log_sum_exp) = attention.fused(queries, keys, values)?;
    let gradients = attention.fused_backward(&ones, queries, keys, values, &output, &log_sum_exp)?;
    Ok([output.to_vec()?[(tokens - 1) * WIDTH], gradients.values.to_vec()?[0]])
}

fn main() -> Result<()> {
    let [last, first] = attend(&Cpu::new(), 16384)?;
    println!("the last token's mean position is {last:.1}, and the first value has the gradient {first:.1}");
    Ok(())
}

#[test]
fn the_last_token_sees_five_blocks_and_the_first() {
    let [last, first] = attend(&Cpu::new(), 1024).unwrap();
    let seen: usize = (0..64).chain(1024 - 320..1024).sum();
    let shares: f32 = (0..1024).map(|token| 1.0 / (token + 1).min(321 + token % 64) as f32).sum();
    assert!((last - seen as f32 / 384.0).abs() < 1e-2 && (first - shares).abs() < 1e-3, "{last} {first}");
}
