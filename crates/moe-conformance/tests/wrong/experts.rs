//! The simple back end's matmuls and activations, from which the experts are composed.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use moe_core::contract::*;
use moe_core::*;
use moe_cpu::reference;
use ndarray::{Array2, Axis, s};

use crate::host::*;
use crate::naive::{Fault, Naive};

/// The rows that `runs` reads from `x`, and their groups.
fn rows_of(
    x: View<'_, Naive>,
    weights: Option<View<'_, Naive>>,
    runs: Runs<'_, Naive>,
) -> (Array2<f32>, Vec<Range<usize>>) {
    match runs {
        Runs::Groups(groups) => (floats(x), ranges(groups)),
        Runs::Gathered(routing) => {
            let mut rows =
                Tensor::empty(&Naive(Fault::None), DType::F32, &[routing.rows(), x.shape()[1]]).unwrap();
            gather_into(&Naive(Fault::None), &mut rows, x, weights, routing).unwrap();
            (floats(rows.view()), ranges(routing.groups()))
        }
        Runs::Even { rows, count } => {
            let start = |group: usize| rows.min(group * rows.div_ceil(count));
            (floats(x), (0..count).map(|group| start(group)..start(group + 1)).collect())
        }
    }
}

impl Naive {
    fn matrix(&self, weights: Weights<'_, Self>, group: usize) -> Result<Array2<f32>> {
        let packed = match weights {
            Weights::Dense(weights) => return Ok(floats(weights.select(group)?)),
            Weights::Packed(packed) => packed,
            _ => panic!("unknown weights"),
        };
        let [codes, scales] = [packed.codes(), packed.scales()].map(|part| on_cpu(part).narrow(0, group, 1));
        let mut matrix =
            reference::unpack(Packed::new(packed.packing(), codes?, scales?)?)?.remove_axis(Axis(0));
        if self.0 == Fault::DecodedToBf16 {
            matrix.mapv_inplace(|weight| bf16::from_f32(weight).to_f32());
        }
        Ok(if packed.is_transposed() { matrix.reversed_axes() } else { matrix })
    }
}

impl MatmulOps for Naive {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        static ODD_CALL: AtomicBool = AtomicBool::new(false);
        if self.0 == Fault::NoF16 && request.x.dtype() == DType::F16 {
            return Err(Error::new(ErrorKind::Unsupported, "grouped_matmul", "no f16"));
        }
        let (mut x, all) = rows_of(request.x, None, request.runs);
        match self.0 {
            Fault::OperandsInTf32 => {
                x.mapv_inplace(|value| f32::from_bits((value.to_bits() + 0x1000) & !0x1fff))
            }
            Fault::LastInputSkipped => {
                x.axis_iter_mut(Axis(1)).last().into_iter().for_each(|mut column| column.fill(0.0))
            }
            Fault::Irreproducible if ODD_CALL.fetch_xor(true, Ordering::Relaxed) => {
                x.mapv_inplace(f32::next_up)
            }
            _ => {}
        }
        let mut out = floats(request.out.view());
        if request.mode == OutputMode::Replace {
            out.fill(0.0);
        }

        for (group, rows) in all[request.local].iter().enumerate() {
            let rows = s![rows.clone(), ..];
            let mut results = x.slice(rows).dot(&self.matrix(request.weights, group)?.t());
            if let Some(bias) = request.bias {
                results += &floats(bias).row(group);
            }
            if request.mode == OutputMode::Add {
                results += &out.slice(rows);
            }
            out.slice_mut(rows).assign(&results);
        }
        store(request.out, &out)
    }

    fn weight_gradient(&self, mut request: WeightGradientRequest<'_, Self>) -> Result<()> {
        let ((gradient, all), x) = (rows_of(request.gradient, None, request.runs), floats(request.x));
        let sums = reference::weight_gradient(gradient.view(), x.view(), &all[request.local])?;
        for (group, sums) in sums.outer_iter().enumerate() {
            let out = request.out.view_mut().select(group)?;
            let results = if request.add && self.0 != Fault::NeverAdds {
                floats(out.view()) + sums
            } else {
                sums.to_owned()
            };
            store(out, &results)?;
        }
        Ok(())
    }

    fn bias_gradient(&self, request: BiasGradientRequest<'_, Self>) -> Result<()> {
        let weights = request.weights.filter(|_| self.0 != Fault::BiasGradientUnweighted);
        let (gradient, all) = rows_of(request.gradient, weights, request.runs);
        let sums = reference::bias_gradient(gradient.view(), &all[request.local])?;
        let results = if request.add { floats(request.out.view()) + sums } else { sums };
        store(request.out, &results)
    }
}

impl ActivationOps for Naive {
    fn activate(&self, mut request: ActivateRequest<'_, Self>) -> Result<()> {
        store(request.out.view_mut(), &reference::activate(floats(request.x).view(), request.activation)?)?;
        if self.0 == Fault::WritesPastTheEnd {
            request.out.into_memory().last_mut().into_iter().for_each(|byte| *byte = 0);
        }
        Ok(())
    }

    fn activate_backward(&self, request: ActivateBackwardRequest<'_, Self>) -> Result<()> {
        let (mut gradient, x) = (floats(request.gradient), floats(request.x));
        let activation = match request.activation {
            Activation::Gelu if self.0 == Fault::GeluGradientByTanh => Activation::GeluTanh,
            activation => activation,
        };
        if let Some(routed) = request.routed {
            let (activated, routing) = (reference::activate(x.view(), activation)?, routed.routing);
            if let Some(out) = routed.weights_gradient {
                let mut dots = (&activated * &gradient).sum_axis(Axis(1));
                routed.offsets.iter().for_each(|&offsets| dots += &floats(offsets).column(0));
                store(
                    out,
                    &integer_matrix(routing.row_of_pair())
                        .mapv(|row| dots.get(row as usize).copied().unwrap_or(0.0)),
                )?;
            }
            let weights = moe_core::gather_weights(self, routed.weights, routing)?;
            let weights = floats(weights.view().reshape(&[routing.rows(), 1])?);
            gradient *= &weights;
            routed.weighted.into_iter().try_for_each(|out| store(out, &(&activated * &weights)))?;
        }
        store(request.out, &reference::activate_backward(gradient.view(), x.view(), activation)?)
    }
}

impl ExpertsOps for Naive {
    fn gathers_beforehand(&self, shape: moe_core::contract::ExpertsShape) -> bool {
        shape.hidden.is_multiple_of(2)
    }
}
