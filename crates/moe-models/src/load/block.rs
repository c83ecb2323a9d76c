//! The tensors of one MoE block, and the layer that they make.

use std::ops::Range;

use moe_core::{Backend, DType, Layer, Result, Tensor, convert};

use super::extras::{Extra, TokenExperts, with_vectors};
use super::naming::{apply_layout, choose_naming};
use super::options::Conversion;
use super::projection::{Loader, Orders, Projections};
use super::stack::{Arrangement, Stack, common_dtype};
use crate::container::{BlockTensors, Container, StoredTensor};
use crate::description::{Description, Summary};
use crate::families::naming::Naming;

/// One tensor of a layer, as a checkpoint stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// Such as `router`, `gate_up` or `shared_down`.
    pub name: &'static str,
    /// As the layer has it.
    pub shape: Vec<usize>,
    /// A dtype or a packing. Gate and up projections that differ give two, such as `q4_k + q5_k`.
    pub format: String,
    /// On disk. Loading in the same format takes about as much memory. MXFP8 counts as the bf16 that it becomes.
    pub bytes: usize,
}

/// What a tensor does in the layer.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Router,
    RouterBias,
    SelectionBias,
    GateUp,
    Down,
    GateUpBias,
    DownBias,
    OutputBias,
    SharedGateUp,
    SharedDown,
    SharedGate,
    Extra(Extra),
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Router => "router",
            Self::RouterBias => "router_bias",
            Self::SelectionBias => "selection_bias",
            Self::GateUp => "gate_up",
            Self::Down => "down",
            Self::GateUpBias => "gate_up_bias",
            Self::DownBias => "down_bias",
            Self::OutputBias => "output_bias",
            Self::SharedGateUp => "shared_gate_up",
            Self::SharedDown => "shared_down",
            Self::SharedGate => "shared_gate",
            Self::Extra(extra) => extra.name(),
        }
    }

    /// Whether its first axis is that of the routed experts, of which a shard holds only some.
    fn is_sharded(self) -> bool {
        matches!(self, Self::GateUp | Self::Down | Self::GateUpBias | Self::DownBias)
    }
}

struct Slot {
    role: Role,
    /// As the layer takes it.
    shape: Vec<usize>,
    stack: Stack,
}

/// Every tensor has been checked against the description, and none has been read.
pub(super) struct Block<'a> {
    description: &'a Description,
    layer: usize,
    slots: Vec<Slot>,
    pub token_experts: Option<TokenExperts>,
}

impl<'a> Block<'a> {
    pub fn find(description: &'a Description, container: &dyn Container, layer: usize) -> Result<Self> {
        let (mut tensors, naming) = choose_naming(description, container, layer)?;
        let transposed = apply_layout(description, naming, &mut tensors);
        let routes_by_token_id = description.summary.token_id_layers.contains(&layer);
        let table =
            routes_by_token_id.then(|| tensors.take(&description.renames.apply(naming.extras.token_experts)));
        let token_experts =
            table.map(|table| TokenExperts::new(table?, description.summary.gate.top_k())).transpose()?;
        let mut slots = Vec::new();
        let mut add = |role: Role, names: &[&str], shape: &[usize], arrangement| -> Result<()> {
            // A stack has three axes. The experts' biases are columns, so that gate and up join along the rows.
            let mut axes = [1; 3];
            let first_axis = if role.is_sharded() { 0 } else { 3 - shape.len() };
            axes[first_axis..][..shape.len()].copy_from_slice(shape);
            let names: Vec<_> = names.iter().map(|name| description.renames.apply(name)).collect();
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            slots.push(Slot {
                role,
                shape: shape.into(),
                stack: Stack::take(&mut tensors, &names, axes, arrangement)?,
            });
            Ok(())
        };

        let Summary { hidden, width, experts, shared_width, .. } = description.summary;
        let (Naming { is_interleaved, .. }, operands) = (*naming, description.activation.operands());
        // An ungated expert has only the second of a gate and an up projection.
        let first_projection =
            |names: &'static [&'static str]| &names[names.len().saturating_sub(operands)..];
        let dense = Arrangement::default();
        let matrix = Arrangement { quantization: Some(&description.quantization), ..dense };
        let gate_up = Arrangement { has_gate_and_up: operands == 2, ..matrix };

