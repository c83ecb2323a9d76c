//! GGUF's blocks, each of which holds its codes and its scales. The core's table of formats has their layouts.

use moe_core::internal::{Format, GgufOrder};

use super::Planes;

/// The formats that a GGUF file may have, as ggml spells them.
pub(super) fn format_names() -> String {
    let formats = Format::ALL.iter().filter(|format| format.row().gguf.is_some());
    formats.map(|format| format.name().to_uppercase()).collect::<Vec<_>>().join(", ")
}

/// The codes and the scales of `blocks`, which are of a format that GGUF has.
pub fn gguf_planes(format: Format, blocks: &[u8]) -> [Vec<u8>; 2] {
    let order = format.row().gguf.expect("only GGUF's formats come in blocks").order;
    let Planes { codes, scales } = split_blocks(format, order, blocks);
    [codes, scales]
}

pub(super) fn split_blocks(format: Format, order: GgufOrder, blocks: &[u8]) -> Planes {
    let (code_bytes, scale_bytes) = (format.code_bytes(), format.scale_bytes());
    let (mut codes, mut scales) = (Vec::with_capacity(blocks.len()), Vec::new());
    for block in blocks.chunks_exact(code_bytes + scale_bytes) {
        match order {
            GgufOrder::ScalesFirst => {
                scales.extend(&block[..scale_bytes]);
                codes.extend(&block[scale_bytes..]);
            }
            GgufOrder::ScalesLast => {
                codes.extend(&block[..code_bytes]);
                scales.extend(&block[code_bytes..]);
            }
            GgufOrder::SplitNibbles => {
                scales.extend(&block[..scale_bytes]);
                codes.extend(block[scale_bytes..].chunks(2).map(|two| two[0] & 0x0f | two[1] << 4));
                codes.extend(block[scale_bytes..].chunks(2).map(|two| two[0] >> 4 | two[1] & 0xf0));
            }
        }
    }
    Planes { codes, scales }
}
