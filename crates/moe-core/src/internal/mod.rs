//! What moekit's own crates share and nobody else should use. It may change in any release.
//!
//! The public enums are `non_exhaustive`, so a back end that matched on them would need a catch-all arm, and would
//! still compile after a variant was added. [`Format`], [`ElementType`] and [`Nonlinearity`] are exhaustive instead.

pub mod check;
mod parts;
mod threads;

pub use crate::experts::weighs_inputs;
pub use crate::layer::steps::{Destinations, LayerSteps};
pub use crate::layer::{norm_epsilon, workspace_byte_count};
pub use crate::ops::activation::{ACTIVATIONS, ActivationParts, Nonlinearity};
pub use crate::ops::int8_matmul::int8_matmul_into;
pub use crate::ops::norm::{rms_norm_backward_into, rms_norm_into};
pub use crate::quant::blocks::gguf_planes;
pub use crate::quant::format::{FactorType, FormatRow, GgufBlock, GgufOrder};
pub use crate::quant::repacked::{repack_into, repacked_from_bytes, repacked_matrix};
pub use crate::quant::table::{Format, for_each_format};
pub use crate::quant::weights::{format_name, stored_views};
pub use crate::routing::losses::change_totals;
pub use crate::routing::top_k::weigh_choices_into;
pub use crate::tensor::dtype::{ElementType, WideFloat};
pub use crate::tensor::scratch::{allocate_scratch, scratch_buffers, scratch_views};
pub use parts::{parameter_name, stacks};
pub use threads::on_every_core;
