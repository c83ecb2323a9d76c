//! The table of weight formats. Everything that depends on a format, but for its decoders, comes from its row.

use super::format::{FactorType, FormatRow, GgufBlock, GgufOrder};
use crate::DType;
use crate::contract::SCALE_BLOCK;

const NO_CODEBOOK: &[u8] = &[];

macro_rules! formats {
    ($(
        $(#[$doc:meta])*
        $variant:ident $name:ident {
            block: $block:expr,
            codes: $codes:ident * $code_count:expr,
            scales: $scales:ident * $scale_count:expr,
            gguf: $(($type_id:literal, $order:ident))? $(-)?,
            unit_factors: $factor_type:ident $(($zero_point:literal))? [$($unit:expr),*]
            $(, row_factor: $row_factor:expr)?
            $(, codebook: $codebook:literal)? $(,)?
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
                        factor_type: FactorType::$factor_type $(($zero_point))?,
                        unit_factors: const { &[$($unit),*] },
                        row_factor: [$($row_factor)?].first().copied(),
                        codebook: [$(include_bytes!(concat!("../../codebooks/", $codebook, ".i8")) as &[u8],)? NO_CODEBOOK][0],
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
    /// GGUF's `Q4_0`, in blocks of 32. The codes are `qs`, 16 u8, and the scale is `d`, one f16.
    Q4_0 q4_0 { block: 32, codes: U8 * 16, scales: F16 * 1, gguf: (2, ScalesFirst), unit_factors: F16 [1.0 / 4.6] }
    /// GGUF's `Q4_1`, in blocks of 32. The codes are `qs`, 16 u8, and the scales are `d` and `m`, two f16.
    Q4_1 q4_1 { block: 32, codes: U8 * 16, scales: F16 * 2, gguf: (3, ScalesFirst), unit_factors: F16 [1.0 / 4.6, -7.5 / 4.6] }
    /// GGUF's `Q5_1`, in blocks of 32. The codes are `qh` and `qs`, 20 u8, and the scales are `d` and `m`, two f16.
    Q5_1 q5_1 { block: 32, codes: U8 * 20, scales: F16 * 2, gguf: (7, ScalesFirst), unit_factors: F16 [1.0 / 9.2, -15.5 / 9.2] }
    /// GGUF's `Q2_K`, in blocks of 256. The codes are `scales` and `qs`, 80 u8, and the scales are `d` and `dmin`, two f16.
    Q2K q2_k { block: 256, codes: U8 * 80, scales: F16 * 2, gguf: (10, ScalesLast), unit_factors: F16 [1.0 / 14.0, 1.5 / 14.0] }
    /// GGUF's `Q3_K`, in blocks of 256. The scale is `d`, one f16, and the codes are the other 108 u8.
    Q3K q3_k { block: 256, codes: U8 * 108, scales: F16 * 1, gguf: (11, ScalesLast), unit_factors: F16 [1.0 / 43.0] }
    /// GGUF's `Q5_K`, in blocks of 256. The codes are `qh` and `qs`, 160 u8, and the scales are the 16 u8 before them.
    Q5K q5_k { block: 256, codes: U8 * 160, scales: U8 * 16, gguf: (13, ScalesFirst), unit_factors: F16 [1.0 / 530.0, 15.5 / 530.0] }
    /// GGUF's `IQ4_NL`, in blocks of 32. The scale is `d`, one f16, and the codes are the other 16 u8.
    Iq4Nl iq4_nl { block: 32, codes: U8 * 16, scales: F16 * 1, gguf: (20, ScalesFirst), unit_factors: F16 [1.0 / 68.0], codebook: "iq4" }
    /// GGUF's `IQ4_XS`, in blocks of 256. The codes are `qs`, 128 u8, and the scales are the 8 u8 before them.
    Iq4Xs iq4_xs { block: 256, codes: U8 * 128, scales: U8 * 8, gguf: (23, ScalesFirst), unit_factors: F16 [1.0 / 1260.0], codebook: "iq4" }
    /// GGUF's `IQ3_S`, in blocks of 256. The scale is `d`, one f16, and the codes are the other 108 u8.
    Iq3S iq3_s { block: 256, codes: U8 * 108, scales: F16 * 1, gguf: (21, ScalesFirst), unit_factors: F16 [1.0 / 150.0], codebook: "iq3_s" }
    /// GGUF's `IQ3_XXS`, in blocks of 256. The scale is `d`, one f16, and the codes are the other 96 u8.
    Iq3Xxs iq3_xxs { block: 256, codes: U8 * 96, scales: F16 * 1, gguf: (18, ScalesFirst), unit_factors: F16 [1.0 / 150.0], codebook: "iq3_xxs" }
    /// GGUF's `IQ2_S`, in blocks of 256. The scale is `d`, one f16, and the codes are the other 80 u8.
    Iq2S iq2_s { block: 256, codes: U8 * 80, scales: F16 * 1, gguf: (22, ScalesFirst), unit_factors: F16 [1.0 / 55.0], codebook: "iq2_s" }
    /// GGUF's `IQ2_XS`, in blocks of 256. The scale is `d`, one f16, and the codes are the other 72 u8.
    Iq2Xs iq2_xs { block: 256, codes: U8 * 72, scales: F16 * 1, gguf: (17, ScalesFirst), unit_factors: F16 [1.0 / 55.0], codebook: "iq2_xs" }
    /// GGUF's `IQ2_XXS`, in blocks of 256. The scale is `d`, one f16, and the codes are the other 64 u8.
    Iq2Xxs iq2_xxs { block: 256, codes: U8 * 64, scales: F16 * 1, gguf: (16, ScalesFirst), unit_factors: F16 [1.0 / 55.0], codebook: "iq2_xxs" }
    /// GGUF's `IQ1_S`, in blocks of 256. The scale is `d`, one f16, and the codes are the other 48 u8.
    Iq1S iq1_s { block: 256, codes: U8 * 48, scales: F16 * 1, gguf: (19, ScalesFirst), unit_factors: F16 [1.0 / 7.4], codebook: "iq1" }
    /// GGUF's `IQ1_M`, in blocks of 256. The codes are `qs` and `qh`, 48 u8, and the scales are the 8 u8 after them.
    Iq1M iq1_m { block: 256, codes: U8 * 48, scales: U8 * 8, gguf: (29, ScalesLast), unit_factors: ScatteredF16 [1.0 / 7.4], codebook: "iq1" }
    /// `(code - zero point) * scale`, as GPTQ, AWQ and compressed-tensors have it. A block has 128 unsigned 4-bit codes
    /// in 64 u8, in order and low nibble first. Its one i32 holds the zero point in its lowest byte, and the scale as the
    /// other three bytes of an f32, which is exact for any f16 or bf16.
    Int4 int4 { block: 128, codes: U8 * 64, scales: I32 * 1, gguf: -, unit_factors: F32WithZeroPoint(16) [1.0 / 6.7] }
    /// [`Int4`](Self::Int4) in blocks of 32.
    Int4G32 int4_g32 { block: 32, codes: U8 * 16, scales: I32 * 1, gguf: -, unit_factors: F32WithZeroPoint(16) [1.0 / 6.7] }
    /// [`Int4`](Self::Int4) with unsigned 8-bit codes, in blocks of 128.
    Int8 int8 { block: 128, codes: U8 * 128, scales: I32 * 1, gguf: -, unit_factors: F32WithZeroPoint(255) [1.0 / 105.0] }
    /// [`Int8`](Self::Int8) in blocks of 32.
    Int8G32 int8_g32 { block: 32, codes: U8 * 32, scales: I32 * 1, gguf: -, unit_factors: F32WithZeroPoint(255) [1.0 / 105.0] }
    /// `code * scale * factor`. A block has 16 E2M1 codes in 8 u8, in order and low nibble first, and one E4M3 scale as a
    /// u8. Each row of scales starts with the four bytes of an f32 factor, and is padded to a multiple of four bytes.
    Nvfp4 nvfp4 { block: 16, codes: U8 * 8, scales: U8 * 1, gguf: -, unit_factors: E4M3 [256.0], row_factor: 1.0 / 750.0 }
}
