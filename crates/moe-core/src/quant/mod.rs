//! Quantised data: the formats of weights, and FP8 rows with their scales.

pub(crate) mod formats;
pub(crate) mod packed;
pub(crate) mod quantize;
pub(crate) mod scaled;
pub(crate) mod weights;
