use moe_core::{Backend, DType, Routing, RoutingSpec, gather_weights_into, scatter_weights_into};
use moe_cpu::reference;
use ndarray::{Array1, Array2};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Ids, Plan, expect_plan};
use crate::random::Random;
use crate::suite::compare::expect_equal;
use crate::suite::data::FLOATS;
use crate::suite::placed::{Placed, download, run_twice};
use crate::suite::{Case, Outcome};

/// What a routing is made from, other than ids.
#[derive(Clone, Copy, Debug)]
enum Source {
    /// Tokens have up to twice `top_k` experts, or none.
    Mask,
    /// MegaBlocks' `indices` and `bins`, in no stable order; if spoiled, with repeated and stray pairs too.
    Indices { spoiled: bool },
    /// As many chunks as the plan has experts, which may cover fewer tokens than there are, or more.
    Chunks,
}

/// Making a routing, giving its indices back, and moving one value for each pair.
#[derive(Clone, Debug)]
pub struct Maps {
    source: Source,
    plan: Plan,
    values: DType,
}

impl Case for Maps {
    const OP: &'static str = "maps";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |source, tokens, top_k, experts, layout: fn(RoutingSpec) -> RoutingSpec| Self {
            source,
            plan: Plan::packed(tokens, top_k, experts, Ids::Uniform).laid_out(layout),
            values: DType::F32,
        };
        let (clean, spoiled) = (Source::Indices { spoiled: false }, Source::Indices { spoiled: true });
        vec![
            ("mask_of_no_tokens", case(Source::Mask, 0, 2, 4, |spec| spec)),
            ("large_mask", case(Source::Mask, 2048, 8, 128, |spec| spec.max_pairs(17_000))),
            ("padded_mask", case(Source::Mask, 300, 2, 300, |spec| spec.max_pairs(700).pad_to(16))),
            ("indices_of_no_tokens", case(clean, 0, 2, 4, |spec| spec.capacity(3))),
            ("padded_indices", case(clean, 16_384, 2, 64, |spec| spec.pad_to(128))),
            ("spoiled_indices", case(spoiled, 5000, 3, 300, |spec| spec.capacity(40))),
            ("chunks_of_no_tokens", case(Source::Chunks, 0, 1, 3, |spec| spec)),
            ("many_chunks", case(Source::Chunks, 9000, 1, 1000, |spec| spec)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let sources = &[
            Source::Mask,
            Source::Indices { spoiled: false },
            Source::Indices { spoiled: true },
            Source::Chunks,
        ];
        (select(sources), prop_oneof![Plan::up_to(30, 3, 6), Plan::up_to(1500, 4, 20)], select(&FLOATS))
            .prop_map(|(source, plan, values)| Self { source, plan, values })
    }
}

impl Maps {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let mut random = Random::new(self.plan.seed);
        let (routing, plan) = match self.source {
            Source::Mask => self.with_mask(device, &mut random)?,
            Source::Indices { spoiled } => self.with_indices(device, &mut random, spoiled)?,
            Source::Chunks => self.with_chunks(device, &mut random)?,
        };
        expect_plan(device, &routing, &plan)?;
        self.expect_indices(device, &routing, &plan)?;

        let (dtype, placement, top_k) = (self.values, self.plan.placement, routing.top_k());
        let weights = random.array(dtype, plan.row_of_pair().dim(), 1.0);
        let placed = Placed::input(device, dtype, &weights, placement)?;
        let [by_row] = run_twice(device, [(dtype, &[routing.rows()], placement)], |[out]| {
            gather_weights_into(device, out, placed.view(), &routing)
        })?;
        let expected = plan
            .pair_of_row()
            .iter()
            .map(|pair| pair.map_or(0.0, |pair| weights[[pair / top_k, pair % top_k]]));
        expect_equal("gathered", &by_row, &expected.collect::<Array1<_>>())?;

        let x = random.array(dtype, (routing.tokens(), 3), 1.0);
        let rows = moe_core::gather(device, Placed::input(device, dtype, &x, placement)?.view(), &routing)?;
        expect_equal("rows", &download(device, &rows)?, &reference::gather(x.view(), None, &plan)?)?;

