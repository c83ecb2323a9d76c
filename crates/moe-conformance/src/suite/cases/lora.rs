use moe_core::internal::scratch_buffers;
use moe_core::{Activation, Adapter, Backend, DType, Experts, ExpertsPass, Packing, Parameter, Scratch};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Ids, Plan};
use crate::random::Random;
use crate::suite::backward::{Backward, Target};
use crate::suite::data::{ACTIVATIONS, CLAMPED, WIDE_FLOATS, dtypes, extent};
use crate::suite::lora_operands::LoraOperands;
use crate::suite::operands::{Operands, used_rows};
use crate::suite::placed::{Placed, Placement, poison, run_twice};
use crate::suite::quantized::Quantization;
use crate::suite::{Case, Outcome};

/// Both passes of frozen experts with low-rank adapters.
#[derive(Clone, Debug)]
pub struct Lora {
    plan: Plan,
    hidden: usize,
    width: usize,
    /// Of each projection's adapter, if it has one.
    ranks: [Option<usize>; 2],
    activation: Activation,
    biased: bool,
    quantization: Option<Quantization>,
    /// Of the input, the experts' weights, the factors, and the output and its gradient.
    dtypes: [DType; 4],
    /// Of the input and the output, the factors, and the saved matrices.
    placements: [Placement; 3],
    backward: Backward,
}

impl Lora {
    fn new(tokens: usize, [hidden, width]: [usize; 2], dtype: DType) -> Self {
        Self {
            plan: Plan::packed(tokens, 2, 3, Ids::SomeInvalid),
            hidden,
            width,
            ranks: [Some(16); 2],
            activation: Activation::SwiGlu,
            biased: false,
            quantization: None,
            dtypes: [dtype; 4],
            placements: [Placement::Packed; 3],
            backward: Backward::all(dtype),
        }
    }
}

impl Case for Lora {
    const OP: &'static str = "lora";

