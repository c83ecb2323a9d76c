use moe_core::{Activation, Backend, DType, Packed, Packing, Tensor};
use proptest::prelude::*;
use proptest::sample::select;

use super::Experts;
use super::int8::Int8Mode;
use crate::packed::packings;
use crate::suite::cases::plan::{Ids, Plan};
use crate::suite::data::{CLAMPED, POST_CLAMPED, PRE_CLAMPED, SOFT_CAPPED};
use crate::suite::placed::Placement;
use crate::suite::quantized::Quantization;
use crate::suite::{Case, Outcome};

/// Sizes that are multiples of this are those that a back end is likely to repack.
const PANEL: usize = 64;

/// Quantised experts after [`OwnedWeights::repacked`](moe_core::OwnedWeights::repacked).
#[derive(Clone, Debug)]
pub struct Repacked(Experts);

impl Repacked {
    fn new(formats: Quantization, case: Experts) -> Self {
        let [hidden, width] = formats.fit([case.hidden, case.width].map(|size| size.next_multiple_of(PANEL)));
        Self(Experts {
            quantization: Some(Quantization { is_repacked: true, ..formats }),
            hidden,
            width,
            ..case
        })
    }

    /// Whether `device` has a layout of its own for a common format. If it cannot be asked, the cases will say why.
    pub fn applies_to<B: Backend>(device: &B) -> bool {
        let repacks = |packing: Packing| -> Outcome<bool> {
            let [codes, scales] = packing.parts().map(|(dtype, count)| {
                Tensor::empty(device, dtype, &[1, PANEL, 256 / packing.block() * count])
            });
            Ok(device.repacked_bytes(Packed::new(packing, &codes?, &scales?)?).is_some())
        };
        [Packing::Mxfp4, Packing::Int4, Packing::Q4K, Packing::Q8_0]
            .into_iter()
            .any(|packing| repacks(packing).unwrap_or(true))
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        self.0.check(device)
    }
}

/// Of `[T, K, E]` and `[H, I]`.
fn experts([tokens, top_k, count]: [usize; 3], ids: Ids, [hidden, width]: [usize; 2]) -> Experts {
    Experts::dense(Plan::packed(tokens, top_k, count, ids), hidden, width, DType::BF16)
}

fn with_int8(case: Experts) -> Experts {
    Experts { int8: Some(Int8Mode::default()), ..case }
}

impl Case for Repacked {
    const OP: &'static str = "repacked";

