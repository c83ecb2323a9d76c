pub(super) mod fp8;
pub(super) mod int8;
pub(super) mod repacked;

use moe_core::internal::scratch_buffers;
use moe_core::{
    Activation, ActivationFormat, Backend, DType, ExpertsPass, Packing, Parameter, Scratch, Weights,
    experts_into,
};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Ids, Plan};
use crate::packed::{packings, whole_blocks};
use crate::random::Random;
use crate::suite::backward::{Backward, Expected, Target};
use crate::suite::data::{
    ACTIVATIONS, CLAMPED, POST_CLAMPED, PRE_CLAMPED, SOFT_CAPPED, WIDE_FLOATS, dtypes, extent,
};
use crate::suite::fp8_mode::Fp8Weights;
use crate::suite::operands::{Operands, used_rows};
use crate::suite::placed::{Placed, Placement, poison, run_twice};
use crate::suite::quantized::Quantization;
use crate::suite::{Case, Outcome};

/// The experts on a given routing: inference, and both passes of training.
#[derive(Clone, Debug)]
pub struct Experts {
    plan: Plan,
    hidden: usize,
    width: usize,
    activation: Activation,
    biased: bool,
    quantization: Option<Quantization>,
    fp8: Option<fp8::Fp8Mode>,
    int8: Option<int8::Int8Mode>,
    /// Of the input, the experts' weights, the routing weights, and the output and its gradient.
    dtypes: [DType; 4],
    /// Of the input, the two projections, the output and its gradient, and the pre-activation.
    placements: [Placement; 5],
    backward: Backward,
}

impl Experts {
    fn dense(plan: Plan, hidden: usize, width: usize, dtype: DType) -> Self {
        Self {
            plan,
            hidden,
            width,
            activation: Activation::SwiGlu,
            biased: false,
            quantization: None,
            fp8: None,
            int8: None,
            dtypes: [dtype, dtype, DType::F32, dtype],
            placements: [Placement::Packed; 5],
            backward: Backward::all(dtype),
        }
    }

    fn packed(packing: Packing, tokens: usize, dtype: DType) -> Self {
        Self {
            quantization: Some(Quantization::plain(packing)),
            ..Self::dense(Plan::packed(tokens, 2, 4, Ids::SomeInvalid), 256, 256, dtype)
        }
    }
}

impl Case for Experts {
    const OP: &'static str = "experts";

