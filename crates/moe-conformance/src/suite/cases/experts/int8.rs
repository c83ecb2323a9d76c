use moe_core::{Activation, Backend, DType, Packing};
use proptest::prelude::*;
use proptest::sample::select;

use super::Experts;
use crate::packed::packings;
use crate::suite::backward::Backward;
use crate::suite::cases::plan::{Ids, Plan};
use crate::suite::data::{CLAMPED, extent};
use crate::suite::placed::Placement;
use crate::suite::quantized::Quantization;
use crate::suite::{Case, Outcome};

/// Experts with int8 activations.
#[derive(Clone, Debug)]
pub struct Int8Experts(Experts);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Int8Mode {
    /// See [`add_extremes`](super::fp8::add_extremes).
    pub has_extremes: bool,
    /// Whether both passes of training are checked too. The backward one is that of float activations.
    pub trains: bool,
}

fn integer_formats() -> impl Iterator<Item = Packing> {
    packings().filter(|&packing| packing != Packing::Fp8)
}

impl Int8Experts {
    fn new(formats: Quantization, case: Experts) -> Self {
        let [hidden, width] = formats.fit([case.hidden, case.width]);
        let int8 = case.int8.or(Some(Int8Mode::default()));
        Self(Experts { quantization: Some(formats), int8, hidden, width, ..case })
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        self.0.check(device)
    }
}

/// Both experts get every token. In f32 hardly any value lies on a rounding boundary, so the bounds are tightest.
fn in_f32(tokens: usize, hidden: usize, width: usize) -> Experts {
    Experts::dense(Plan::packed(tokens, 2, 2, Ids::InTurn), hidden, width, DType::F32)
}

impl Case for Int8Experts {
    const OP: &'static str = "int8_mode_experts";

    fn examples() -> Vec<(&'static str, Self)> {
        use Packing::*;
        let case = |packing, case| Self::new(Quantization::plain(packing), case);
        let in_bf16 = |plan| Experts::dense(plan, 288, 96, DType::BF16);
        let (few, many) = (
            || in_bf16(Plan::packed(9, 2, 3, Ids::SomeInvalid)),
            || in_bf16(Plan::packed(220, 2, 4, Ids::Skewed)),
        );
        let with = |mode, case| Experts { int8: Some(mode), ..case };
        let training = Int8Mode { trains: true, has_extremes: false };
        let extremes = Int8Mode { has_extremes: true, trains: false };
        let gpt_oss = |case| Experts { activation: CLAMPED, biased: true, ..case };
        let gguf = |first, up, down| Quantization {
            up: Some(up),
            down,
            in_place: true,
            ..Quantization::plain(first)
        };
        let repacked = Quantization { is_repacked: true, ..Quantization::plain(Int4) };
        let over_capacity = Plan::packed(50, 2, 2, Ids::Uniform).laid_out(|spec| spec.capacity(10));
        vec![
            ("training_few_rows", case(Mxfp4, with(training, gpt_oss(few())))),
            ("training_many_rows", case(Mxfp4, with(training, gpt_oss(many())))),
            ("extremes_in_few_rows", case(Q8_0, with(extremes, few()))),
            ("extremes_in_many_rows", case(Q8_0, with(extremes, in_f32(17, 288, 96)))),
            ("more_tokens_than_rows", case(Q8_0, in_bf16(over_capacity))),
            ("no_tokens", case(Q8_0, in_f32(0, 32, 32))),
            ("no_width", case(Q8_0, Experts { biased: true, ..in_f32(3, 32, 0) })),
            ("no_hidden", case(Q8_0, Experts { biased: true, ..in_f32(17, 0, 32) })),
            ("stored_in_gguf_few_rows", Self::new(gguf(Q4K, Q6K, Mxfp4), in_f32(7, 256, 96))),
            ("stored_in_gguf_many_rows", Self::new(gguf(Iq2S, Q4K, Mxfp4), in_f32(25, 256, 96))),
            ("stored_repacked", Self::new(repacked, few())),
            ("shaped_long_few_rows", case(Q4_1, in_f32(5, 2080, 32))),
            ("shaped_long_many_rows", case(Q5_0, in_f32(17, 1056, 96))),
            ("shaped_with_half_blocks_few_rows", case(Nvfp4, in_f32(2, 1040, 48))),
            ("shaped_with_half_blocks_many_rows", case(Nvfp4, in_f32(17, 272, 16))),
            (
                "shaped_with_odd_strides_and_no_gate",
                case(
                    Q4_0,
                    Experts {
                        activation: Activation::ReluSquared,
                        dtypes: [DType::F16; 4],
                        placements: [Placement::Odd; 5],
                        backward: Backward::all(DType::F16),
                        ..few()
                    },
                ),
            ),
        ]
    }

    fn grid() -> Vec<(String, Self)> {
        let cases = |packing| {
            [("one_row", 1), ("many_rows", 17)].map(|(name, tokens)| {
                let case = Experts::dense(Plan::packed(tokens, 1, 1, Ids::InTurn), 160, 96, DType::F32);
                (format!("format_{packing}_{name}"), Self::new(Quantization::plain(packing), case))
            })
        };
        integer_formats().flat_map(cases).collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let packing = || select(Vec::from_iter(integer_formats()));
        let formats = (packing(), prop::option::weighted(0.3, packing()), packing(), any::<bool>());
        (formats, Experts::strategy(), Plan::up_to(32, 3, 3), [extent(160), extent(160)]).prop_map(
            |((first, up, down, in_place), case, plan, [hidden, width])| {
                let up = up.filter(|_| case.activation.operands() == 2);
                let formats = Quantization { up, down, in_place, ..Quantization::plain(first) };
                Self::new(formats, Experts { plan, hidden, width, ..case })
            },
        )
    }
}
