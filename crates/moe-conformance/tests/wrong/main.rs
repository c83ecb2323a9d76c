//! The suite, tested: it must catch each fault that is planted in the example back end.

mod faulty;
mod faulty_fp8;
#[path = "../../examples/backend/simple/mod.rs"]
mod simple;

use faulty::{Fault, Faulty};
use moe_conformance::Suite;
use moe_conformance::internal::failures;
use moe_core::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32, I16, I32, I64};
use moe_core::internal::Format;

const WIDE: &[DType] = &[F32, F16, BF16];
const FLOATS: &[DType] = &[F32, F16, BF16, F8E4M3, F8E5M2];
const INTEGERS: &[DType] = &[I16, I32, I64];

/// Fails with those `trials` in which no test whose name contains the filter fails with the given words.
fn expect_caught<F: AsRef<str>>(trials: impl IntoIterator<Item = (Fault, F, &'static str)>) {
    let is_missed = |(fault, filter, words): &(Fault, F, &str)| {
        // The random cases are small, so they come before the rest of a family.
        let filters = [format!("{}random", filter.as_ref()), filter.as_ref().into()];
        let mut failed =
            filters.iter().flat_map(|filter| failures(Suite::new("faulty", Ok(Faulty(*fault))), filter));
        !failed.any(|(_, message)| message.contains(words))
    };
    let missed = trials.into_iter().filter(is_missed);
    let missed = Vec::from_iter(
        missed.map(|(fault, filter, words)| format!("{fault:?}, {}, {words}", filter.as_ref())),
    );
    assert!(missed.is_empty(), "the suite missed {missed:#?}");
}

#[test]
fn no_fault_gives_no_failure() {
    for filter in [
        "::experts::random",
        "::int8_mode_layers::",
        "::layer::random",
        "::norm::random",
        "::losses::deepseek_v4",
        "::block_parts::",
    ] {
        assert_eq!(failures(Suite::without_sparse("right", Ok(Faulty(Fault::None))), filter).next(), None);
    }
}

#[test]
fn a_tenth_less_is_caught_in_each_op_and_dtype() {
    // The method with the fault, the dtypes of its result, the family of tests, and the name of what they check.
    let ops = [
        ("top_k", &[F32][..], "top_k", "`weights`"),
        ("top_k_backward", WIDE, "top_k_backward", "`out`"),
        ("weigh_choices", &[F32], "weigh_choices", "`weights`"),
        ("plan", &[I32], "plan", "`counts`"),
        ("losses", &[F32], "losses", "_loss`"),
        ("losses_backward", WIDE, "losses", "the logits' gradient"),
        ("convert", FLOATS, "convert", "`out`"),
        ("gather", FLOATS, "gather", "`out`"),
        ("combine", FLOATS, "combine", "`out`"),
        ("pair_dot", WIDE, "pair_dot", "`out`"),
        ("scales", &[F32], "quantize", "`scales`"),
        ("sort", INTEGERS, "integers", "expected"),
        ("histogram", &[I32], "integers", "expected"),
        ("cumsum", INTEGERS, "integers", "expected"),
        ("round_up", INTEGERS, "integers", "expected"),
        ("take", WIDE, "maps", "expected"),
        ("replicate", WIDE, "replicate", "expected"),
        ("replicate_backward", WIDE, "replicate", "expected"),
        ("grouped_matmul", WIDE, "matmul", "`out`"),
        ("grouped_matmul", &[F32, BF16], "megablox", "expected"),
        ("weight_gradient", WIDE, "matmul", "the weights' gradient"),
        ("bias_gradient", WIDE, "matmul", "the bias's gradient"),
        ("dequantize", WIDE, "dequantize", "`the weights`"),
        ("reorder_columns", WIDE, "composite", "`out`"),
        ("activate", WIDE, "activate", "`out`"),
        ("activate_backward", WIDE, "activate", "the input's gradient"),
        ("rms_norm", WIDE, "norm", "`out`"),
        ("rms_norm_backward", WIDE, "norm", "the input's gradient"),
        ("weight_terms", WIDE, "norm", "`weight_terms`"),
        ("rms_norm", &[F32, BF16], "block_parts", "`logits`"),
        ("combine", WIDE, "experts", "`out`"),
        ("activate_backward", WIDE, "experts", "gradient Input"),
        ("weights_gradient", WIDE, "experts", "gradient RoutingWeights"),
        ("weight_gradient", WIDE, "experts", "gradient Of("),
        ("bias_gradient", WIDE, "experts", "Bias)"),
        ("combine", &[F32, BF16], "lora", "`out`"),
        ("weight_gradient", &[F32, BF16], "lora", "Lora"),
        ("combine", WIDE, "layer", "`out`"),
        ("top_k_backward", WIDE, "layer", "gradient"),
        ("quantize_weights", &[F8E4M3], "fp8_mode_quantize_weights", "`codes`"),
        ("quantize_weights", &[F32], "fp8_mode_quantize_weights", "`scales`"),
        ("scaled_matmul", WIDE, "fp8_mode_scaled_matmul", "`out`"),
        ("scaled_matmul", WIDE, "fp8_mode_experts", "`out`"),
        ("quantize_rows", &[F32], "fp8_mode_experts", "`out`"),
        ("activate_backward", WIDE, "fp8_mode_experts", "gradient Input"),
        ("combine", &[BF16], "fp8_mode_layer", "`out`"),
        ("int8_matmul", &[F32], "int8_mode_experts", "`out`"),
        ("combine", WIDE, "int8_mode_experts", "`out`"),
        ("sampled_matmul", WIDE, "sparse_masked_matmul", "expected"),
        ("grouped_matmul", &[F32], "sparse_dense_mask", "expected"),
        ("sampled_matmul", &[F32], "sparse_attention", "expected"),
        ("sparse_matmul", WIDE, "sparse_matmul", "expected"),
        ("sparse_matmul", WIDE, "sparse_attention", "`output`"),
        ("sparse_softmax", WIDE, "sparse_softmax", "expected"),
        ("sparse_softmax_backward", WIDE, "sparse_softmax", "expected"),
        ("sparse_softmax_backward", WIDE, "sparse_attention", "`queries`"),
        ("move_entries", WIDE, "sparse_tensors", "expected"),
        ("elementwise", WIDE, "sparse_tensors", "expected"),
    ];
    expect_caught(ops.into_iter().flat_map(|(method, dtypes, family, words)| {
        dtypes.iter().map(move |&dtype| (Fault::Shrunk(method, dtype), format!("::{family}::"), words))
    }));
}

#[test]
fn a_tenth_less_is_caught_in_each_format() {
    let trials = Format::ALL.iter().flat_map(|format| {
        let (name, forward, backward) = (
            format.name(),
            Fault::ShrunkFormat(format.packing(), false),
            Fault::ShrunkFormat(format.packing(), true),
        );
        [
            (forward, format!("::packed::{name}_decoding"), "`out`"),
            (backward, format!("::packed::{name}_decoding"), "the input's gradient"),
            (Fault::ShrunkExperts, format!("::experts::{name}_few_tokens"), "`out`"),
            (Fault::ShrunkExperts, format!("::experts::{name}_many_tokens"), "`out`"),
            (
                Fault::Shrunk("activate_backward", BF16),
                format!("::experts::{name}_few_tokens"),
                "gradient Input",
            ),
        ]
    });
    expect_caught(trials);
}

#[test]
fn a_tenth_less_is_caught_in_fused_attention() {
    let cases = [(BF16, "bf16_64_causal_grouped"), (F16, "f16_16_global"), (F32, "f32_csr_plain")];
    let trials = cases.into_iter().flat_map(|(dtype, case)| {
        let results = [
            ("attention", dtype, "`out`"),
            ("log_sum_exp", F32, "`log_sum_exp`"),
            ("grad_queries", dtype, "`grad_queries`"),
            ("grad_keys", dtype, "`grad_keys`"),
            ("grad_values", dtype, "`grad_values`"),
        ];
        results.map(|(name, dtype, words)| {
            (Fault::Shrunk(name, dtype), format!("::fused_attention::{case}"), words)
        })
    });
    expect_caught(trials);
}

/// The worst case of these is larger than their results.
#[test]
fn a_tenth_less_is_caught_after_long_sums() {
    for name in ["q4_k", "q6_k", "mxfp4_with_biases", "long_reductions"] {
        let suite = Suite::without_sparse("shrunk", Ok(Faulty(Fault::ShrunkExperts)));
        let (test, message) = failures(suite, &format!("::experts::{name}")).next().expect(name);
        assert!(test.ends_with(name) && message.contains("`out`"), "{test}: {message}");
    }
}

#[test]
fn a_tenth_less_is_caught_with_fp8_activations() {
    let forward = [
        "training_one_token",
        "training_ten_rows",
        "training_fifty_rows",
        "mxfp4_one_token",
        "mxfp4_ten_rows",
    ];
    let backward = ["training_one_token", "training_ten_rows"];
    let trial = |fault, words| move |name| (fault, format!("::fp8_mode_experts::{name}"), words);
    let forward = forward.map(trial(Fault::ShrunkExperts, "`out`"));
    expect_caught(
        forward
            .into_iter()
            .chain(backward.map(trial(Fault::Shrunk("activate_backward", BF16), "gradient Input"))),
    );
}

#[test]
fn hoppers_short_sums_and_a_lack_of_fp8_are_no_faults() {
    let hopper = [
        "fp8_mode_experts::training_one_token",
        "fp8_mode_experts::mxfp4_one_token",
        "scaled_matmul::long_reduction",
        "fp8_mode_scaled_matmul::random",
        "fp8_mode_layer::random",
        "zeros_subnormals_and_outliers",
        "training_ten_rows",
        "both_passes_follow",
    ];
    let trials =
        hopper.map(|name| (Fault::ShortSums(13), name)).into_iter().chain([(Fault::NoFp8, "fp8_mode")]);
    for (fault, filter) in trials {
        assert_eq!(failures(Suite::without_sparse("right", Ok(Faulty(fault))), filter).next(), None);
    }
}

#[test]
fn each_fault_is_caught() {
    let faults = [
        (Fault::HigherIdWinsTies, "top_k::random", "`experts`"),
        (Fault::IdsCutTo32Bits, "plan::random", "`counts`"),
        (Fault::UnstablePlan, "plan::random", "`pair_of_row`"),
        (Fault::UnusedRowsUnwritten, "gather::random", "NaN"),
        (Fault::DroppedPairsTimesZero, "combine::random", "NaN"),
        (Fault::SumsInBf16, "combine::random", "`out`"),
        (Fault::ScalesIgnored, "convert::random", "`out`"),
        (Fault::StridesIgnored, "convert::random", "`out`"),
        (Fault::WritesPastTheEnd, "activate::random", "outside the output"),
        (Fault::OperandsInTf32, "::matmul::random", "`out`"),
        (Fault::LastInputSkipped, "experts::random", "`out`"),
        (Fault::Irreproducible, "::matmul::random", "different bits"),
        (Fault::EndBitIgnored, "integers::random", "`positions`"),
        (Fault::ScalesLeftOutOfDots, "pair_dot::random", "`out`"),
        (Fault::NeverAdds, "experts::random", "gradient Of("),
        (Fault::NeverAdds, "lora::many_tokens", "`pre_activation`"),
        (Fault::BiasGradientUnweighted, "experts::random", "DownBias"),
        (Fault::GeluGradientByTanh, "activate::tails", "the input's gradient"),
        (Fault::NanGradientDropped, "non_finite::activations_f32", "whether the input's gradient is finite"),
        (Fault::NanGradientDropped, "non_finite::experts_bf16_decoding", "whether gradient Input is finite"),
        (Fault::LossGradientLost, "layer::gpt_oss", "gradient Input"),
        (Fault::PaddingCounted, "losses::many_tokens", "`counts`"),
        (Fault::LastEntriesDropped, "sparse_known::odd_entry_count", "`out`"),
        (Fault::SourcesIgnored, "sparse_matmul::xformers_blocks", "the dense gradient"),
        (Fault::CausalByBlocks, "sparse_attention::causal_blocks", "`probabilities`"),
        (Fault::CausalByBlocks, "fused_attention::f16_16_causal_grouped", "`log_sum_exp`"),
        (Fault::DecodedToBf16, "packed::q4_k_each_weight", "`out`"),
        (Fault::NeverAdds, "families::gated_shared_expert", "`y`"),
        (Fault::ClampInTheWrongPlace, "experts::post_clamped", "`out`"),
        (Fault::SoftCapsSwapped, "experts::soft_capped", "`out`"),
        (Fault::SoftplusAsSigmoid, "top_k::deepseek_v4", "expected"),
        (Fault::EpsilonIgnored, "norm::random", "the input's gradient"),
        (Fault::NeverAdds, "norm::random", "the added gradient"),
        (Fault::Unquantized { tokens: true }, "fp8_mode_experts::training_fifty_rows", "`out`"),
        (Fault::Unquantized { tokens: false }, "fp8_mode_experts::training_fifty_rows", "`out`"),
        (Fault::Unquantized { tokens: false }, "fp8_mode_experts::f32_one_token", "`out`"),
        (Fault::InfinitySaturates, "fp8_mode_layers::nan_and_infinity", "expected NaN"),
        (Fault::ScalesMayBeZero, "fp8_mode_experts::zeros_subnormals", "NaN"),
        (Fault::TransposeUnwritten, "fp8_mode_quantize_weights::random", "transposed"),
        (Fault::ShortSums(8), "fp8_mode_scaled_matmul::long_reduction", "`out`"),
        (Fault::Unquantized { tokens: true }, "int8_mode_experts::format_q4_k_one_row", "`out`"),
        (Fault::Unquantized { tokens: true }, "int8_mode_experts::training_few_rows", "`"),
        (Fault::Unquantized { tokens: false }, "int8_mode_experts::format_q4_k_one_row", "`out`"),
        (Fault::Unquantized { tokens: false }, "int8_mode_experts::format_mxfp4_many_rows", "`out`"),
        (Fault::InfinitySaturates, "int8_mode_layers::nan_and_infinity", "is NaN"),
        (Fault::NoF16, "::matmul::random", "no f16"),
    ];
    expect_caught(faults);
}