    fn examples() -> Vec<(&'static str, Self)> {
        let (case, packed) = (Self::dense, Self::packed);
        let (f32, f16, bf16) = (DType::F32, DType::F16, DType::BF16);
        let added = Backward { accumulate: true, ..Backward::all(f32) };
        let medium = || case(Plan::packed(400, 2, 3, Ids::SomeInvalid), 264, 264, bf16);
        let limited =
            |activation| Self { activation, ..case(Plan::packed(300, 2, 3, Ids::Skewed), 64, 72, bf16) };
        vec![
            ("decoding", case(Plan::packed(16, 4, 12, Ids::Skewed), 320, 192, bf16)),
            ("decoding_f16", case(Plan::packed(45, 2, 4, Ids::Skewed), 128, 72, f16)),
            (
                "decoding_f32_without_a_gate",
                Self {
                    activation: Activation::Relu,
                    ..case(Plan::packed(9, 2, 4, Ids::Skewed), 128, 64, f32)
                },
            ),
            ("fp8_partial_blocks", Self { hidden: 200, width: 72, ..packed(Packing::Fp8, 150, bf16) }),
            (
                "mxfp4_with_biases",
                Self {
                    hidden: 192,
                    width: 96,
                    activation: CLAMPED,
                    biased: true,
                    ..packed(Packing::Mxfp4, 7, bf16)
                },
            ),
            ("q8_0", packed(Packing::Q8_0, 3, f32)),
            ("q4_k", packed(Packing::Q4K, 1100, bf16)),
            ("q6_k", packed(Packing::Q6K, 1, f16)),
            ("no_tokens", case(Plan::packed(0, 2, 4, Ids::Uniform), 8, 8, bf16)),
            ("no_width", Self { biased: true, ..case(Plan::packed(5, 2, 4, Ids::Uniform), 8, 0, bf16) }),
            ("no_hidden", Self { biased: true, ..case(Plan::packed(5, 2, 4, Ids::Uniform), 0, 8, bf16) }),
            ("one_token", case(Plan::packed(1, 8, 32, Ids::InTurn), 256, 128, bf16)),
            (
                "one_token_with_biases",
                Self {
                    biased: true,
                    activation: CLAMPED,
                    ..case(Plan::packed(1, 3, 5, Ids::Uniform), 200, 448, f16)
                },
            ),
            (
                "two_tokens_many_outputs",
                Self {
                    plan: Plan::packed(2, 2, 8, Ids::Uniform),
                    hidden: 1088,
                    width: 192,
                    ..packed(Packing::Mxfp4, 2, bf16)
                },
            ),
            ("one_token_one_choice", case(Plan::packed(1, 1, 3, Ids::Uniform), 24, 2112, bf16)),
            ("one_token_sixteen_choices", case(Plan::packed(1, 16, 4, Ids::SomeInvalid), 37, 64, bf16)),
            (
                "few_tokens_over_capacity",
                Self {
                    dtypes: [bf16, bf16, f16, f32],
                    placements: [
                        Placement::Packed,
                        Placement::Packed,
                        Placement::Pitched,
                        Placement::Odd,
                        Placement::Packed,
                    ],
                    ..case(
                        Plan::packed(4, 5, 150, Ids::Same).laid_out(|spec| spec.capacity(2)),
                        72,
                        192,
                        bf16,
                    )
                },
            ),
            ("one_expert_has_all", case(Plan::packed(1301, 2, 3, Ids::Same), 72, 136, f16)),
            ("long_groups", case(Plan::packed(1500, 4, 9, Ids::SomeInvalid), 136, 328, bf16)),
            ("many_wide_tiles_slow", case(Plan::packed(2300, 3, 7, Ids::Skewed), 72, 584, bf16)),
            ("very_wide_slow", case(Plan::packed(1100, 2, 3, Ids::SomeInvalid), 24, 4104, bf16)),
            ("short_groups", case(Plan::packed(900, 4, 50, Ids::Skewed), 264, 136, f16)),
            ("long_reductions", case(Plan::packed(60, 2, 2, Ids::Uniform), 1096, 1032, bf16)),
            ("long_reductions_f32", case(Plan::packed(40, 2, 2, Ids::Uniform), 530, 520, f32)),
            (
                "over_capacity",
                case(Plan::packed(700, 2, 4, Ids::Skewed).laid_out(|spec| spec.capacity(300)), 64, 64, bf16),
            ),
            ("clamped_with_biases", Self { activation: CLAMPED, biased: true, ..medium() }),
            ("pre_clamped", limited(PRE_CLAMPED)),
            ("post_clamped", limited(POST_CLAMPED)),
            ("soft_capped", limited(SOFT_CAPPED)),
            (
                "soft_capped_one_token",
                Self { activation: SOFT_CAPPED, ..case(Plan::packed(1, 3, 5, Ids::Uniform), 128, 64, bf16) },
            ),
            ("no_gate_added_in_f32", Self { activation: Activation::Gelu, backward: added, ..medium() }),
            ("frozen", Self { backward: Backward { frozen: !0b11, ..Backward::all(bf16) }, ..medium() }),
        ]
    }

