//! `moekit._native`: the ops on torch's own memory.
//!
//! Each function takes its outputs first, which Python has allocated, and then the arguments of its `torch.library`
//! schema. The module is private: it trusts that a tensor's address, shape and strides describe live memory, and that
//! outputs overlap nothing else.

#![expect(clippy::too_many_arguments, reason = "they are those of the ops' schemas")]

mod activation;
mod attention;
mod device;
mod error;
mod experts;
mod export;
mod fp8;
mod index;
mod load;
mod matmul;
mod permute;
mod pool;
mod quantized;
mod sparse;
mod tensor;
mod top_k;

use pyo3::prelude::*;

use crate::error::invalid;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        activation::{activate, activate_backward, is_gated},
        attention::{sparse_attention, sparse_attention_backward},
        experts::{experts, experts_backward},
        index::{cumsum, histogram, replicate, replicate_backward, round_up, sort},
        load::load,
        matmul::{bias_gradient, grouped_matmul, linear, quantized_matmul, weight_gradient},
        permute::{combine, combine_backward, gather},
        pool::after_fork,
        quantized::{dequantize, describe_planes, plane_dtypes, quantize, repack},
        sparse::{Pattern, masked_matmul, sample, softmax, softmax_backward, sparse_matmul, to_dense},
        tensor::check,
        top_k::{check_rule, top_k, top_k_backward},
    };
}

/// Python's integers may be negative, or huge.
fn count(name: &str, value: i64) -> moe_core::Result<usize> {
    usize::try_from(value).map_err(|_| invalid(format!("`{name}` is {value}, expected 0 or more")))
}
