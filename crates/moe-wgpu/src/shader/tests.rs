//! Checks that the host and the shaders agree. They need no adapter.

use std::mem::offset_of;

use moe_core::DType;
use moe_core::internal::{Format, Nonlinearity};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::{Declaration, Decoder, Shader, ShaderEnum, Source, ViewUniform, argument_words, sources};

fn input(name: &'static str, quads: Option<DType>) -> Declaration {
    Declaration { name, is_written: false, quads, pages: 1, page_bytes: None }
}

/// Parses and validates `shader`, with `kernel` as its first file.
fn compile(kernel: &'static str, mut shader: Shader) -> naga::Module {
    shader.sources.insert(0, Source { name: "kernel", text: kernel });
    shader.constants.extend([("THREADS", 1.into()), ("HAS_EXACT_F16", true.into())]);
    shader.numbers.extend([("items", "u32"), ("grid_width", "u32")]);
    let text = shader.text();
    let module =
        naga::front::wgsl::parse_str(&text).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&text)));
    let outcome = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    outcome.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&text)));
    module
}

/// The name and the byte offset of each member of a WGSL struct, and its size.
fn layout_of<'a>(module: &'a naga::Module, name: &str) -> (Vec<(&'a str, usize)>, usize) {
    let (_, found) = module.types.iter().find(|(_, own)| own.name.as_deref() == Some(name)).unwrap();
    let naga::TypeInner::Struct { members, span } = &found.inner else { panic!("{name} is not a struct") };
    let members = members.iter().map(|member| (member.name.as_deref().unwrap(), member.offset as usize));
    (members.collect(), *span as usize)
}

#[test]
fn a_view_has_the_same_layout_in_rust_and_wgsl() {
    let module = compile("fn run(item: u32) {}\n", Shader::default());
    let members = vec![
        ("strides", offset_of!(ViewUniform, strides)),
        ("offset", offset_of!(ViewUniform, offset)),
        ("dtype", offset_of!(ViewUniform, dtype)),
        ("size_log2", offset_of!(ViewUniform, size_log2)),
        ("first_page", offset_of!(ViewUniform, first_page)),
    ];
    assert_eq!(layout_of(&module, "View"), (members, size_of::<ViewUniform>()));
}

#[test]
fn each_argument_is_written_where_the_shader_reads_it() {
    let operands = vec![input("x", None), input("y", Some(DType::F16))];
    let shader = Shader { operands, numbers: vec![("count", "u32"), ("factor", "f32")], ..Shader::default() };
    let module = compile("fn run(item: u32) {}\n", shader);
    let views = [1, 2].map(|first| ViewUniform { strides: [first, 0, 0, 0], ..Default::default() });
    let words = argument_words(views.into_iter(), &[3, 4, 5, 6]);
    let found: Vec<_> =
        layout_of(&module, "Arguments").0.into_iter().map(|(name, at)| (name, words[at / 4])).collect();
    assert_eq!(found, [("x", 1), ("y", 2), ("count", 3), ("factor", 4), ("items", 5), ("grid_width", 6)]);
}

#[test]
fn only_the_known_arguments_are_compiled_in() {
    const KERNEL: &str =
        "fn run(item: u32) { let all = vec3(arguments.row, arguments.rows, arguments.x.dtype); }\n";
    let shader = Shader {
        sources: vec![Source { name: "kernel", text: KERNEL }],
        known: vec![("row", "", 7), ("x", ".dtype", 2)],
        ..Shader::default()
    };
    assert!(shader.text().contains("vec3(known(7u), arguments.rows, known(2u))"));
}

/// Compiles what GEMM and GEMV call of a decoder, with its planes bound in each way that they can be.
fn compile_decoder(decoder: Decoder) {
    const KERNEL: &str = "
        var<private> group: u32;
        fn run(item: u32) {
            let quad = right_values(right_packet(right_rows_at(QUAD).x, item, 4));
            let product = gemv_dot(gemv_prepare(load_sixteen(item, QUAD_SPACING * QUAD)), mat4x4<f32>());
        }
    ";
    for in_quads in [[false; 2], [decoder.loads_quads(), decoder.loads_scale_quads()]] {
        let [codes, scales] = in_quads.map(|in_quads| in_quads.then_some(DType::I32));
        let step = if decoder.has_own_gemv() { &[][..] } else { sources!["matmul/gemv_step"] };
        let shader = Shader {
            sources: [&decoder.sources(), step].concat(),
            constants: decoder.constants(in_quads),
            uses_codebooks: decoder.has_large_codebook(),
            operands: vec![input("right", codes), input("scales", scales)],
            numbers: vec![("rows_per_scale_log2", "u32")],
            ..Shader::default()
        };
        compile(KERNEL, shader);
    }
}

#[test]
fn every_decoder_compiles_with_the_sizes_of_its_format() {
    Format::ALL.iter().copied().map(Decoder::of).for_each(compile_decoder);
}

#[test]
fn a_format_may_have_a_gemv_step_of_its_own() {
    const STEP: &str = "
alias GemvWeights = Decoded;
fn gemv_prepare(sixteen: Sixteen) -> Decoded { return decode(sixteen.encoded, sixteen.column); }
fn gemv_dot(weights: Decoded, inputs: mat4x4<f32>) -> f32 { return weights.scale * inputs[0].x; }
";
    let plain = Decoder::of(Format::Q8_0);
    let tuned =
        Decoder { file: Source { text: [plain.file.text, STEP].concat().leak(), ..plain.file }, ..plain };
    assert!(tuned.has_own_gemv() && !plain.has_own_gemv());
    compile_decoder(tuned);
}

#[test]
fn every_nonlinearity_has_a_case() {
    let text = sources!["activation/nonlinearities"][0].text;
    for nonlinearity in Nonlinearity::ALL {
        assert!(text.contains(&format!("case Nonlinearity_{nonlinearity:?}:")), "{nonlinearity:?}");
    }
}

#[test]
fn every_float_is_converted_in_both_directions() {
    let (decoding, encoding) = sources!["common/dtypes"][0].text.split_once("fn encode_elements").unwrap();
    for dtype in <DType as ShaderEnum>::ALL.iter().filter(|dtype| dtype.is_float()) {
        let name = format!("DType_{dtype:?}");
        assert!(decoding.contains(&name) && encoding.contains(&name), "{dtype}");
    }
}
