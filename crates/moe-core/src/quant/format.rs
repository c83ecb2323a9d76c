//! What a row of the table of weight formats says, and what follows from it.

use std::fmt;

use super::table::{Format, Packing};
use crate::DType;

/// What a format's row says.
#[derive(Clone, Copy, Debug)]
pub struct FormatRow {
    /// The weights in a block.
    pub block: usize,
    /// The dtype of the codes, and how many a block has.
    pub codes: (DType, usize),
    /// The same for the scales.
    pub scales: (DType, usize),
    /// How GGUF stores the format, if it does.
    pub gguf: Option<GgufBlock>,
    /// The number type of the factors that a block's scales start with.
    pub factor_type: FactorType,
    /// The values of those factors that give random codes a spread of about one. Tests and benchmarks draw from them.
    pub unit_factors: &'static [f32],
    /// Set if each row of scales starts with an f32 factor of the whole row, to the value that goes with `unit_factors`.
    pub row_factor: Option<f32>,
    /// The signed bytes that the codes are indices into, or none. `codebooks/README.md` has their shapes.
    pub codebook: &'static [u8],
}

/// A format's block in a GGUF file, which holds the codes and the scales together.
#[derive(Clone, Copy, Debug)]
pub struct GgufBlock {
    /// ggml's number for the type.
    pub type_id: u32,
    /// Where the scales and the codes are.
    pub order: GgufOrder,
}

/// How a GGUF block differs from a block of our two planes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgufOrder {
    /// The scales, and then the codes.
    ScalesFirst,
    /// The codes, and then the scales.
    ScalesLast,
    /// The scales, and then 4-bit codes whose first half fills the low nibbles. Ours are in order, two in a byte.
    SplitNibbles,
}

/// How a floating-point factor is stored among a block's scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FactorType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// A power of two: one byte, with a bias of 127.
    E8M0,
    /// FP8 with 4 exponent bits.
    E4M3,
    /// An f32 whose lowest byte is not part of it, and holds a zero point of up to this value.
    F32WithZeroPoint(u8),
    /// An f16 in the highest four bits of four 16-bit words, low bits first.
    ScatteredF16,
}

impl Format {
    /// The weights in a block.
    #[inline]
    pub const fn block(self) -> usize {
        self.row().block
    }

    /// The bytes of a block's codes.
    #[inline]
    pub const fn code_bytes(self) -> usize {
        self.row().codes.0.size() * self.row().codes.1
    }

    /// The bytes of a block's scales.
    #[inline]
    pub const fn scale_bytes(self) -> usize {
        self.row().scales.0.size() * self.row().scales.1
    }

    /// The bytes of a block's codes and scales together, which is its size in GGUF.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.code_bytes() + self.scale_bytes()
    }

    /// The bytes in a row of scales before those of its first block.
    #[inline]
    pub const fn scale_header_bytes(self) -> usize {
        if self.row().row_factor.is_some() { size_of::<f32>() } else { 0 }
    }

    /// The elements in the row of scales for this many `inputs`. With a header, rows are padded to keep it aligned.
    #[inline]
    pub const fn scale_row_length(self, inputs: usize) -> usize {
        let (length, header) =
            (inputs.div_ceil(self.block()) * self.row().scales.1, self.scale_header_bytes());
        if header == 0 { length } else { header + length.next_multiple_of(header) }
    }

    /// The multiples of bytes at which the codes and the scales start in their memory.
    ///
    /// FP8 rows have any length, so their codes cannot be aligned. Scales that are a record of bytes start on the
    /// largest power of two, up to 16, that divides the record, so that kernels can load it in words.
    pub const fn alignment(self) -> [usize; 2] {
        let record = if self.scale_header_bytes() > 0 {
            self.scale_header_bytes()
        } else {
            1 << (self.scale_bytes() | 16).trailing_zeros()
        };
        [if matches!(self, Self::Fp8) { 1 } else { 16 }, record]
    }
}

impl Packing {
    /// The inputs in a block.
    #[inline]
    pub const fn block(self) -> usize {
        Format::of(self).block()
    }

    /// The dtype of the codes and how many a block has, and the same for the scales.
    #[inline]
    pub const fn parts(self) -> [(DType, usize); 2] {
        let row = Format::of(self).row();
        [row.codes, row.scales]
    }
}

impl fmt::Display for Packing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(Format::of(*self).name())
    }
}
