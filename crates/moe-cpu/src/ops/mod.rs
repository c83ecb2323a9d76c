//! The ops of the core's contract. Each takes a validated request and shares its work among the threads.

mod activation;
mod bias_gradient;
mod dequantize;
mod experts;
mod index;
mod losses;
mod matmul;
mod norm;
mod permute;
mod quantize;
mod reorder;
mod repack;
mod routing;
mod scales;
