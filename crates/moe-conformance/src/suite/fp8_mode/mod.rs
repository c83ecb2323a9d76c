//! FP8 activations. The name of each of their tests contains `fp8_mode`.

mod bounds;
mod layers;
mod refusals;
mod stored;

use moe_core::Backend;

pub(super) use bounds::{Rounded, expect_near, expect_relative_error, scaled_products};
pub(super) use stored::{Fp8Weights, Stored};

use super::{Suite, Test, cases};

pub fn add_all<B: Backend>(suite: &mut Suite, device: &B) {
    if let Err(lack) = device.check_fp8() {
        suite.add(device, "fp8_mode_refusals", "unsupported", refusals::unsupported);
        let (name, ignored) = (format!("{}::fp8_mode::device", suite.name), Some(lack.to_string()));
        return suite.tests.push(Test { name, ignored, run: Box::new(|_| Err(lack.into())) });
    }
    suite.add_case(device, cases::QuantizeWeights::check);
    suite.add_case(device, cases::ScaledMatmul::check);
    suite.add_case(device, cases::Fp8Experts::check);
    suite.add_case(device, cases::Fp8Layer::check);
    suite.add_scenarios(device, "fp8_mode_layers", layers::all());
    suite.add_scenarios(device, "fp8_mode_refusals", refusals::all());
}
