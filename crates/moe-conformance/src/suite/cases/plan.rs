use std::ops::Range;

use moe_core::{Backend, DType, Groups, Routing, RoutingSpec};
use moe_cpu::reference;
use ndarray::{Array1, Array2};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::compare::expect_equal;
use crate::suite::data::extent;
use crate::suite::placed::{Placed, Placement, download};
use crate::suite::{Case, Outcome};

/// How ids are drawn.
#[derive(Clone, Copy, Debug)]
pub enum Ids {
    Uniform,
    /// Most go to a few experts, and some experts get none.
    Skewed,
    /// A quarter are outside `0..E`.
    SomeInvalid,
    /// All go to the last expert.
    Same,
    /// Pair `p` goes to expert `p mod E`.
    InTurn,
}

/// A routing. The cases of the ops that take one hold it too.
#[derive(Clone, Debug)]
pub struct Plan {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    pub spec: RoutingSpec,
    pub ids: Ids,
    pub dtype: DType,
    pub placement: Placement,
    pub seed: u64,
}

impl Plan {
    pub fn packed(tokens: usize, top_k: usize, experts: usize, ids: Ids) -> Self {
        let spec = RoutingSpec::new(experts);
        Self { tokens, top_k, experts, spec, ids, dtype: DType::I32, placement: Placement::Packed, seed: 1 }
    }

    pub fn laid_out(self, change: impl FnOnce(RoutingSpec) -> RoutingSpec) -> Self {
        Self { spec: change(self.spec), ..self }
    }

    pub fn up_to(tokens: usize, top_k: usize, experts: usize) -> impl Strategy<Value = Self> {
        let ids = select(&[Ids::Uniform, Ids::Skewed, Ids::SomeInvalid, Ids::SomeInvalid, Ids::Same]);
        let (dtype, layout) = (select(&[DType::I32, DType::I64]), (0..6u8, 0..130usize, 1..20usize));
        (extent(tokens), 1..=top_k, 1..=experts, layout, ids, dtype, Placement::strategy(), any::<u64>())
            .prop_map(
                |(tokens, top_k, experts, (layout, percent, multiple), ids, dtype, [placement], seed)| {
                    let (spec, share) = (RoutingSpec::new(experts), tokens * top_k * percent / 100);
                    let spec = match layout {
                        0 => spec.max_pairs(share),
                        1 => spec.pad_to(multiple),
                        2 => spec.max_pairs(share).pad_to(multiple),
                        3 => spec.capacity(share.div_ceil(experts)),
                        _ => spec,
                    };
                    Self { tokens, top_k, experts, spec, ids, dtype, placement, seed }
                },
            )
    }

    fn draw_ids(&self) -> Array2<i64> {
        let (mut random, experts) = (Random::new(self.seed), self.experts);
        // The last would pass for expert 0 if it were cut to 32 bits.
        let invalid =
            [-1, experts as i64, i32::MIN.into(), if self.dtype == DType::I64 { 1 << 32 } else { -2 }];
        Array2::from_shape_fn((self.tokens, self.top_k), |(token, choice)| match self.ids {
            Ids::SomeInvalid if random.below(4) == 0 => invalid[random.below(4)],
            Ids::Uniform | Ids::SomeInvalid => random.below(experts) as i64,
            Ids::Skewed => (random.below(experts).min(random.below(experts)) / 2 * 2) as i64,
            Ids::Same => experts as i64 - 1,
            Ids::InTurn => ((token * self.top_k + choice) % experts) as i64,
        })
    }

    fn place<B: Backend>(&self, device: &B, ids: &Array2<i64>) -> Outcome<Placed<B>> {
        Placed::input(device, self.dtype, &ids.mapv(|id| id as f64), self.placement)
    }

    /// The routing on the device, and the reference's.
    pub fn build<B: Backend>(&self, device: &B) -> Outcome<(Routing<B>, reference::Plan)> {
        let ids = self.draw_ids();
        Ok((
            Routing::new(device, self.place(device, &ids)?.view(), self.spec)?,
            reference::plan(ids.view(), self.spec)?,
        ))
    }
}