    fn examples() -> Vec<(&'static str, Self)> {
        let (f32, bf16) = (DType::F32, DType::BF16);
        let small = || Self::new(40, [24, 20], f32);
        let quantized =
            |formats, tokens| Self { quantization: Some(formats), ..Self::new(tokens, [128, 64], bf16) };
        let int4 = Quantization { is_repacked: true, ..Quantization::plain(Packing::Int4G32) };
        let gguf =
            Quantization { up: Some(Packing::Q8_0), in_place: true, ..Quantization::plain(Packing::Q8_0) };
        let only =
            |wanted: u8| Self { backward: Backward { frozen: !wanted, ..Backward::all(f32) }, ..small() };
        vec![
            ("many_tokens", Self::new(400, [136, 72], bf16)),
            (
                "one_token",
                Self { plan: Plan::packed(1, 3, 5, Ids::Uniform), ..Self::new(1, [128, 64], bf16) },
            ),
            ("large_ranks", Self { ranks: [Some(88), Some(64)], ..Self::new(150, [64, 72], bf16) }),
            ("no_tokens", Self::new(0, [8, 8], f32)),
            (
                "odd_ranks_with_biases",
                Self { ranks: [Some(3), Some(5)], biased: true, activation: CLAMPED, ..small() },
            ),
            ("first_alone", Self { ranks: [Some(4), None], ..small() }),
            ("second_alone", Self { ranks: [None, Some(4)], ..small() }),
            ("rank_zero", Self { ranks: [Some(0); 2], ..small() }),
            (
                "accumulated",
                Self { backward: Backward { accumulate: true, ..Backward::all(f32) }, ..small() },
            ),
            ("only_each_a", only(0b01_0100)),
            ("only_each_b", only(0b10_1000)),
            ("quantized_few_tokens", quantized(int4, 3)),
            ("quantized_many_tokens", quantized(int4, 100)),
            ("quantized_long_groups", Self { ranks: [Some(40), Some(72)], ..quantized(int4, 200) }),
            ("gguf_halves", quantized(gguf, 30)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let rank = || prop::option::weighted(0.8, extent(24));
        let sizes = (Plan::up_to(60, 3, 4), extent(64), extent(64), [rank(), rank()]);
        let function = (select(&ACTIVATIONS), any::<bool>());
        (sizes, function, dtypes(&WIDE_FLOATS), Placement::strategy(), Backward::strategy()).prop_map(
            |((plan, hidden, width, ranks), (activation, biased), dtypes, placements, backward)| Self {
                plan,
                hidden,
                width,
                ranks,
                activation,
                biased,
                quantization: None,
                dtypes,
                placements,
                backward,
            },
        )
    }
}

impl Lora {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let ((routing, plan), &Plan { tokens, top_k, experts, seed, .. }) =
            (self.plan.build(device)?, &self.plan);
        let ([dtype, expert_dtype, factor_dtype, out_dtype], [at_tokens, at_factors, at_saved]) =
            (self.dtypes, self.placements);
        let (sizes, mut random) = ([tokens, self.hidden, self.width, experts], Random::new(seed));
        let mut base =
            Operands::draw(&mut random, sizes, [dtype, expert_dtype], self.activation, self.biased);
        let packed = self.quantization.map(|formats| formats.apply(device, &mut base, seed)).transpose()?;
        let weights = random.array(DType::F32, (tokens, top_k), 1.0);
        // An adapter's share of a result is as large as that of the frozen weights.
        let factors = [(&base.gate_up, self.ranks[0]), (&base.down, self.ranks[1])].map(|(frozen, rank)| {
            let ((_, outputs, inputs), rank) = (frozen.dim(), rank.unwrap_or(0));
            [(rank, inputs), (outputs, rank)].map(|(rows, columns)| {
                random.array(factor_dtype, (experts, rows, columns), (columns.max(1) as f64).sqrt().recip())
            })
        });
        let operands = LoraOperands::new(&base, &factors, &weights, &plan)?;

        let x = Placed::input(device, dtype, &base.x, at_tokens)?;
        let placed_weights = Placed::input(device, DType::F32, &weights, self.plan.placement)?;
        let [gate_up, down] = [&base.gate_up, &base.down]
            .map(|own| Placed::input(device, expert_dtype, own, Placement::Packed));
        let [gate_up_bias, down_bias] =
            base.biases.each_ref().map(|own| Placed::input(device, expert_dtype, own, Placement::Packed));
        let (gate_up, down, gate_up_bias, down_bias) = (gate_up?, down?, gate_up_bias?, down_bias?);
        let mut frozen = match &packed {
            Some([gate_up, down]) => Experts::new(gate_up, down, self.activation)?,
            None => Experts::new(gate_up.view(), down.view(), self.activation)?,
        };
        if self.biased {
            frozen = frozen.with_biases(gate_up_bias.view(), down_bias.view())?;
        }
        let placed = factors.iter().flatten().map(|own| Placed::input(device, factor_dtype, own, at_factors));
        let placed = placed.collect::<Outcome<Vec<_>>>()?;
        let [first, second] = [0, 1].map(|own| {
            self.ranks[own].map(|_| Adapter::new(placed[2 * own].view(), placed[2 * own + 1].view()))
        });
        let pass = ExpertsPass::new(device, x.view(), &frozen, placed_weights.view(), &routing)?;
        let pass = pass.with_lora(first, second)?;
        let soil =
            |scratch: &mut Scratch<B>| scratch_buffers(scratch).try_for_each(|buffer| poison(device, buffer));

        let [pre_activation, reduced] =
            pass.saved_shapes().map(|shape| Placed::output(device, dtype, &shape, at_saved));
        let (mut saved, mut scratch) = ([pre_activation?, reduced?], Scratch::for_lora(&pass)?);
        let [out] = run_twice(device, [(out_dtype, base.x.shape(), at_tokens)], |[out]| {
            soil(&mut scratch)?;
            pass.forward_into(out, saved.each_mut().map(Placed::view_mut), &mut scratch)
        })?;
        let used = [used_rows(saved[0].read()?, &plan)?, used_rows(saved[1].read()?, &plan)?];
        operands.expect_forward(&out, out_dtype, &used)?;

        let gradient = random.array(out_dtype, base.x.dim(), 1.0);
        let placed_gradient = Placed::input(device, out_dtype, &gradient, at_tokens)?;
        let mut expected = operands.gradients((&gradient, out_dtype), &used[0])?;
        expected.retain(|own| match own.target {
            Target::Of(Parameter::GateUpLoraA | Parameter::GateUpLoraB) => first.is_some(),
            Target::Of(Parameter::DownLoraA | Parameter::DownLoraB) => second.is_some(),
            Target::Of(_) => self.biased,
            _ => true,
        });
        let mut scratch = Scratch::for_lora_training(&pass)?;
        self.backward.check(device, expected, |gradients| {
            soil(&mut scratch)?;
            pass.backward_into(
                gradients,
                placed_gradient.view(),
                saved.each_ref().map(Placed::view),
                &mut scratch,
            )
        })
    }
}