        let values = random.array(dtype, routing.rows(), 1.0);
        let placed = Placed::input(device, dtype, &values, placement)?;
        let [by_pair] = run_twice(device, [(dtype, weights.shape(), placement)], |[out]| {
            scatter_weights_into(device, out, placed.view(), &routing)
        })?;
        expect_equal(
            "scattered",
            &by_pair,
            &plan.row_of_pair().mapv(|row| row.map_or(0.0, |row| values[row])),
        )
    }

    fn place<B: Backend>(&self, device: &B, values: &[i64]) -> Outcome<Placed<B>> {
        Placed::input(
            device,
            self.plan.dtype,
            &values.iter().map(|&value| value as f64).collect::<Array1<_>>(),
            self.plan.placement,
        )
    }

    /// Sizes for each expert that add up to `total`.
    fn sizes(&self, random: &mut Random, total: usize) -> Vec<i64> {
        let (mut sizes, experts) = (vec![0; self.plan.experts], self.plan.experts);
        (0..total).for_each(|_| sizes[random.below(experts).max(random.below(experts))] += 1);
        sizes
    }

    fn with_mask<B: Backend>(
        &self,
        device: &B,
        random: &mut Random,
    ) -> Outcome<(Routing<B>, reference::Plan)> {
        let Plan { tokens, top_k, experts, spec, placement, .. } = self.plan;
        let mut mask = Array2::zeros((tokens, experts));
        for mut row in mask.rows_mut() {
            (0..random.below(2 * top_k + 1))
                .for_each(|_| row[random.below(experts)] = [1.0, 255.0][random.below(2)]);
        }
        let full = Placed::input(device, DType::U8, &mask.mapv(|_| 1.0), placement)?;
        let mut routing = Routing::from_mask(device, full.view(), spec)?;
        routing.replan_from_mask(Placed::input(device, DType::U8, &mask, placement)?.view())?;
        let ids =
            Array2::from_shape_fn(
                mask.dim(),
                |(token, expert)| if mask[[token, expert]] == 0.0 { -1 } else { expert as i64 },
            );
        Ok((routing, reference::plan(ids.view(), spec)?))
    }

    fn with_indices<B: Backend>(
        &self,
        device: &B,
        random: &mut Random,
        spoiled: bool,
    ) -> Outcome<(Routing<B>, reference::Plan)> {
        let (Plan { top_k, spec, .. }, pairs) = (self.plan.clone(), self.plan.tokens * self.plan.top_k);
        let mut indices = random.permutation(pairs);
        let mut bins = self.sizes(random, if spoiled { pairs * 9 / 10 } else { pairs });
        (1..bins.len()).for_each(|bin| bins[bin] += bins[bin - 1]);
        // The first plan has bins that fall. Any valid routing may come of it, and the next must not depend on it.
        let falling: Vec<_> = bins.iter().rev().map(|end| 2 * end - 7).collect();
        let mut routing = Routing::from_indices(
            device,
            self.place(device, &indices)?.view(),
            self.place(device, &falling)?.view(),
            top_k,
            spec,
        )?;
        for _ in 0..if spoiled { pairs / 4 } else { 0 } {
            indices[random.below(pairs)] = [-1, pairs as i64, random.below(pairs) as i64][random.below(3)];
        }
        routing.replan_from_indices(
            self.place(device, &indices)?.view(),
            self.place(device, &bins)?.view(),
            top_k,
        )?;
        Ok((routing, reference::plan_from_indices(&indices, &bins, top_k, spec)?))
    }

    fn with_chunks<B: Backend>(
        &self,
        device: &B,
        random: &mut Random,
    ) -> Outcome<(Routing<B>, reference::Plan)> {
        let Plan { tokens, experts: chunks, .. } = self.plan;
        let covered = [tokens, tokens, tokens / 2, tokens + 9][random.below(4)];
        let (sizes, order) = (self.sizes(random, covered), random.permutation(chunks));
        let routing = Routing::from_chunks(
            device,
            self.place(device, &sizes)?.view(),
            self.place(device, &order)?.view(),
            tokens,
        )?;
        let place_of =
            |chunk| order.iter().position(|&placed| placed == chunk).map_or(-1, |place| place as i64);
        let ids = sizes
            .iter()
            .zip(0..)
            .flat_map(|(&size, chunk)| std::iter::repeat_n(place_of(chunk), size as usize));
        let ids =
            Array2::from_shape_vec((tokens, 1), ids.chain(std::iter::repeat(-1)).take(tokens).collect())?;
        Ok((routing, reference::plan(ids.view(), RoutingSpec::new(chunks))?))
    }

    fn expect_indices<B: Backend>(
        &self,
        device: &B,
        routing: &Routing<B>,
        plan: &reference::Plan,
    ) -> Outcome {
        let multiple = if let Source::Chunks = self.source { 1 } else { self.plan.spec.rule(0)?.multiple };
        let (given, groups, pairs) = (routing.to_indices()?, plan.groups().iter(), plan.row_of_pair().len());
        let with_zeros =
            |values: Vec<usize>| values.into_iter().chain(std::iter::repeat(0)).take(pairs).collect();
        let ends = |multiple| {
            groups
                .clone()
                .scan(0, |end, rows| {
                    Some(*end + rows.len().next_multiple_of(multiple)).inspect(|&next| *end = next)
                })
                .collect()
        };
        let vectors: [(_, _, Vec<usize>); 4] = [
            ("indices", &given.indices, with_zeros(plan.pair_of_row().iter().flatten().copied().collect())),
            (
                "bin_ids",
                &given.bin_ids,
                with_zeros(
                    groups.clone().enumerate().flat_map(|(expert, rows)| vec![expert; rows.len()]).collect(),
                ),
            ),
            ("bins", &given.bins, ends(1)),
            ("padded_bins", &given.padded_bins, ends(multiple)),
        ];
        vectors.into_iter().try_for_each(|(name, tensor, expected)| {
            expect_equal(name, &download(device, tensor)?, &Array1::from(expected).mapv(|value| value as f64))
        })
    }
}
