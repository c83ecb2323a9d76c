"""The kinds of experts modules: those of transformers' interface, and the families that bypass it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._experts import Adapter, weighing_inputs
from . import _gates
from ._forward import Steps, interface_forward, interface_layouts, interface_steps, run
from ._gates import Experts
from ._held import stored
from ._layouts import ByExpert, Flattened, Layout


class Kind(NamedTuple):
    layouts: Callable[[Experts], tuple[Layout, Layout]]
    steps: Callable[[Experts], Steps]
    # What replaces the module's `forward`.
    forward: Callable[..., Tensor]
    # What replaces that of the block around it, if the block must call it in another way.
    block_forward: Callable[..., object] | None = None


def _gated(function: Callable[[Tensor], Tensor]) -> Steps:
    def activate(rows: Tensor) -> Tensor:
        gate, up = rows.chunk(2, -1)
        return function(gate) * up

    return Steps(activate, _gates.plain(function, True))


def _refuse_adapters(module: Experts) -> None:
    """Adapters may have been put on the experts' own layers since the patch, and those layers no longer run."""
    for layout in module.moekit.layouts:
        stored(module, layout)


def _llama4(module: Experts, x: Tensor, ids: Tensor, weights: Tensor, **adapters: Adapter) -> Tensor:
    return weighing_inputs(x, weights, ids, functools.partial(run, module, _gated(module.act_fn), adapters=adapters))


def _llama4_block(block: Experts, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The block's own pass gives every token to every expert."""
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    weights, ids = scores.topk(block.top_k)
    return block.shared_expert(tokens) + block.experts(tokens, ids, weights), logits


def _switch_layouts(module: Experts) -> tuple[Layout, Layout]:
    def paths(name: str) -> tuple[str, ...]:
        return tuple(f"expert_{expert}.{name}.weight" for expert in range(module.num_experts))

    return ByExpert(paths("wi")), ByExpert(paths("wo"))


def _switch_steps(module: Experts) -> Steps:
    expert = module.expert_0
    drops = expert.dropout.training and expert.dropout.p > 0
    return Steps(lambda rows: expert.dropout(expert.act(rows)), None if drops else _gates.plain(expert.act, False))


def _switch(module: Experts, hidden_states: Tensor, selected_experts: Tensor, routing_weights: Tensor) -> Tensor:
    """`selected_experts` is [T, 1, E], with a one for the choice, or none if that expert was full."""
    _refuse_adapters(module)
    is_chosen, ids = selected_experts.max(-1)
    return run(module, _switch_steps(module), hidden_states, routing_weights, ids.masked_fill(is_chosen == 0, -1), {})


def _dbrx_layouts(module: Experts) -> tuple[Layout, Layout]:
    count = module.num_experts
    return Flattened(("mlp.w1", "mlp.v1"), experts=count), Flattened(("mlp.w2",), is_transposed=True, experts=count)


def _dbrx(module: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    _refuse_adapters(module)
    steps, tokens = _gated(module.mlp.activation_fn), hidden_states.reshape(-1, module.hidden_size)
    return run(module, steps, tokens, top_k_weights, top_k_index, {}).view(len(hidden_states), -1, module.hidden_size)


def _jetmoe(module: Experts, layer_input: Tensor) -> Tensor:
    tokens = layer_input.flatten(0, 1)
    # The model records the logits as they leave the router, which also sorts the tokens for nothing.
    logits, ids = module.router(tokens)[-1].topk(module.router.top_k)
    out = run(module, _gated(module.activation), tokens, torch.softmax(logits, -1), ids, {})
    biased: Tensor = out.view(layer_input.shape) + module.bias
    return biased


INTERFACE = Kind(interface_layouts, interface_steps, interface_forward)
_BYPASSING = {
    "Llama4TextExperts": Kind(
        lambda _: (Layout(("gate_up_proj",), is_transposed=True), Layout(("down_proj",), is_transposed=True)),
        lambda module: _gated(module.act_fn),
        _llama4,
        _llama4_block,
    ),
    "SwitchTransformersExperts": Kind(_switch_layouts, _switch_steps, _switch),
    "DbrxExperts": Kind(_dbrx_layouts, lambda module: _gated(module.mlp.activation_fn), _dbrx),
    "JetMoeMoE": Kind(
        lambda _: (Layout(("input_linear.weight",)), Layout(("output_linear.weight",))),
        lambda module: _gated(module.activation),
        _jetmoe,
    ),
}
# The model types of those, and the types and classes that moekit does not run.
PATCHED_TYPES = ("llama4_text", "switch_transformers", "dbrx", "jetmoe")
UNSERVED = {"nllb-moe": "NllbMoeExperts", "doge": "DogeCDMoE"}


def kind_of(module: nn.Module) -> Kind | None:
    """None if it is no experts module, or one that moekit does not run."""
    is_interface = hasattr(type(module), "_apply_gate") and hasattr(module, "has_gate")
    return INTERFACE if is_interface else _BYPASSING.get(type(module).__name__)
