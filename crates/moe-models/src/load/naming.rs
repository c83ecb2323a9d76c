//! Which of a family's namings a checkpoint has, and how its matrices lie.

use moe_core::Result;

use crate::container::{BlockTensors, Container};
use crate::description::{Description, Summary};
use crate::families::naming::{Layout, Naming};
use crate::quant;

/// The block's tensors and their naming. It is the first of those that the files have most tensors of, so that a
/// missing tensor is reported under its proper name.
pub(super) fn choose_naming(
    description: &Description,
    container: &dyn Container,
    layer: usize,
) -> Result<(BlockTensors, &'static Naming)> {
    let (mut candidates, renames) = (Vec::new(), &description.renames);
    for root in container.roots() {
        for naming in description.namings {
            let prefix = renames.apply(&format!("{root}{}", naming.block)).replace("{n}", &layer.to_string());
            let (router, mut found) = (format!("{}.weight", naming.router), 0);
            let others = [&router, naming.selection_bias];
            for name in [
                naming.experts.gate_up,
                naming.experts.down,
                naming.shared.gate_up,
                naming.shared.down,
                &others,
            ]
            .concat()
            {
                let name = format!("{prefix}{}", renames.apply(name).replace("{e}", "0"));
                found += usize::from(quant::has_weights(&name, |name| container.contains(name))?);
            }
            candidates.push((found, prefix, naming));
        }
    }
    let best = candidates.into_iter().rev().max_by_key(|&(found, ..)| found);
    let (_, prefix, naming) = best.expect("every family has a naming");
    let modules: Vec<_> = naming.modules.iter().map(|module| renames.apply(module)).collect();
    Ok((BlockTensors::of_modules(container, &prefix, &modules)?, naming))
}

/// Which matrices are `[inputs, outputs]`.
#[derive(Default)]
pub(super) struct Transposed {
    pub router: bool,
    pub gate_up: bool,
    pub down: bool,
}

/// Brings `tensors` to the shapes and the set that a block usually has, but for what is transposed.
pub(super) fn apply_layout(
    description: &Description,
    naming: &Naming,
    tensors: &mut BlockTensors,
) -> Transposed {
    let (Summary { hidden, width, experts, .. }, renames) = (&description.summary, &description.renames);
    let experts_if =
        |is_transposed| Transposed { router: false, gate_up: is_transposed, down: is_transposed };
    match naming.layout {
        Layout::Linear => experts_if(false),
        Layout::Transposed => experts_if(true),
        Layout::ByShape => {
            let (name, transposed) = match hidden == width {
                true => (naming.experts.gate_up[0], [*hidden, 2 * width]),
                false => (naming.experts.down[0], [*width, *hidden]),
            };
            experts_if(
                tensors
                    .get_mut(&renames.apply(name))
                    .is_some_and(|tensor| tensor.shape.ends_with(&transposed)),
            )
        }
        Layout::Flat => {
            for name in [naming.experts.gate_up, naming.experts.down].concat() {
                if let Some(tensor) = tensors.get_mut(&renames.apply(name))
                    && tensor.shape == [experts.saturating_mul(*width), *hidden]
                {
                    tensor.shape = vec![*experts, *width, *hidden];
                }
            }
            Transposed { down: true, ..Transposed::default() }
        }
        Layout::TextThenImages => {
            let expert_of = |name: &str| name.split('.').find_map(|part| part.parse::<usize>().ok());
            let is_second = |expert| (*experts..2 * experts).contains(&expert);
            tensors.discard(|name| name.ends_with(".weight_1") || expert_of(name).is_some_and(is_second));
            if let Some(bias) = tensors.get_mut(&renames.apply(naming.selection_bias))
                && bias.shape == [2, *experts]
            {
                bias.shape[0] = 1;
                bias.bytes.end -= bias.bytes.len() / 2;
            }
            Transposed { router: true, ..Transposed::default() }
        }
    }
}
