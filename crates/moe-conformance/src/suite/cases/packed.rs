use std::ops::Range;

use moe_core::{Backend, DType, MatmulOptions, Packing, Weights, grouped_matmul_into};
use ndarray::{Array2, Array3};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Ids, Plan};
use crate::packed::{HostWeights, packings, whole_blocks};
use crate::random::Random;
use crate::suite::bounded::Bounded;
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::products::by_group;
use crate::suite::{Case, Outcome};

/// A grouped matmul with quantised weights, and the one that carries a gradient back through them.
#[derive(Clone, Debug)]
pub struct PackedMatmul {
    /// Only its groups are used.
    plan: Plan,
    packing: Packing,
    rows_per_scale: usize,
    outputs: usize,
    inputs: usize,
    /// Whether each row picks one weight, which then shows alone.
    is_one_hot: bool,
    /// Of the input and of the output.
    dtypes: [DType; 2],
    placements: [Placement; 2],
}

impl PackedMatmul {
    fn new(packing: Packing, [rows, groups, outputs, inputs]: [usize; 4], dtype: DType) -> Self {
        Self {
            plan: Plan::packed(rows, 1, groups, Ids::Uniform),
            packing,
            rows_per_scale: 128,
            outputs,
            inputs,
            is_one_hot: false,
            dtypes: [dtype; 2],
            placements: [Placement::Packed; 2],
        }
    }

    fn expected(&self, x: &Array2<f64>, weights: &Array3<f64>, groups: &[Range<usize>]) -> Outcome<Bounded> {
        let weights = Bounded::exact(weights).rounded(DType::F32).rounded(self.dtypes[0]);
        let terms = if self.is_one_hot { 1 } else { x.ncols() };
        Bounded::exact(x).times(&weights, terms, |x, weights| by_group(x, weights, groups))
    }
}

/// A GEMM treats all formats alike once they are decoded, so only a few need groups of several tiles.
fn has_long_case(packing: Packing) -> bool {
    matches!(packing, Packing::Fp8 | Packing::Mxfp4 | Packing::Q8_0 | Packing::Q4K | Packing::Q6K)
}

impl Case for PackedMatmul {
    const OP: &'static str = "packed";

    fn examples() -> Vec<(&'static str, Self)> {
        vec![
            ("fp8_partial_blocks", Self::new(Packing::Fp8, [70, 3, 192, 192], DType::BF16)),
            ("fp8_odd_width", Self::new(Packing::Fp8, [20, 2, 131, 137], DType::F32)),
            ("nvfp4_odd_blocks", Self::new(Packing::Nvfp4, [20, 2, 37, 80], DType::BF16)),
            (
                "fp8_panels_with_row_scales",
                Self { rows_per_scale: 1, ..Self::new(Packing::Fp8, [400, 12, 320, 192], DType::BF16) },
            ),
            ("panels_in_long_groups", Self::new(Packing::Q4K, [1500, 9, 192, 256], DType::BF16)),
            ("panels_in_wide_tiles", Self::new(Packing::Q4_0, [300, 104, 192, 192], DType::BF16)),
            ("no_inputs", Self::new(Packing::Q4K, [5, 2, 8, 0], DType::BF16)),
            ("no_outputs", Self::new(Packing::Q8_0, [5, 2, 0, 64], DType::BF16)),
        ]
    }

    fn grid() -> Vec<(String, Self)> {
        let cases = |(packing, dtype)| {
            [
                (
                    "each_weight",
                    Self { is_one_hot: true, ..Self::new(packing, [512, 128, 12, 512], DType::F32) },
                ),
                // Sizes in whole panels of 64, which a back end may repack. In f32, a second rounding of a weight shows.
                (
                    "panels_each_weight",
                    Self {
                        is_one_hot: true,
                        dtypes: [DType::BF16, DType::F32],
                        ..Self::new(packing, [512, 12, 320, 256], DType::BF16)
                    },
                ),
                ("panels_f16", Self::new(packing, [40, 3, 192, 768], DType::F16)),
                ("decoding", Self::new(packing, [40, 9, 200, 1280], DType::BF16)),
                (
                    "long_groups",
                    Self::new(packing, [if has_long_case(packing) { 2200 } else { 400 }, 3, 260, 256], dtype),
                ),
            ]
            .map(|(name, case)| (format!("{packing}_{name}"), case))
        };
        packings().zip([DType::BF16, DType::F16].into_iter().cycle()).flat_map(cases).collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let format = (select(Vec::from_iter(packings())), select(&[1, 128]), any::<bool>());
        (
            Plan::up_to(120, 1, 6),
            format,
            [extent(150), extent(600)],
            dtypes(&WIDE_FLOATS),
            Placement::strategy(),
        )
            .prop_map(
                |(plan, (packing, rows_per_scale, is_one_hot), [outputs, inputs], dtypes, placements)| {
                    let inputs = whole_blocks(packing, inputs);
                    Self { plan, packing, rows_per_scale, outputs, inputs, is_one_hot, dtypes, placements }
                },
            )
    }
}

impl PackedMatmul {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let ((routing, plan), [x_dtype, out_dtype]) = (self.plan.build(device)?, self.dtypes);
        let shape = [self.plan.experts, self.outputs, self.inputs];
        let host = HostWeights::random(self.packing, shape, self.rows_per_scale, 0.1, self.plan.seed >> 40)?;
        let (mut values, mut random) = (host.unpack()?, Random::new(self.plan.seed));
        let blocks = if device.reads_blocks() { host.upload_blocks(device)? } else { None };
        let repacked =
            Some(host.upload(device)?.repacked()?).filter(|own| matches!(own.into(), Weights::Repacked(_)));
        let owned = Vec::from_iter([host.upload(device)?].into_iter().chain(blocks).chain(repacked));
        let mut storages = Vec::from_iter(owned.iter().map(Weights::from));
        for name in ["out", "the input's gradient"] {
            let (_, outputs, inputs) = values.dim();
            let x = match self.is_one_hot {
                true => Array2::from_shape_fn((routing.rows(), inputs), |(row, input)| {
                    f64::from(row % inputs == input)
                }),
                false => random.array(x_dtype, (routing.rows(), inputs), 1.0),
            };
            let placed = Placed::input(device, x_dtype, &x, self.placements[0])?;
            let expected = self.expected(&x, &values, plan.groups())?;
            for weights in &mut storages {
                let [out] = run_twice(
                    device,
                    [(out_dtype, &[routing.rows(), outputs], self.placements[1])],
                    |[out]| {
                        grouped_matmul_into(
                            device,
                            out,
                            placed.view(),
                            *weights,
                            routing.groups(),
                            MatmulOptions::new(),
                        )
                    },
                )?;
                let storage = match weights {
                    Weights::Blocks(_) => "in blocks",
                    Weights::Repacked(_) => "repacked",
                    _ => "packed",
                };
                expected.expect(name, out_dtype, &out).map_err(|error| format!("{storage}: {error}"))?;
                *weights = weights.transpose()?;
            }
            values = values.permuted_axes([0, 2, 1]);
        }
        Ok(())
    }
}
