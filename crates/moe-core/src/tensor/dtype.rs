//! Element types, as run-time values and as Rust types.

use std::fmt;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// FP8 with 4 exponent bits, no infinities and a largest value of 448.
    F8E4M3,
    /// FP8 with 5 exponent bits and a largest finite value of 57344.
    F8E5M2,
    /// Bytes, also used for masks.
    U8,
    /// 16-bit signed integers.
    I16,
    /// 32-bit signed integers.
    I32,
    /// 64-bit signed integers.
    I64,
    /// 32-bit unsigned integers, for the ids of experts.
    U32,
}

impl DType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::U8 => 1,
            Self::F16 | Self::BF16 | Self::I16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether this is a floating-point type, FP8 included.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F8E4M3 | Self::F8E5M2)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
            Self::U8 => "u8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U32 => "u32",
        })
    }
}

/// The floats that matmuls, routers and activations take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum WideFloat {
    F32,
    F16,
    BF16,
}

impl WideFloat {
    /// `dtype`, if it is one of them.
    #[inline]
    pub const fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            DType::F8E4M3 | DType::F8E5M2 | DType::U8 | DType::I16 | DType::I32 | DType::I64 | DType::U32 => {
                None
            }
        }
    }
}

/// A Rust type that stands for a [`DType`]. Sealed.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The run-time value of this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        /// [`DType`] as an exhaustive enum, so that a match which misses a new dtype does not compile.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum ElementType {
            $($dtype,)*
        }

        impl ElementType {
            /// Every dtype that an op computes with.
            pub const ALL: &[DType] = &[$(DType::$dtype),*];

            /// The type that `dtype` names.
            #[inline]
            pub const fn of(dtype: DType) -> Self {
                match dtype {
                    $(DType::$dtype => Self::$dtype,)*
                    // No op computes with these: it moves their bits, or gets them as ids in i32.
                    DType::U32 => Self::I32,
                }
            }
        }

        $(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$dtype;
            }
        )*
    };
}

elements!(
    f32 => F32, f16 => F16, bf16 => BF16, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2, u8 => U8, i16 => I16, i32 => I32, i64 => I64
);

impl sealed::Sealed for u32 {}
impl Element for u32 {
    const DTYPE: DType = DType::U32;
}
