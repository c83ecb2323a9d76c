use moe_core::{
    Backend, DType, Groups, MatmulOptions, OutputMode, Tensor, grouped_matmul_into, weight_gradient_into,
};
use ndarray::{Array, ArrayD, Dimension, ShapeBuilder};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::compare::expect_close;
use crate::suite::data::round;
use crate::suite::placed::{download, upload};
use crate::suite::{Case, Outcome, products};

/// The rows, inputs and outputs of megablox's test.
const SMALL: [usize; 3] = [128, 128, 128];
const BIG: [usize; 3] = [512, 2048, 256];
const PARTIAL: [usize; 3] = [128, 8, 16];
const MAX_GROUPS: usize = 32;

/// What JAX's megablox asks of its grouped matmul, whole and shard by shard, at its tolerances.
#[derive(Clone, Debug)]
pub struct Megablox {
    shape: [usize; 3],
    shards: usize,
    groups_per_shard: usize,
    /// Of the input, the weights and the output.
    dtypes: [DType; 3],
    /// Whether weights are stored `[groups, outputs, inputs]`.
    transposed: bool,
    /// Whether f32 values have only the digits of bf16, as in their test, which hides lost precision.
    rounded: bool,
    seed: u64,
}

impl Case for Megablox {
    const OP: &'static str = "megablox";

    fn examples() -> Vec<(&'static str, Self)> {
        let big = |shards, dtypes| Self {
            shape: BIG,
            shards,
            groups_per_shard: 3,
            dtypes,
            transposed: false,
            rounded: false,
            seed: 1,
        };
        vec![
            ("big_f32", big(1, [DType::F32; 3])),
            ("big_sharded", big(2, [DType::BF16, DType::BF16, DType::F32])),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let shape = prop_oneof![20 => Just(SMALL), 1 => Just(BIG), 20 => Just(PARTIAL)];
        let groups =
            (1..=MAX_GROUPS).prop_flat_map(|each| (prop_oneof![Just(1), 1..=MAX_GROUPS / each], Just(each)));
        let dtypes = std::array::from_fn(|_| select(&[DType::F32, DType::BF16]));
        (shape, groups, dtypes, any::<[bool; 2]>(), any::<u64>()).prop_map(
            |(shape, (shards, groups_per_shard), dtypes, [transposed, rounded], seed)| Self {
                shape,
                shards,
                groups_per_shard,
                dtypes,
                transposed,
                rounded,
                seed,
            },
        )
    }
}

impl Megablox {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let ([rows, inputs, outputs], [x_dtype, weight_dtype, out_dtype]) = (self.shape, self.dtypes);
        let (each, mut random) = (self.groups_per_shard, Random::new(self.seed));
        let mut ends: Vec<usize> =
            (1..self.shards * each).map(|_| random.below(rows + 1)).chain([0, rows]).collect();
        ends.sort_unstable();
        let ranges: Vec<_> = ends.windows(2).map(|pair| pair[0]..pair[1]).collect();
        let sizes: Vec<i32> = ranges.iter().map(|range| range.len() as i32).collect();
        let groups =
            Groups::from_device_sizes(device, &Tensor::from_slice(device, &sizes, &[sizes.len()])?, rows)?;

        let (x, gradient) = (
            self.draw(&mut random, x_dtype, (rows, inputs)),
            self.draw(&mut random, out_dtype, (rows, outputs)),
        );
        let weights = self.draw(&mut random, weight_dtype, (ranges.len(), outputs, inputs));
        let swapped = weights.view().permuted_axes([0, 2, 1]).as_standard_layout().into_owned();
        // Swapping an axis with itself changes nothing.
        let (stored, last_axis) = if self.transposed { (&weights, 1) } else { (&swapped, 2) };
        let (own_x, own_gradient) = (
            upload(device, x_dtype, &x, x.shape())?,
            upload(device, out_dtype, &gradient, gradient.shape())?,
        );
        let own_weights = upload(device, weight_dtype, stored, stored.shape())?;

        let mut out = Tensor::empty(device, out_dtype, gradient.shape())?;
        let mut grad_x = Tensor::zeros(device, x_dtype, x.shape())?;
        let mut grad_stored = Tensor::empty(device, weight_dtype, stored.shape())?;
        for first in (0..ranges.len()).step_by(each) {
            let (shard, options) = (
                own_weights.view().narrow(0, first, each)?.transpose(1, last_axis)?,
                MatmulOptions::new().group_offset(first),
            );
            let mode = if first == 0 { OutputMode::Replace } else { OutputMode::ReplaceLocal };
            grouped_matmul_into(device, &mut out, &own_x, shard, &groups, options.mode(mode))?;
            grouped_matmul_into(
                device,
                &mut grad_x,
                &own_gradient,
                shard.transpose(1, 2)?,
                &groups,
                options.mode(OutputMode::Add),
            )?;
            let grad_shard = grad_stored.view_mut().narrow(0, first, each)?.transpose(1, last_axis)?;
            weight_gradient_into(device, grad_shard, &own_gradient, &own_x, &groups, options)?;
        }

        self.expect("out", &download(device, &out)?, &products::grouped_matmul(&x, &weights, &ranges)?)?;
        let expected = products::grouped_matmul(&gradient, &swapped, &ranges)?;
        self.expect("the input's gradient", &download(device, &grad_x)?, &expected)?;
        let expected = products::weight_gradient(&gradient, &x, &ranges)?;
        self.expect(
            "the weights' gradient",
            &download(device, grad_stored.view().transpose(1, last_axis)?)?,
            &expected,
        )
    }

    fn draw<D: Dimension>(
        &self,
        random: &mut Random,
        dtype: DType,
        shape: impl ShapeBuilder<Dim = D>,
    ) -> Array<f64, D> {
        let digits = if self.rounded { DType::BF16 } else { dtype };
        Array::from_shape_simple_fn(shape, || round(digits, f64::from(2.0 * random.uniform() - 1.0)))
    }

    fn expect<D: Dimension>(&self, name: &str, results: &ArrayD<f64>, expected: &Array<f64, D>) -> Outcome {
        let relative = if self.dtypes.contains(&DType::BF16) { 1e-2 } else { 1e-5 };
        expect_close(
            name,
            DType::F32,
            results,
            expected,
            &expected.mapv(|value| 1e-3 + relative * value.abs()),
        )
    }
}