    fn grid() -> Vec<(String, Self)> {
        let cases = |packing| {
            let size = whole_blocks(packing, 96);
            let case = |tokens, dtype| Self {
                quantization: Some(Quantization::plain(packing)),
                ..Self::dense(Plan::packed(tokens, 2, 2, Ids::SomeInvalid), size, size, dtype)
            };
            [
                (
                    format!("{packing}_one_token"),
                    Self {
                        plan: Plan::packed(1, 6, 2, Ids::SomeInvalid),
                        width: whole_blocks(packing, 320),
                        ..case(1, DType::BF16)
                    },
                ),
                (format!("{packing}_few_tokens"), case(3, DType::BF16)),
                (format!("{packing}_many_tokens"), case(100, DType::F16)),
            ]
        };
        packings().flat_map(cases).collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        // A block can have 256 weights, so quantised experts get fewer rows.
        let rows = prop_oneof![
            2 => (Plan::up_to(160, 4, 5), Just(None)),
            1 => (Plan::up_to(48, 3, 3), select(Vec::from_iter(packings().map(Some)))),
        ];
        let (sizes, function) = ((rows, extent(100), extent(100)), (select(&ACTIVATIONS), any::<bool>()));
        (sizes, function, dtypes(&WIDE_FLOATS), Placement::strategy(), Backward::strategy()).prop_map(
            |(((plan, packing), hidden, width), (activation, biased), dtypes, placements, backward)| {
                let [hidden, width] =
                    [hidden, width].map(|size| packing.map_or(size, |packing| whole_blocks(packing, size)));
                Self {
                    plan,
                    hidden,
                    width,
                    activation,
                    biased,
                    quantization: packing.map(Quantization::plain),
                    fp8: None,
                    int8: None,
                    dtypes,
                    placements,
                    backward,
                }
            },
        )
    }
}

impl Experts {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (routing, plan) = self.plan.build(device)?;
        let ([x_dtype, expert_dtype, weight_dtype, out_dtype], [at_x, at_gate_up, at_down, at_out, at_saved]) =
            (self.dtypes, self.placements);
        let (sizes, mut random) =
            ([self.plan.tokens, self.hidden, self.width, self.plan.experts], Random::new(self.plan.seed));
        let mut operands =
            Operands::draw(&mut random, sizes, [x_dtype, expert_dtype], self.activation, self.biased);
        let packed = self
            .quantization
            .map(|formats| formats.apply(device, &mut operands, self.plan.seed))
            .transpose()?;
        let mut fp8 = self
            .fp8
            .map(|mode| Fp8Weights::draw(device, mode.stored, &mut operands, self.plan.seed))
            .transpose()?;
        if self.fp8.is_some_and(|mode| mode.has_extremes) || self.int8.is_some_and(|mode| mode.has_extremes) {
            fp8::add_extremes(&mut operands.x, x_dtype);
        }
        let weights = random.array(weight_dtype, (self.plan.tokens, self.plan.top_k), 1.0);

        let x = Placed::input(device, x_dtype, &operands.x, at_x)?;
        let gate_up = Placed::input(device, expert_dtype, &operands.gate_up, at_gate_up)?;
        let gate_up_bias = Placed::input(device, expert_dtype, &operands.biases[0], at_gate_up)?;
        let down = Placed::input(device, expert_dtype, &operands.down, at_down)?;
        let down_bias = Placed::input(device, expert_dtype, &operands.biases[1], at_down)?;
        let placed_weights = Placed::input(device, weight_dtype, &weights, self.plan.placement)?;
        let dense = [gate_up.view(), down.view()];
        fp8.iter_mut().try_for_each(|fp8| fp8.copy(device, dense))?;
        let quantized = [0, 1].map(|index| match &packed {
            Some(both) => Some(&both[index]),
            None => fp8.as_ref().and_then(|fp8| fp8.quantized[index].as_ref()),
        });
        let [first, second] = [0, 1].map(|index| quantized[index].map_or(dense[index].into(), Weights::from));
        let mut experts = moe_core::Experts::new(first, second, self.activation)?;
        let mut rows = routing.rows();
        if let (Some(fp8), Some(mode)) = (&fp8, self.fp8) {
            (experts, rows) = (fp8.lend_to(experts)?, rows.max(routing.tokens()));
            operands.use_fp8(device, &experts, mode.stored)?;
        }
        if self.int8.is_some() {
            (experts, rows) =
                (experts.with_activation_format(ActivationFormat::Int8)?, rows.max(routing.tokens()));
            operands.is_int8 = true;
        }
        if self.biased {
            experts = experts.with_biases(gate_up_bias.view(), down_bias.view())?;
        }
        let soil =
            |scratch: &mut Scratch<B>| scratch_buffers(scratch).try_for_each(|buffer| poison(device, buffer));

