//! Quantised data: the formats of weights, and FP8 rows with their scales.

pub(crate) mod activation_format;
pub(crate) mod blocks;
pub(crate) mod composite;
pub(crate) mod dequantize;
pub(crate) mod format;
pub(crate) mod owned;
pub(crate) mod packed;
pub(crate) mod quantize;
pub(crate) mod quantize_weights;
pub(crate) mod repacked;
pub(crate) mod scaled;
pub(crate) mod table;
pub(crate) mod weights;
