//! The table of weight formats. Everything that depends on a format, but for its decoders, comes from its row.

use std::fmt;

use crate::DType;
use crate::contract::SCALE_BLOCK;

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
}

macro_rules! formats {
    ($(
        $(#[$doc:meta])*
        $variant:ident $name:ident {
            block: $block:expr,
            codes: $codes:ident * $code_count:expr,
            scales: $scales:ident * $scale_count:expr,
            gguf: $(($type_id:literal, $order:ident))? $(-)?,
            unit_factors: $factor_type:ident $unit_factors:expr $(,)?
        }
    )*) => {
        /// A format of quantised weights. Each row of a matrix is cut into blocks, which have *codes* and *scales*.
        ///
        /// [`block`](Self::block) and [`parts`](Self::parts) give their sizes. GGUF keeps both in one block. Here they
        /// are two tensors, so that the codes are aligned.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Packing {
            $($(#[$doc])* $variant,)*
        }

        /// [`Packing`] as an exhaustive enum, so that a match which misses a new format does not compile.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Format {
            $($(#[$doc])* $variant,)*
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The format that `packing` names.
            #[inline]
            pub const fn of(packing: Packing) -> Self {
                match packing {
                    $(Packing::$variant => Self::$variant,)*
                }
            }

            /// The public name of this format.
            #[inline]
            pub const fn packing(self) -> Packing {
                match self {
                    $(Self::$variant => Packing::$variant,)*
                }
            }

            /// The name in messages and workloads, which the format's decoder files have too.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($name),)*
                }
            }

            /// Its row of the table.
            #[inline]
            pub const fn row(self) -> FormatRow {
                match self {
                    $(Self::$variant => FormatRow {
                        block: $block,
                        codes: (DType::$codes, $code_count),
                        scales: (DType::$scales, $scale_count),
                        gguf: [$(GgufBlock { type_id: $type_id, order: GgufOrder::$order })?].first().copied(),
                        factor_type: FactorType::$factor_type,
                        unit_factors: const { &$unit_factors },
                    },)*
                }
            }
        }

        /// Calls the macro `$callback` with each format's variant and name: `Fp8 fp8, Mxfp4 mxfp4, ...`.
        ///
        /// A back end finds its decoder files with it, and so keeps no list of its own.
        #[doc(hidden)]
        #[macro_export]
        macro_rules! __for_each_format {
            ($callback:ident) => {
                $callback! { $($variant $name),* }
            };
        }
        pub use __for_each_format as for_each_format;
    };
}

// New rows go at the end: the order of a released enum does not change.
formats! {
    /// `code * scale`. A block has 128 f8e4m3 codes and one f32 scale, and a row's last block may be short. The scales
    /// may also have one row for each 128 rows of codes.
    Fp8 fp8 { block: SCALE_BLOCK, codes: F8E4M3 * SCALE_BLOCK, scales: F32 * 1, gguf: -, unit_factors: F32 [1.0 / 100.0] }
    /// `code * 2^(scale - 127)`. A block has 32 E2M1 codes in 16 u8, in order and low nibble first, and one u8 scale. A
    /// scale above 240 may give no finite value.
    Mxfp4 mxfp4 { block: 32, codes: U8 * 16, scales: U8 * 1, gguf: (39, SplitNibbles), unit_factors: E8M0 [0.5] }
    /// GGUF's `Q8_0`, in blocks of 32. The codes are `qs`, 32 u8, and the scale is `d`, one f16.
    Q8_0 q8_0 { block: 32, codes: U8 * 32, scales: F16 * 1, gguf: (8, ScalesFirst), unit_factors: F16 [1.0 / 74.0] }
    /// GGUF's `Q4_K`, in blocks of 256. The codes are `qs`, 128 u8, and the scales are the 16 u8 before them.
    Q4K q4_k { block: 256, codes: U8 * 128, scales: U8 * 16, gguf: (12, ScalesFirst), unit_factors: F16 [1.0 / 260.0, 7.5 / 260.0] }
    /// GGUF's `Q6_K`, in blocks of 256. The codes are `ql`, `qh` and `scales`, 208 u8, and the scale is `d`, one f16.
    Q6K q6_k { block: 256, codes: U8 * 208, scales: F16 * 1, gguf: (14, ScalesLast), unit_factors: F16 [1.0 / 1370.0] }
    /// GGUF's `Q5_0`, in blocks of 32. The codes are `qh` and `qs`, 20 u8, and the scale is `d`, one f16.
    Q5_0 q5_0 { block: 32, codes: U8 * 20, scales: F16 * 1, gguf: (6, ScalesFirst), unit_factors: F16 [1.0 / 9.25] }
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

    /// The multiples of bytes at which the codes and the scales start in their memory.
    ///
    /// FP8 rows have any length, so their codes cannot be aligned. Scales that are a record of bytes start on the
    /// largest power of two, up to 16, that divides the record, so that kernels can load it in words.
    pub const fn alignment(self) -> [usize; 2] {
        let record = 1 << (self.scale_bytes() | 16).trailing_zeros();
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
