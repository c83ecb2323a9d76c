//! Rust enums whose variants shaders use by name, such as `DType_F32`.

use std::fmt::Debug;
use std::hash::{Hash, Hasher};

use moe_core::DType;
use moe_core::contract::Score;
use moe_core::internal::{ElementType, Nonlinearity};

pub(crate) trait ShaderEnum: Copy + Debug + 'static {
    const NAME: &'static str;
    const ALL: &'static [Self];

    /// The number that stands for this variant in a shader.
    fn code(self) -> u32;
}

impl ShaderEnum for DType {
    const NAME: &'static str = "DType";
    const ALL: &'static [Self] = ElementType::ALL;

    fn code(self) -> u32 {
        ElementType::of(self) as u32
    }
}

impl ShaderEnum for Nonlinearity {
    const NAME: &'static str = "Nonlinearity";
    const ALL: &'static [Self] = Self::ALL;

    fn code(self) -> u32 {
        self as u32
    }
}

impl ShaderEnum for Score {
    const NAME: &'static str = "Score";
    const ALL: &'static [Self] = &[Self::Softmax, Self::Sigmoid, Self::SqrtSoftplus];

    fn code(self) -> u32 {
        self as u32
    }
}

/// Defines an enum that is a [`ShaderEnum`].
macro_rules! shader_enum {
    ($(#[$attribute:meta])* enum $name:ident { $($variant:ident),* $(,)? }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        enum $name {
            $($variant),*
        }

        impl $crate::shader::ShaderEnum for $name {
            const NAME: &'static str = stringify!($name);
            const ALL: &'static [Self] = &[$(Self::$variant),*];

            fn code(self) -> u32 {
                self as u32
            }
        }
    };
}
pub(crate) use shader_enum;

/// An enum's WGSL constants. Every launch looks its shader up, so this is known by its name, and written only to
/// compile.
#[derive(Clone, Copy)]
pub(crate) struct Variants {
    name: &'static str,
    pub text: fn() -> String,
}

impl Variants {
    pub fn of<T: ShaderEnum>() -> Self {
        let text =
            || T::ALL.iter().map(|&own| format!("const {}_{own:?} = {}u;\n", T::NAME, own.code())).collect();
        Self { name: T::NAME, text }
    }
}

impl PartialEq for Variants {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Variants {}

impl Hash for Variants {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
