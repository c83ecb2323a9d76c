use moe_core::internal::scratch_buffers;
use moe_core::{
    Backend, DType, Scratch, exclusive_cumsum_into, histogram_into, inclusive_cumsum_into, round_up_into,
    sort_into,
};
use moe_cpu::reference;
use ndarray::{Array1, Array2};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::compare::expect_equal;
use crate::suite::data::{extent, round};
use crate::suite::placed::{Placed, Placement, poison, run_twice};
use crate::suite::{Case, Outcome};

#[derive(Clone, Copy, Debug)]
enum Op {
    /// With its `end_bit`. It takes the first row.
    Sort(Option<u32>),
    Histogram(usize),
    InclusiveCumsum,
    ExclusiveCumsum,
    RoundUp(usize),
}

/// The ops on integers alone.
#[derive(Clone, Debug)]
pub struct Integers {
    op: Op,
    shape: (usize, usize),
    /// Values are drawn from `-2^bits / 8 .. 2^bits`, and cut to the dtype.
    bits: u32,
    dtype: DType,
    placements: [Placement; 3],
    seed: u64,
}

impl Case for Integers {
    const OP: &'static str = "integers";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |op, shape, bits, dtype| Self {
            op,
            shape,
            bits,
            dtype,
            placements: [Placement::Packed; 3],
            seed: 1,
        };
        let (i16, i32, i64) = (DType::I16, DType::I32, DType::I64);
        vec![
            ("sort_nothing", case(Op::Sort(None), (1, 0), 4, i32)),
            ("sort_on_no_bits", case(Op::Sort(Some(0)), (1, 5000), 4, i32)),
            ("sort_two_keys", case(Op::Sort(Some(1)), (1, 8193), 1, i32)),
            ("sort_expert_ids", case(Op::Sort(Some(7)), (1, 140_001), 7, i32)),
            ("sort_signed_i16", case(Op::Sort(None), (1, 70_000), 16, i16)),
            ("sort_signed_i64", case(Op::Sort(None), (1, 9000), 44, i64)),
            ("histogram_of_nothing", case(Op::Histogram(4), (2, 0), 2, i32)),
            ("histogram_of_many_bins", case(Op::Histogram(20_000), (2, 70_000), 15, i64)),
            ("histogram_of_equal_values", case(Op::Histogram(3), (1, 70_000), 0, i16)),
            ("histogram_of_many_rows", case(Op::Histogram(2), (65_537, 2), 1, i32)),
            ("cumsum_of_whole_tiles", case(Op::InclusiveCumsum, (3, 8192), 9, i64)),
            ("cumsum_that_wraps", case(Op::ExclusiveCumsum, (2, 20_001), 14, i16)),
            ("cumsum_of_a_long_row", case(Op::InclusiveCumsum, (1, 1_100_003), 8, i32)),
            ("round_up_to_blocks", case(Op::RoundUp(128), (1, 1000), 9, i32)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        select(&[DType::I16, DType::I32, DType::I64]).prop_flat_map(|dtype| {
            let op = prop_oneof![
                2 => prop::option::of(0..=8 * dtype.size() as u32).prop_map(Op::Sort),
                1 => extent(300).prop_map(Op::Histogram),
                2 => select(&[Op::InclusiveCumsum, Op::ExclusiveCumsum]),
                1 => (1..300usize).prop_map(Op::RoundUp),
            ];
            // Sums stay within the 53 bits that the suite's f64 values hold.
            (
                op,
                (1..4usize, prop_oneof![extent(40), extent(9000)]),
                0..38u32,
                Placement::strategy(),
                any::<u64>(),
            )
                .prop_map(move |(op, shape, bits, placements, seed)| Self {
                    op,
                    shape,
                    bits,
                    dtype,
                    placements,
                    seed,
                })
        })
    }
}

impl Integers {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (mut random, span, dtype) = (Random::new(self.seed), 1usize << self.bits, self.dtype);
        let values = Array2::from_shape_simple_fn(self.shape, || {
            round(dtype, random.below(span + span / 8) as f64 - (span / 8) as f64)
        });
        let (placed, x) =
            (Placed::input(device, dtype, &values, self.placements[0])?, values.mapv(|value| value as i64));
        let (out_dtype, expected) = match self.op {
            Op::Sort(end_bit) => return self.check_sort(device, &placed, &x.row(0).to_vec(), end_bit),
            Op::Histogram(bins) => (DType::I32, reference::histogram(x.view(), bins)),
            Op::InclusiveCumsum => (dtype, reference::cumsum(x.view(), true)),
            Op::ExclusiveCumsum => (dtype, reference::cumsum(x.view(), false)),
            Op::RoundUp(multiple) => (dtype, reference::round_up(x.view(), multiple)?),
        };
        let [out] =
            run_twice(device, [(out_dtype, expected.shape(), self.placements[1])], |[out]| match self.op {
                Op::InclusiveCumsum => inclusive_cumsum_into(device, out, placed.view()),
                Op::ExclusiveCumsum => exclusive_cumsum_into(device, out, placed.view()),
                Op::RoundUp(multiple) => round_up_into(device, out, placed.view(), multiple),
                _ => histogram_into(device, out, placed.view()),
            })?;
        expect_equal("out", &out, &expected.mapv(|value| round(out_dtype, value as f64)))
    }

    fn check_sort<B: Backend>(
        &self,
        device: &B,
        placed: &Placed<B>,
        keys: &[i64],
        end_bit: Option<u32>,
    ) -> Outcome {
        let (mut scratch, shape) = (Scratch::for_sort(device, keys.len(), self.dtype)?, [keys.len()]);
        let outputs =
            [(self.dtype, &shape[..], self.placements[1]), (DType::I32, &shape[..], self.placements[2])];
        let [sorted, positions] = run_twice(device, outputs, |[sorted, positions]| {
            scratch_buffers(&mut scratch).try_for_each(|buffer| poison(device, buffer))?;
            sort_into(device, sorted, positions, placed.view().select(0)?, end_bit, &mut scratch)
        })?;
        let expected =
            Array1::from(reference::sort(keys, end_bit.filter(|&bits| bits < 8 * self.dtype.size() as u32)));
        expect_equal("positions", &positions, &expected.mapv(|position| position as f64))?;
        expect_equal("sorted", &sorted, &expected.mapv(|position| keys[position] as f64))
    }
}
