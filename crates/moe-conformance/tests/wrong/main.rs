//! The suite, tested: it must pass a stranger's simple back end, and catch each fault planted in it.

mod experts;
mod host;
mod losses;
mod naive;
mod sparse;

use moe_conformance::Suite;
use naive::{Fault, Naive};

#[test]
fn a_right_back_end_passes() {
    assert_eq!(Suite::new("naive", Ok(Naive(Fault::None))).failures(""), []);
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
        (Fault::BiasGradientUnweighted, "experts::random", "DownBias"),
        (Fault::GeluGradientByTanh, "activate::tails", "the input's gradient"),
        (Fault::LossGradientLost, "layer::gpt_oss", "gradient Input"),
        (Fault::PaddingCounted, "losses::many_tokens", "`counts`"),
        (Fault::LastEntriesDropped, "sparse_known::odd_entry_count", "`out`"),
        (Fault::SourcesIgnored, "sparse_matmul::xformers_blocks", "the dense gradient"),
        (Fault::CausalByBlocks, "sparse_attention::causal_blocks", "`probabilities`"),
        (Fault::DecodedToBf16, "packed::q4_k_each_weight", "`out`"),
        (Fault::NeverAdds, "families::gated_shared_expert", "`y`"),
        (Fault::NoF16, "::matmul::random", "no f16"),
    ];
    for (fault, test, words) in faults {
        let failures = Suite::new("naive", Ok(Naive(fault))).failures(test);
        assert!(failures.iter().any(|(_, message)| message.contains(words)), "{fault:?} gave {failures:?}");
    }
}
