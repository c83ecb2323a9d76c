//! The tensors of one MoE block, and the layer that they make.

use std::collections::HashSet;
use std::ops::Range;

use moe_core::{Backend, DType, Layer, Result};

use crate::config::{Config, Summary};
use crate::naming::{Naming, ROOTS};
use crate::stack::{Arrangement, Lookup, Stack, common_dtype};
use crate::stored::{Stored, Tensors};

/// The tensors that have a matrix for each routed expert.
const OF_EXPERTS: [&str; 4] = ["gate_up", "down", "gate_up_bias", "down_bias"];

/// One tensor of a layer, as a checkpoint stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// Such as `router`, `gate_up` or `shared_down`.
    pub name: &'static str,
    /// As the layer has it.
    pub shape: Vec<usize>,
    /// A dtype or a packing.
    pub format: String,
    /// On disk. Loading in the same format takes about as much memory.
    pub bytes: usize,
}

/// Looks within a block, and notes what was used.
struct Finder<'a> {
    tensors: &'a mut dyn Tensors,
    prefix: String,
    used: HashSet<String>,
}

impl Lookup for Finder<'_> {
    fn contains(&self, name: &str) -> bool {
        self.tensors.contains(&format!("{}{name}", self.prefix))
    }

    fn get(&mut self, name: &str) -> Result<Stored> {
        self.used.insert(name.into());
        self.tensors.get(&format!("{}{name}", self.prefix))
    }
}

/// Every tensor has been checked against the config, and none has been read.
pub(crate) struct Block<'a> {
    config: &'a Config,
    /// Each with its name and the shape that the layer takes.
    stacks: Vec<(&'static str, Vec<usize>, Stack)>,
}

impl<'a> Block<'a> {
    pub fn find(config: &'a Config, tensors: &mut dyn Tensors, layer: usize) -> Result<Self> {
        let (prefix, naming) = choose_naming(config.namings, tensors, layer);
        let (Summary { hidden, width, experts, shared_width, .. }, operands) =
            (&config.summary, config.activation.operands());
        let (hidden, experts, projected) = (*hidden, *experts, operands * width);
        let (mut finder, mut stacks) = (Finder { tensors, prefix, used: HashSet::new() }, Vec::new());
        let mut add = |name, names: &[&str], shape: &[usize], as_stack, arrangement| -> Result<()> {
            stacks.push((name, shape.to_vec(), Stack::find(&mut finder, names, as_stack, arrangement)?));
            Ok(())
        };

        let plain = Arrangement::default();
        add(
            "router",
            &[&format!("{}.weight", naming.router)],
            &[experts, hidden],
            [1, experts, hidden],
            plain,
        )?;
        if config.has_router_bias {
            add("router_bias", &[&format!("{}.bias", naming.router)], &[experts], [1, 1, experts], plain)?;
        }
        if config.has_selection_bias {
            add("selection_bias", &[naming.selection_bias], &[experts], [1, 1, experts], plain)?;
        }
        let second = Arrangement { scale_block: Some(config.scale_block), ..plain };
        let first = Arrangement { has_halves: operands == 2, ..second };
        let Naming { is_transposed, is_interleaved, .. } = *naming;
        let (of_first, of_second) = ([experts, projected, hidden], [experts, hidden, *width]);
        add(
            "gate_up",
            naming.experts[0],
            &of_first,
            of_first,
            Arrangement { is_transposed, is_interleaved, ..first },
        )?;
        add("down", naming.experts[1], &of_second, of_second, Arrangement { is_transposed, ..second })?;
        if config.has_biases {
            add(
                "gate_up_bias",
                naming.biases[0],
                &of_first[..2],
                [experts, projected, 1],
                Arrangement { is_interleaved, ..plain },
            )?;
            add("down_bias", naming.biases[1], &of_second[..2], [experts, hidden, 1], plain)?;
        }
        if let Some(width) = *shared_width {
            let (of_first, of_second) = ([1, width.saturating_mul(operands), hidden], [1, hidden, width]);
            add("shared_gate_up", naming.shared[0], &of_first, of_first, first)?;
            add("shared_down", naming.shared[1], &of_second, of_second, second)?;
        }
        if config.has_shared_gate {
            add("shared_gate", &[naming.shared_gate], &[1, hidden], [1, 1, hidden], plain)?;
        }
        finder.refuse_unused(config.summary.model_type)?;
        Ok(Self { config, stacks })
    }

    pub fn parts(&self) -> Vec<Part> {
        let part = |(name, shape, stack): &(&'static str, Vec<usize>, Stack)| Part {
            name,
            shape: shape.clone(),
            format: stack.format(),
            bytes: stack.stored_bytes(),
        };
        self.stacks.iter().map(part).collect()
    }