impl Case for Plan {
    const OP: &'static str = "plan";

    fn examples() -> Vec<(&'static str, Self)> {
        vec![
            ("no_tokens", Self::packed(0, 2, 4, Ids::Uniform)),
            ("no_choices", Self::packed(5, 0, 4, Ids::Uniform)),
            ("no_tokens_binned", Self::packed(0, 2, 4, Ids::Uniform).laid_out(|spec| spec.capacity(3000))),
            ("one_expert", Self::packed(1, 1, 1, Ids::InTurn)),
            ("257_experts", Self::packed(257, 1, 257, Ids::InTurn)),
            ("1025_experts", Self::packed(1025, 1, 1025, Ids::InTurn)),
            ("20000_experts", Self::packed(20_000, 1, 20_000, Ids::InTurn)),
            ("70000_equal_ids", Self::packed(70_000, 1, 20_000, Ids::Same)),
            ("alternating", Self::packed(8193, 1, 2, Ids::InTurn)),
            (
                "large_padded",
                Self::packed(20_001, 8, 300, Ids::SomeInvalid).laid_out(|spec| spec.pad_to(128)),
            ),
            (
                "large_truncated",
                Self::packed(4096, 5, 16, Ids::Uniform).laid_out(|spec| spec.max_pairs(2039)),
            ),
            ("large_binned", Self::packed(16_384, 2, 128, Ids::Skewed).laid_out(|spec| spec.capacity(256))),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        prop_oneof![Self::up_to(100, 4, 10), Self::up_to(3000, 9, 600)]
    }
}

impl Plan {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (mut routing, expected) = self.build(device)?;
        expect_plan(device, &routing, &expected)?;
        // Planning again, with fewer tokens and then the first ones, must leave nothing stale.
        for again in
            [&Self { tokens: self.tokens / 2, seed: !self.seed, ids: Ids::Uniform, ..self.clone() }, self]
        {
            let ids = again.draw_ids();
            routing.replan(again.place(device, &ids)?.view())?;
            expect_plan(device, &routing, &reference::plan(ids.view(), self.spec)?)?;
        }
        let (statistics, pairs) = (routing.statistics()?, self.tokens * self.top_k);
        let (valid, kept) =
            (expected.counts().iter().sum::<usize>(), expected.pair_of_row().iter().flatten().count());
        if (&statistics.load[..], statistics.dropped, statistics.invalid)
            != (expected.counts(), valid - kept, pairs - valid)
        {
            return Err(
                format!("{statistics:?}, expected {valid} valid and {kept} kept of {pairs} pairs").into()
            );
        }
        Ok(())
    }
}

pub fn expect_groups<B: Backend>(device: &B, groups: &Groups<B>, expected: &[Range<usize>]) -> Outcome {
    let column = |pick: fn(&Range<usize>) -> usize| {
        expected.iter().map(|rows| pick(rows) as f64).collect::<Array1<_>>()
    };
    expect_equal("starts", &download(device, groups.starts())?, &column(|rows| rows.start))?;
    expect_equal("lengths", &download(device, groups.lengths())?, &column(Range::len))
}

pub fn expect_plan<B: Backend>(device: &B, routing: &Routing<B>, expected: &reference::Plan) -> Outcome {
    let index = |index: &Option<usize>| index.map_or(-1.0, |index| index as f64);
    let counts: Array1<_> = expected.counts().iter().map(|&count| count as f64).collect();
    expect_equal("counts", &download(device, routing.counts())?, &counts)?;
    expect_groups(device, routing.groups(), expected.groups())?;
    let pair_of_row: Array1<_> = expected.pair_of_row().iter().map(index).collect();
    expect_equal("pair_of_row", &download(device, routing.pair_of_row())?, &pair_of_row)?;
    expect_equal("row_of_pair", &download(device, routing.row_of_pair())?, &expected.row_of_pair().map(index))
}