        // These come first, since a scale of theirs may be named like that of a quantised matrix.
        for (extra, name, shape) in Extra::all(description, &naming.extras) {
            add(Role::Extra(extra), &[name], &shape, if shape.len() == 2 { matrix } else { dense })?;
        }
        let inner = description.summary.latent.unwrap_or(hidden);
        let router = Arrangement { is_transposed: transposed.router, ..matrix };
        add(Role::Router, &[&format!("{}.weight", naming.router)], &[experts, hidden], router)?;
        if description.has_router_bias {
            add(Role::RouterBias, &[&format!("{}.bias", naming.router)], &[experts], dense)?;
        }
        if description.has_selection_bias && !routes_by_token_id {
            add(Role::SelectionBias, &[naming.selection_bias], &[experts], dense)?;
        }
        let routed_gate_up = Arrangement { is_transposed: transposed.gate_up, is_interleaved, ..gate_up };
        add(
            Role::GateUp,
            first_projection(naming.experts.gate_up),
            &[experts, operands * width, inner],
            routed_gate_up,
        )?;
        add(
            Role::Down,
            naming.experts.down,
            &[experts, inner, width],
            Arrangement { is_transposed: transposed.down, ..matrix },
        )?;
        if description.has_expert_biases {
            let arrangement = Arrangement { is_interleaved, ..dense };
            add(
                Role::GateUpBias,
                first_projection(naming.biases.gate_up),
                &[experts, operands * width],
                arrangement,
            )?;
            add(Role::DownBias, naming.biases.down, &[experts, hidden], dense)?;
        }
        if let Some(name) = naming.output_bias {
            add(Role::OutputBias, &[name], &[hidden], dense)?;
        }
        if let Some(width) = shared_width {
            add(
                Role::SharedGateUp,
                first_projection(naming.shared.gate_up),
                &[1, width.saturating_mul(operands), hidden],
                gate_up,
            )?;
            add(Role::SharedDown, naming.shared.down, &[1, hidden, width], matrix)?;
        }
        if description.has_shared_gate {
            add(Role::SharedGate, &[naming.shared_gate], &[1, hidden], matrix)?;
        }
        refuse_unused(&tensors, description)?;
        slots.sort_by_key(|slot| matches!(slot.role, Role::Extra(_)));
        Ok(Self { description, layer, slots, token_experts })
    }

    pub fn parts(&self) -> Vec<Part> {
        let part = |Slot { role, shape, stack }: &Slot| Part {
            name: role.name(),
            shape: shape.clone(),
            format: stack.format_name(),
            bytes: stack.stored_bytes(),
        };
        let table = self.token_experts.iter().map(|TokenExperts(table)| Part {
            name: "token_experts",
            shape: table.shape.clone(),
            format: table.format(),
            bytes: table.bytes.len(),
        });
        self.slots.iter().map(part).chain(table).collect()
    }

    pub fn load<B: Backend>(
        &self,
        device: &B,
        dtype: Option<DType>,
        experts: Range<usize>,
        conversion: Conversion,
    ) -> Result<Layer<B>> {
        let slot = |role| self.slots.iter().find(|slot| slot.role == role);
        let loader = |role: Role, dtype| Loader {
            device,
            dtype,
            held: if role.is_sharded() { experts.clone() } else { 0..1 },
        };
        let dense = |role: Role, dtype, row_orders: Option<&Orders>| {
            let load = |Slot { shape, stack, .. }: &Slot| {
                let first = if role.is_sharded() { experts.len() } else { shape[0] };
                loader(role, dtype).dense(stack, row_orders)?.reshape(&[&[first], &shape[1..]].concat())
            };
            slot(role).map(load).transpose()
        };
        let stored_dtype = |role| slot(role)?.stack.dtype();
        // Kernels are fastest where all the experts' dense weights agree.
        let experts_dtype = dtype
            .or_else(|| [Role::GateUp, Role::Down].into_iter().filter_map(stored_dtype).reduce(common_dtype))
            .or(stored_dtype(Role::Router).filter(|_| conversion == Conversion::Dequantize));
        let projections = |first, second| {
            let load = |(gate_up, down): (&Slot, &Slot)| {
                loader(first, experts_dtype).projections(&gate_up.stack, &down.stack, conversion)
            };
            slot(first).zip(slot(second)).map(load).transpose()
        };

        // A quantiser that left the router in f32 meant its choices to be exact.
        let is_quantized = slot(Role::GateUp).is_some_and(|slot| slot.stack.is_quantized())
            || matches!(conversion, Conversion::Quantize(_));
        let router_dtype =
            dtype.filter(|_| !(is_quantized && stored_dtype(Role::Router) == Some(DType::F32)));

        let [activation, shared_activation] = self.description.activations(self.layer);
        let Description { weighs_inputs, sequence_capacity, .. } = *self.description;
        let (Some(router), Some(Projections { gate_up, down, row_orders })) =
            (dense(Role::Router, router_dtype, None)?, projections(Role::GateUp, Role::Down)?)
        else {
            unreachable!("every block has these")
        };
        let extra = |extra, dtype| dense(Role::Extra(extra), Some(dtype), None);
        let (gate, latent_dtype) = (self.description.summary.gate, experts_dtype.unwrap_or(router.dtype()));
        let mut layer =
            match extra(Extra::ToLatent, latent_dtype)?.zip(extra(Extra::FromLatent, latent_dtype)?) {
                Some(latent) => Layer::latent(router, gate, latent.into(), gate_up, down, activation)?,
                None => Layer::shard(router, gate, gate_up, down, activation, experts.start)?,
            };
        layer = with_vectors(layer, self.description, extra)?;
        layer = if self.token_experts.is_some() { layer.requiring_ids() } else { layer };
        if let Some(bias) = dense(Role::RouterBias, router_dtype, None)? {
            layer = layer.with_router_bias(bias)?;
        }
        if let Some(bias) = dense(Role::SelectionBias, Some(DType::F32), None)? {
            layer = layer.with_selection_bias(bias)?;
        }
        let gate_up_bias = dense(Role::GateUpBias, dtype, row_orders.as_ref())?;
        if let Some((gate_up, down)) = gate_up_bias.zip(dense(Role::DownBias, dtype, None)?) {
            layer = layer.with_biases(gate_up, down)?;
        }
        let Summary { hidden, width, .. } = self.description.summary;
        if let Some(bias) = dense(Role::OutputBias, Some(DType::F32), None)? {
            // A token's weights add up to one, so the bias may as well be that of each expert.
            let (count, dtype) = (experts.len(), layer.dtype());
            let down = Tensor::from_slice(device, &bias.to_vec::<f32>()?.repeat(count), &[count, hidden])?;
            let gate_up = Tensor::zeros(device, dtype, &[count, activation.operands() * width])?;
            layer = layer.with_biases(gate_up, convert(device, &down, dtype)?)?;
        }
        if let Some(Projections { gate_up, down, .. }) = projections(Role::SharedGateUp, Role::SharedDown)? {
            let gate = match self.description.halves_shared_expert {
                // The sigmoid of zero is a half.
                true => Some(Tensor::zeros(device, layer.dtype(), &[1, hidden])?),
                false => dense(Role::SharedGate, dtype, None)?,
            };
            layer =
                layer.with_shared_expert(gate_up, down, gate)?.with_shared_activation(shared_activation)?;
        }
        layer = if weighs_inputs { layer.weighing_inputs() } else { layer };
        sequence_capacity.into_iter().fold(layer, Layer::with_sequence_capacity).repacked()
    }
}

/// Leaving out a tensor of the block would give wrong results, and no sign of it.
fn refuse_unused(tensors: &BlockTensors, description: &Description) -> Result<()> {
    // AutoGPTQ gives every module a bias, and other exporters give zero points to formats without any.
    let is_placeholder = |tensor: &StoredTensor| {
        description.quantization.method.is_some()
            && [".bias", "_zero_point"].iter().any(|ending| tensor.name.ends_with(ending))
            && tensor.map(0, 1).is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0))
    };
    let Some(unused) = tensors.left().find(|tensor| !is_placeholder(tensor)) else { return Ok(()) };
    let Summary { model_type, shared_width, .. } = description.summary;
    let key = description.shared_count_key.as_ref().filter(|_| shared_width.is_none());
    let hint = key.map(|key| format!(", whose `{key}` gives no shared expert")).unwrap_or_default();
    Err(unused.wrong(&format!("has no place in a block of {model_type} with this config{hint}")))
}
