//! The primitive ops. Each checks its arguments and hands one request to the back end.

pub(crate) mod activation;
pub(crate) mod convert;
pub(crate) mod counting;
pub(crate) mod int8_matmul;
pub(crate) mod linear;
pub(crate) mod matmul;
pub(crate) mod matmul_options;
pub(crate) mod norm;
pub(crate) mod pair_values;
pub(crate) mod permute;
pub(crate) mod permute_backward;
pub(crate) mod replicate;
pub(crate) mod scaled_matmul;
pub(crate) mod sort;