    fn examples() -> Vec<(&'static str, Self)> {
        use Ids::*;
        use Packing::*;
        let case = |packing, case| Self::new(Quantization::plain(packing), case);
        let gpt_oss =
            |sizes| Experts { activation: CLAMPED, biased: true, ..experts(sizes, SomeInvalid, [192, 192]) };
        let ungated = |sizes| Experts {
            activation: Activation::ReluSquared,
            biased: true,
            ..experts(sizes, Skewed, [320, 192])
        };
        let limited = |activation, sizes| Experts { activation, ..experts(sizes, Uniform, [128, 128]) };
        let in_dtype = |dtype, sizes| Experts {
            dtypes: [dtype, dtype, DType::F32, dtype],
            ..experts(sizes, Uniform, [128, 128])
        };
        let placed =
            |placement, sizes| Experts { placements: [placement; 5], ..experts(sizes, Uniform, [128, 128]) };
        let gaps = Experts {
            plan: Plan::packed(150, 2, 5, Skewed).laid_out(|spec| spec.capacity(70)),
            ..experts([0; 3], Same, [128, 128])
        };
        let mixed = Quantization { down: Q6K, ..Quantization::plain(Q4K) };
        let halves = Quantization { up: Some(Int4G32), is_ordered: true, ..Quantization::plain(Int4) };
        let gguf = |first, up| Quantization {
            up: Some(up),
            down: Mxfp4,
            in_place: true,
            ..Quantization::plain(first)
        };
        let in_int8 = |formats, tokens| Self::new(formats, with_int8(gpt_oss([tokens, 2, 3])));
        vec![
            ("int8_from_gguf", in_int8(gguf(Q4K, Q4K), 40)),
            ("int8_halves_in_two_orders", in_int8(gguf(Mxfp4, Q4_0), 9)),
            ("int8_one_half_kept_few_rows", in_int8(gguf(Q6K, Iq4Xs), 9)),
            ("int8_one_half_kept_many_rows", in_int8(gguf(Q4_1, Q5_0), 40)),
            ("clamped_one_token", case(Mxfp4, gpt_oss([1, 4, 8]))),
            ("clamped_few_tokens", case(Mxfp4, gpt_oss([4, 2, 32]))),
            ("clamped_short_groups", case(Mxfp4, gpt_oss([30, 2, 8]))),
            ("clamped_long_groups", case(Mxfp4, gpt_oss([400, 2, 3]))),
            ("pre_clamped_one_token", case(Mxfp4, limited(PRE_CLAMPED, [1, 4, 8]))),
            ("post_clamped_short_groups", case(Fp8, limited(POST_CLAMPED, [30, 2, 8]))),
            ("soft_capped_long_groups", case(Mxfp4, limited(SOFT_CAPPED, [200, 2, 3]))),
            ("ungated_one_token", case(Q4_0, ungated([1, 2, 4]))),
            ("ungated_medium_groups", case(Q4_0, ungated([140, 2, 6]))),
            ("every_width", case(Int4, experts([1100, 2, 24], Skewed, [128, 128]))),
            ("many_experts", case(Mxfp4, experts([300, 4, 600], Uniform, [64, 64]))),
            ("wide_tiles_of_many_groups", case(Int4G32, experts([400, 2, 120], Uniform, [320, 192]))),
            ("many_experts_one_token", case(Mxfp4, experts([1, 16, 600], Uniform, [64, 64]))),
            ("long_reductions", case(Int4, experts([12, 2, 2], Uniform, [1152, 640]))),
            ("long_reductions_one_token", case(Q8_0, experts([1, 2, 2], InTurn, [3392, 64]))),
            ("one_expert_with_long_rows", case(Q6K, experts([20, 1, 1], Same, [2048, 256]))),
            ("two_dozen_rows_a_group", case(Q4K, experts([150, 2, 12], Skewed, [256, 256]))),
            ("groups_with_gaps", case(Q4_0, gaps)),
            ("no_tokens", case(Mxfp4, experts([0, 2, 4], Uniform, [64, 64]))),
            ("f16_one_token", case(Mxfp4, in_dtype(DType::F16, [1, 2, 4]))),
            ("f16_short_groups", case(Int4, in_dtype(DType::F16, [20, 2, 4]))),
            ("f32_short_groups", case(Q5_0, in_dtype(DType::F32, [3, 2, 4]))),
            ("f32_long_groups", case(Mxfp4, in_dtype(DType::F32, [900, 2, 40]))),
            ("pitched", case(Mxfp4, placed(Placement::Pitched, [20, 2, 4]))),
            ("odd_strides", case(Mxfp4, placed(Placement::Odd, [20, 2, 4]))),
            ("two_formats", Self::new(mixed, experts([20, 2, 4], Uniform, [256, 256]))),
            ("two_formats_one_token", Self::new(mixed, experts([1, 2, 4], Uniform, [256, 256]))),
            ("act_order", Self::new(halves, experts([20, 2, 4], Uniform, [128, 128]))),
            (
                "kept_as_it_is",
                case(Iq2Xs, Experts { biased: true, ..experts([260, 2, 12], Skewed, [256, 256]) }),
            ),
        ]
    }

    fn grid() -> Vec<(String, Self)> {
        use Packing::*;
        let cases = |packing| {
            [("one_token", 1), ("short_groups", 24)].map(|(name, tokens)| {
                let case = experts([tokens, 2, 3], Ids::Uniform, [320, 128]);
                (format!("{packing}_{name}"), Self::new(Quantization::plain(packing), case))
            })
        };
        // The longest groups take several passes over the weights, and have more rows than AMX's GEMM needs.
        let in_int8 = |packing| {
            [("one_row", 1, 1056), ("few_rows", 5, 320), ("many_rows", 50, 1056)].map(
                |(name, tokens, hidden)| {
                    let case =
                        Experts::dense(Plan::packed(tokens, 1, 1, Ids::InTurn), hidden, 64, DType::F32);
                    (
                        format!("int8_{packing}_{name}"),
                        Self::new(Quantization::plain(packing), with_int8(case)),
                    )
                },
            )
        };
        let four_bits = [Q4_0, Q4_1, Q4K, Iq4Nl, Iq4Xs, Mxfp4, Int4, Int4G32];
        packings().flat_map(cases).chain(four_bits.into_iter().flat_map(in_int8)).collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (select(Vec::from_iter(packings())), Experts::strategy(), Plan::up_to(48, 3, 3)).prop_map(
            |(packing, case, plan)| Self::new(Quantization::plain(packing), Experts { plan, ..case }),
        )
    }
}
