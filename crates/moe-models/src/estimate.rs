//! The memory that a model's experts take, by its config alone.

use std::collections::BTreeSet;

use crate::description::{Description, Summary};
use crate::families::naming::Layout;

/// About how much memory the experts of all the MoE layers take.
#[derive(Debug)]
pub struct Estimate {
    /// Of the routed and the shared experts.
    pub bytes: f64,
    /// The names of their packings and dtypes.
    pub formats: BTreeSet<String>,
}

/// One of a block's projections, under each name that a config's lists may have for it.
struct Projection {
    /// With `{n}` for the layer's number.
    names: Vec<String>,
    /// `[matrices, outputs, inputs]`.
    shape: [usize; 3],
    is_transposed: bool,
}

/// Blocks are named from one of `roots`. It fails with the cause if the settings cannot be understood.
pub(crate) fn estimate(description: &Description, roots: &[&str]) -> Result<Estimate, String> {
    let (predictor, projections) = (description.quantization.predictor()?, projections(description, roots));
    let dtype = description.declared_dtype.as_deref().unwrap_or("float32");
    let dense_bytes = if matches!(dtype, "bfloat16" | "float16") { 2.0 } else { 4.0 };

    let mut estimate = Estimate { bytes: 0.0, formats: BTreeSet::new() };
    for layer in description.summary.moe_layers.iter().map(usize::to_string) {
        for Projection { names, shape, is_transposed } in &projections {
            let names: Vec<_> = names.iter().map(|name| name.replace("{n}", &layer)).collect();
            let (format, bytes) = match predictor.scheme(&names) {
                Some(scheme) => scheme.memory(*shape, *is_transposed)?,
                None => (dtype, shape.iter().map(|&extent| extent as f64).product::<f64>() * dense_bytes),
            };
            estimate.bytes += bytes;
            estimate.formats.insert(format.into());
        }
    }
    Ok(estimate)
}

/// The gate, up and down projections of the routed and the shared experts. Expert 0 stands for all the routed ones.
fn projections(description: &Description, roots: &[&str]) -> Vec<Projection> {
    let Summary { hidden, latent, width, experts, shared_width, .. } = description.summary;
    let operands = description.activation.operands();
    let sets = [Some((true, experts, width)), shared_width.map(|width| (false, 1, width))];
    let mut projections = Vec::new();
    for (is_routed, count, width) in sets.into_iter().flatten() {
        let hidden = latent.filter(|_| is_routed).unwrap_or(hidden);
        for index in 0..=operands {
            let is_down = index == operands;
            let names = description.namings.iter().filter_map(|naming| {
                let set = if is_routed { naming.experts } else { naming.shared };
                // One tensor may hold both the gate and the up projection. An ungated expert has only the second.
                let name = if is_down {
                    set.down.first()
                } else {
                    set.gate_up.get(index + 2 - operands).or(set.gate_up.first())
                };
                Some(description.renames.apply(&format!("{}{}", naming.block, name?)).replace("{e}", "0"))
            });
            let names: BTreeSet<_> =
                names.flat_map(|name| roots.iter().map(move |root| format!("{root}{name}"))).collect();
            projections.push(Projection {
                names: names.into_iter().collect(),
                shape: if is_down { [count, hidden, width] } else { [count, width, hidden] },
                is_transposed: is_routed && description.namings[0].layout == Layout::Transposed,
            });
        }
    }
    projections
}
