//! The core's ops, each as launches of shaders.

mod activation;
mod counting_sort;
mod experts;
mod index;
mod losses;
mod matmul;
mod norm;
mod permute;
mod quantize;
mod routing;
