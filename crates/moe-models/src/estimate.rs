//! The memory that a model's experts take, by its config alone.

use std::collections::BTreeSet;

use moe_core::internal::Format;

use crate::description::{Description, Summary};

/// About how much memory the experts of all the MoE layers take.
#[derive(Debug)]
pub struct Estimate {
    /// Of the routed and the shared experts.
    pub bytes: f64,
    /// The names of their packings and dtypes.
    pub formats: BTreeSet<String>,
}

/// Blocks are named from one of `roots`. It fails with the cause if a scheme is unknown.
pub(crate) fn estimate(description: &Description, roots: &[&str]) -> Result<Estimate, String> {
    let Summary { moe_layers, hidden, width, experts, shared_width, .. } = &description.summary;
    let (naming, predict) = (&description.namings[0], description.quantization.predictor());
    let dtype = description.declared_dtype.as_deref().unwrap_or("float32");
    let dense_bytes = if matches!(dtype, "bfloat16" | "float16") { 2.0 } else { 4.0 };
    let operands = description.activation.operands();

    let mut estimate = Estimate { bytes: 0.0, formats: BTreeSet::new() };
    let sets =
        [Some((naming.experts, *experts, *width)), shared_width.map(|width| (naming.shared, 1, width))];
    for layer in moe_layers {
        let block = naming.block.replace("{n}", &layer.to_string());
        for &(names, count, width) in sets.iter().flatten() {
            let first = names.gate_up.iter().map(|name| (name, operands / names.gate_up.len(), *hidden));
            for (name, matrices, columns) in first.chain([(&names.down[0], 1, width)]) {
                let name = name.replace("{e}", "0");
                let names: Vec<_> = roots.iter().map(|root| format!("{root}{block}{name}")).collect();
                let format = predict(&names).map(|scheme| scheme.format(columns)).transpose()?;
                let weights =
                    [count, matrices, width, *hidden].iter().map(|&size| size as f64).product::<f64>();
                estimate.bytes += weights * format.map_or(dense_bytes, bytes_per_weight);
                estimate.formats.insert(format.map_or(dtype, |format| format.name()).into());
            }
        }
    }
    Ok(estimate)
}

fn bytes_per_weight(format: Format) -> f64 {
    // FP8's scales are mostly shared by 128 rows, and then too few to count.
    let bytes = if format == Format::Fp8 { format.code_bytes() } else { format.block_bytes() };
    bytes as f64 / format.block() as f64
}