    pub fn load<B: Backend>(
        &self,
        device: &B,
        dtype: Option<DType>,
        experts: Range<usize>,
    ) -> Result<Layer<B>> {
        let find = |wanted| self.stacks.iter().find(|(name, ..)| *name == wanted);
        let held = |name| if OF_EXPERTS.contains(&name) { experts.clone() } else { 0..1 };
        let floats = |name, dtype| {
            let load = |(_, shape, stack): &(_, Vec<usize>, Stack)| {
                let first = if OF_EXPERTS.contains(&name) { experts.len() } else { shape[0] };
                stack.load(device, dtype, held(name))?.reshape(&[&[first], &shape[1..]].concat())
            };
            find(name).map(load).transpose()
        };
        // Kernels are fastest where all the experts' dense weights agree.
        let of_experts = dtype.or_else(|| {
            ["gate_up", "down"].into_iter().filter_map(|name| find(name)?.2.dtype()).reduce(common_dtype)
        });
        let weights = |name| {
            find(name).map(|(.., stack)| stack.load_weights(device, of_experts, held(name))).transpose()
        };

        // A quantiser that left the router in f32 meant its choices to be exact.
        let is_exact = |name| find(name).is_some_and(|(.., stack)| stack.dtype() == Some(DType::F32));
        let is_packed = find("gate_up").is_some_and(|(.., stack)| stack.packing.is_some());
        let of_router = dtype.filter(|_| !(is_packed && is_exact("router")));

        let Config { activation, weighs_inputs, sequence_capacity, .. } = *self.config;
        let (Some(router), Some(gate_up), Some(down)) =
            (floats("router", of_router)?, weights("gate_up")?, weights("down")?)
        else {
            unreachable!("every block has these three")
        };
        let mut layer =
            Layer::shard(router, self.config.summary.gate, gate_up, down, activation, experts.start)?;
        if let Some(bias) = floats("router_bias", of_router)? {
            layer = layer.with_router_bias(bias)?;
        }
        if let Some(bias) = floats("selection_bias", Some(DType::F32))? {
            layer = layer.with_selection_bias(bias)?;
        }
        if let Some((gate_up, down)) = floats("gate_up_bias", dtype)?.zip(floats("down_bias", dtype)?) {
            layer = layer.with_biases(gate_up, down)?;
        }
        if let Some((gate_up, down)) = weights("shared_gate_up")?.zip(weights("shared_down")?) {
            layer = layer.with_shared_expert(gate_up, down, floats("shared_gate", dtype)?)?;
        }
        layer = if weighs_inputs { layer.weighing_inputs() } else { layer };
        Ok(sequence_capacity.into_iter().fold(layer, Layer::with_sequence_capacity))
    }
}

impl Finder<'_> {
    /// Leaving out a tensor of the block would give wrong results, and no sign of it.
    fn refuse_unused(&mut self, model_type: &str) -> Result<()> {
        // A GGUF block holds the attention and the norms too. Activations are never quantised, so need no scales.
        let is_gguf = self.prefix.starts_with("blk.");
        let matters = |name: &str| match is_gguf {
            true => (name.starts_with("ffn_") || name.starts_with("exp_")) && !name.starts_with("ffn_norm"),
            false => !name.ends_with("input_scale") && !name.ends_with("activation_scale"),
        };
        let is_unused = |name: &String| {
            name.strip_prefix(&self.prefix).is_some_and(|own| matters(own) && !self.used.contains(own))
        };
        match self.tensors.names().into_iter().filter(is_unused).min() {
            Some(name) => Err(self
                .tensors
                .get(&name)?
                .wrong(&format!("has no place in a block of {model_type} with this config"))),
            None => Ok(()),
        }
    }
}

/// The one that the files have most of, so that a missing tensor is reported under its proper name.
fn choose_naming<'a>(namings: &'a [Naming], tensors: &dyn Tensors, layer: usize) -> (String, &'a Naming) {
    let present = |(prefix, naming): &(String, &Naming)| {
        let router = format!("{}.weight", naming.router);
        let names = naming.experts.into_iter().flatten().copied().chain([router.as_str()]);
        let names = names.map(|name| format!("{prefix}{}", name.replace("{e}", "0")));
        names.filter(|name| tensors.contains(name) || tensors.contains(&format!("{name}_blocks"))).count()
    };
    let all = ROOTS.iter().flat_map(|root| {
        namings
            .iter()
            .map(move |naming| (format!("{root}{}", naming.block.replace("{n}", &layer.to_string())), naming))
    });
    all.rev().max_by_key(present).expect("every family has a naming")
}
