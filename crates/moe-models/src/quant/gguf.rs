//! GGUF's blocks, each of which holds its codes and its scales. The core's table of formats has their layouts.

use moe_core::internal::Format;

/// The formats that a GGUF file may have, as ggml spells them.
pub(super) fn format_names() -> String {
    let formats = Format::ALL.iter().filter(|format| format.row().gguf.is_some());
    formats.map(|format| format.name().to_uppercase()).collect::<Vec<_>>().join(", ")
}
