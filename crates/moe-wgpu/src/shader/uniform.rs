//! The uniform `arguments` of a dispatch: a [`ViewUniform`] for each operand, and then a word for each number.

use bytemuck::{Pod, Zeroable};
use moe_core::DType;

use super::{Shader, ShaderEnum};

/// The dtype of an optional operand that is left out.
pub(crate) const ABSENT: u32 = <DType as ShaderEnum>::ALL.len() as u32;

/// `View` of common/prelude.wgsl. A test compares the two layouts.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ViewUniform {
    pub strides: [u32; 4],
    pub offset: u32,
    pub dtype: u32,
    pub size_log2: u32,
    pub first_page: u32,
}

/// The contents of `arguments`, from values in the order of [`Shader::operands`] and [`Shader::numbers`].
pub(crate) fn argument_words(views: impl Iterator<Item = ViewUniform>, numbers: &[u32]) -> Vec<u32> {
    views.flat_map(bytemuck::cast::<_, [u32; 8]>).chain(numbers.iter().copied()).collect()
}

impl Shader {
    /// The declaration of `arguments`.
    pub(super) fn uniform_text(&self) -> String {
        let fields =
            self.operands.iter().map(|operand| (operand.name, "View")).chain(self.numbers.iter().copied());
        let fields: String = fields.map(|(name, kind)| format!("    {name}: {kind},\n")).collect();
        format!("struct Arguments {{\n{fields}}}\n@group(0) @binding(0) var<uniform> arguments: Arguments;\n")
    }
}