        let (output, mut scratch) =
            ((out_dtype, operands.x.shape(), at_out), Scratch::for_experts(device, &experts, rows, x_dtype)?);
        let [out] = run_twice(device, [output], |[out]| {
            soil(&mut scratch)?;
            experts_into(device, out, x.view(), &experts, placed_weights.view(), &routing, &mut scratch)
        })?;
        let projected = operands.pre_activation(&plan)?;
        operands.expect_inference((&out, out_dtype), &projected, &weights, &plan)?;
        if self.int8.is_some_and(|mode| !mode.trains) {
            return Ok(());
        }

        let pass = ExpertsPass::new(device, x.view(), &experts, placed_weights.view(), &routing)?;
        let mut scratch = Scratch::for_training(device, &experts, rows, x_dtype)?;
        let mut saved =
            Placed::output(device, x_dtype, &[routing.rows(), operands.gate_up.dim().1], at_saved)?;
        let [out] = run_twice(device, [output], |[out]| {
            soil(&mut scratch)?;
            pass.forward_into(out, saved.view_mut(), &mut scratch)
        })?;
        let pre_activation = used_rows(saved.read()?, &plan)?;
        operands.expect_training((&out, out_dtype), (&pre_activation, &projected), &weights, &plan)?;

        let gradient = random.array(out_dtype, operands.x.dim(), 1.0);
        let placed_gradient = Placed::input(device, out_dtype, &gradient, at_out)?;
        operands.note_gradient(device, &gradient)?;
        let ([grad_x, grad_weights], parameters) =
            operands.gradients((&gradient, out_dtype), &pre_activation, &weights, &plan)?;
        let mut expected =
            vec![Expected::new(Target::Input, grad_x), Expected::new(Target::RoutingWeights, grad_weights)];
        expected.extend(parameters.into_iter().filter(|own| match own.target {
            Target::Of(Parameter::GateUp) => quantized[0].is_none(),
            Target::Of(Parameter::Down) => quantized[1].is_none(),
            _ => self.biased,
        }));
        self.backward.check(device, expected, |gradients| {
            soil(&mut scratch)?;
            pass.backward_into(gradients, placed_gradient.view(), saved.view(), &mut scratch)
        })
    }
}

/// Experts as checkpoints can store them: a format for each projection, gate and up apart, in GGUF's blocks, or with
/// a column order.
#[derive(Clone, Debug)]
pub struct Composite(Experts);

impl Composite {
    fn new(formats: Quantization, case: Experts) -> Self {
        let [hidden, width] = formats.fit([case.hidden, case.width]);
        Self(Experts { quantization: Some(formats), hidden, width, ..case })
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        self.0.check(device)
    }
}

impl Case for Composite {
    const OP: &'static str = "composite";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |formats, tokens| {
            Self::new(
                formats,
                Experts::dense(Plan::packed(tokens, 2, 3, Ids::SomeInvalid), 256, 96, DType::BF16),
            )
        };
        let gguf = Quantization {
            up: Some(Packing::Q4K),
            down: Packing::Q5_0,
            in_place: true,
            ..Quantization::plain(Packing::Q4K)
        };
        let mixed = Quantization { first: Packing::Iq3S, ..gguf };
        let act_order = Quantization {
            up: Some(Packing::Int4),
            down: Packing::Int4G32,
            is_ordered: true,
            ..Quantization::plain(Packing::Int4)
        };
        vec![
            ("gguf_few_tokens", case(gguf, 2)),
            ("gguf_many_tokens", case(gguf, 200)),
            ("two_formats_few_tokens", case(mixed, 2)),
            ("two_formats_many_tokens", case(mixed, 200)),
            ("act_order_few_tokens", case(act_order, 2)),
            ("act_order_many_tokens", case(act_order, 200)),
            ("one_order_for_both_halves", case(Quantization { up: None, ..act_order }, 40)),
            ("no_tokens", case(act_order, 0)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let packing = || select(Vec::from_iter(packings()));
        let formats = (packing(), prop::option::weighted(0.8, packing()), packing(), any::<[bool; 2]>());
        (formats, Experts::strategy(), Plan::up_to(48, 3, 3)).prop_map(
            |((first, up, down, flags), case, plan)| {
                let ([is_ordered, in_place], up) = (flags, up.filter(|_| case.activation.operands() == 2));
                Self::new(
                    Quantization { first, up, down, is_ordered, in_place, is_repacked: false },
                    Experts { plan, ..case },
                )
            },
        )
    }
}
