//! Putting a shader together from the files of `shaders/`, and from declarations that the host writes.

mod enums;
mod formats;
pub(crate) mod pipelines;
#[cfg(test)]
mod tests;
mod uniform;

use std::fmt::Write;
use std::hash::{Hash, Hasher};

use moe_core::DType;

pub(crate) use enums::{ShaderEnum, Variants, shader_enum};
pub(crate) use formats::{DECODED_WEIGHTS, Decoder};
pub(crate) use uniform::{ABSENT, ViewUniform, argument_words};

/// A file, known by its name alone.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Source {}

impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

macro_rules! sources {
    ($($name:literal),*) => {
        &[$($crate::shader::Source {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name, ".wgsl")),
        }),*]
    };
}
pub(crate) use sources;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Constant {
    Flag(bool),
    Number(u32),
    Quad([u32; 4]),
}

impl From<bool> for Constant {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<u32> for Constant {
    fn from(number: u32) -> Self {
        Self::Number(number)
    }
}

/// What a shader is compiled to know of an operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Declaration {
    pub name: &'static str,
    pub is_written: bool,
    pub quads: Option<DType>,
    pub pages: usize,
    pub page_bytes: Option<usize>,
}

/// All that decides a shader's text.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    pub sources: Vec<Source>,
    pub uses_subgroups: bool,
    /// Whether the texture of codebooks is bound, after the operands.
    pub uses_codebooks: bool,
    pub constants: Vec<(&'static str, Constant)>,
    pub enums: Vec<Variants>,
    /// A line that mentions one of these words is repeated this often, with the word counting up from 0.
    pub unrolled: Vec<(&'static str, usize)>,
    pub operands: Vec<Declaration>,
    /// The name and the type of each number in `arguments`.
    pub numbers: Vec<(&'static str, &'static str)>,
    /// The values of `arguments` that are compiled in: a name, a member of its view or nothing, and the value.
    pub known: Vec<(&'static str, &'static str, u32)>,
}

impl Source {
    fn titled(&self) -> String {
        format!("// ==== {}.wgsl\n{}", self.name, self.text)
    }
}

fn unroll(text: &str, word: &str, count: usize) -> String {
    let copies = |line: &str| match line.contains(word) {
        true => (0..count).map(|index| line.replace(word, &index.to_string())).collect(),
        false => line.to_owned(),
    };
    text.split_inclusive('\n').map(copies).collect()
}

/// Replaces each use of `arguments.{path}` with `value`.
fn compile_in(text: &str, path: &str, value: u32) -> String {
    let (used, known) = (format!("arguments.{path}"), format!("known({value}u)"));
    let mut pieces = text.split(&used);
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |text, piece| {
        let is_longer_name = piece.starts_with(|next: char| next.is_alphanumeric() || next == '_');
        text + if is_longer_name { &used } else { &known } + piece
    })
}

impl Shader {
    pub fn text(&self) -> String {
        let common = sources!["common/prelude", "common/floats", "common/dtypes"];
        let entry =
            if self.uses_subgroups { sources!["common/entry_subgroups"] } else { sources!["common/entry"] };
        let text: String = self.sources.iter().chain(common).chain(entry).map(Source::titled).collect();
        let mut text = self.unrolled.iter().fold(text, |text, &(word, count)| unroll(&text, word, count));
        text.extend([Variants::of::<DType>()].iter().chain(&self.enums).map(|variants| (variants.text)()));
        for (name, constant) in self.constants.iter().chain(&[("ABSENT", ABSENT.into())]) {
            let _ = match constant {
                Constant::Flag(flag) => writeln!(text, "const {name} = {flag};"),
                Constant::Number(number) => writeln!(text, "const {name} = {number}u;"),
                Constant::Quad([x, y, z, w]) => {
                    writeln!(text, "const {name} = vec4({x}u, {y}u, {z}u, {w}u);")
                }
            };
        }
        text += &self.uniform_text();
        let mut binding = 1;
        for operand in &self.operands {
            text += &operand.text(binding);
            binding += operand.pages;
        }
        if self.uses_codebooks {
            let _ = writeln!(text, "@group(0) @binding({binding}) var codebooks: texture_2d<u32>;");
        }
        self.known
            .iter()
            .fold(text, |text, &(name, member, value)| compile_in(&text, &[name, member].concat(), value))
    }
}

impl Declaration {
    /// The templates of `shaders/common/operand`, filled in. Its pages take the bindings from `binding` on.
    fn text(&self, binding: usize) -> String {
        let templates: &[Source] = match (self.quads.is_some(), self.is_written) {
            (false, false) => {
                sources!["common/operand/view", "common/operand/plain", "common/operand/elements"]
            }
            (false, true) => {
                sources!["common/operand/view", "common/operand/write_elements", "common/operand/elements"]
            }
            (true, false) => sources!["common/operand/view", "common/operand/plain", "common/operand/quads"],
            (true, true) => sources![
                "common/operand/view",
                "common/operand/plain",
                "common/operand/quads",
                "common/operand/write_quads"
            ],
        };
        let text = unroll(&templates.iter().map(Source::titled).collect::<String>(), "$page", self.pages);
        // A quad has as many words as an element has bytes.
        let words = self.quads.map_or(1, DType::size);
        let values = [
            ("$name", self.name.to_owned()),
            ("$binding", binding.to_string()),
            ("$access", if self.is_written { "read_write" } else { "read" }.into()),
            ("$is_split", self.page_bytes.is_some().to_string()),
            ("$units_log2", self.page_bytes.map_or(0, |bytes| (bytes / 4 / words).ilog2()).to_string()),
            ("$unit", if words == 1 { "u32".into() } else { format!("vec{words}<u32>") }),
            ("$words", "xyzw"[..words].into()),
            ("$padding", ", 0".repeat(4 - words)),
            ("$size_log2", words.ilog2().to_string()),
            ("$dtype", self.quads.map_or(ABSENT, DType::code).to_string()),
        ];
        values.iter().fold(text, |text, (word, value)| text.replace(word, value))
    }
}
