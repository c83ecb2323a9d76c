"""The fused experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._arguments import as_indices, autocast, expect_axes
from ._library import Context, Op, like
from ._quantized import Operand, Weights, as_operand, check_activations

# A low-rank adapter's factors: [E, R, inputs] and [E, outputs, R].
Adapter = tuple[Tensor, Tensor]


class Projection(NamedTuple):
    weights: Operand
    bias: Tensor | None = None
    lora: Adapter | None = None


class Activation(NamedTuple):
    name: str
    limit: float = 7.0
    alpha: float = 1.702


class _Arguments(NamedTuple):
    """Those of both passes. Exported programs hold their names and their order, so new ones come last."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    limit: float
    alpha: float
    # Whether the forward pass saves what the backward one needs.
    keeps: bool
    gate_up_a: Tensor | None = None
    gate_up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None
    gate_up_format: str | None = None
    down_format: str | None = None
    activations: str | None = None
    # Whether each pass casts float32 projections to the dtype of `x`, so that no copy of them is saved between the two.
    casts: bool | None = None

    def has_lora(self) -> bool:
        return self.gate_up_a is not None or self.down_a is not None

    def for_native(self) -> tuple[object, ...]:
        gate_up, down = self.gate_up, self.down
        if self.casts:
            gate_up, down = (own.to(self.x.dtype) if own.dtype == torch.float32 else own for own in (gate_up, down))
        return (
            self[:3],
            ((gate_up, self.gate_up_scales, self.gate_up_format), (down, self.down_scales, self.down_format)),
            (self.gate_up_bias, self.down_bias),
            (
                None if self.gate_up_a is None else (self.gate_up_a, self.gate_up_b),
                None if self.down_a is None else (self.down_a, self.down_b),
            ),
            (self.activation, self.limit, self.alpha),
            self.activations,
        )

    def split(self, saved: Tensor) -> tuple[Tensor, Tensor | None]:
        """The pre-activation and, with adapters, the first one's rows. Each is contiguous in the memory of `saved`."""
        if not self.has_lora():
            return saved, None
        (rows, columns), projected, flat = saved.shape, self.gate_up.shape[1], saved.reshape(-1)
        return flat[: rows * projected].view(rows, projected), flat[rows * projected :].view(rows, columns - projected)


_SCHEMA = (
    "Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, "
    "str activation, float limit, float alpha, bool keeps, "
    "Tensor? gate_up_a=None, Tensor? gate_up_b=None, Tensor? down_a=None, Tensor? down_b=None, "
    "Tensor? gate_up_scales=None, Tensor? down_scales=None, str? gate_up_format=None, str? down_format=None, "
    "str? activations=None, bool? casts=None"
)
# Where the tensors are among the arguments, and those that have a gradient.
_TENSORS = (*range(7), *range(11, 17))
_DIFFERENTIABLE = (0, *range(2, 7), *range(11, 15))


def _results(x: Tensor, ids: Tensor, _: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:  # noqa: ANN401
    # Making an `_Arguments` would add to the time of every small call.
    keeps, gate_up_a = rest[6], rest[7] if len(rest) > 7 else None
    rank = 0 if gate_up_a is None else gate_up_a.shape[1]
    return like(x), x.new_empty((ids.numel() if keeps else 0, gate_up.shape[1] + rank))


def _run_forward(out: Tensor, saved: Tensor, *given: Any) -> None:  # noqa: ANN401
    own = _Arguments(*given)
    pre_activation, reduced = own.split(saved) if own.keeps else (None, None)
    _native.experts(out, pre_activation, reduced, own.for_native())


def _gradients(wanted: list[bool], gradient: Tensor, _: Tensor, *given: Any) -> tuple[Tensor, ...]:  # noqa: ANN401
    places = zip(_DIFFERENTIABLE, wanted, strict=True)
    return tuple(like(given[index]) if flag else gradient.new_empty(0) for index, flag in places)


def _run_backward(*arguments: Any) -> None:  # noqa: ANN401
    outputs, (wanted, gradient, saved, *given) = arguments[: len(_DIFFERENTIABLE)], arguments[len(_DIFFERENTIABLE) :]
    own, chosen = _Arguments(*given), [out if flag else None for out, flag in zip(outputs, wanted, strict=True)]
    _native.experts_backward(chosen, gradient, *own.split(saved), own.for_native())


# Its second result is what the backward pass needs if `keeps` is set, and is otherwise empty.
_forward: Op[tuple[Tensor, Tensor]] = Op(f"experts({_SCHEMA}) -> (Tensor, Tensor)", _results, _run_forward)
_backward: Op[tuple[Tensor, ...]] = Op(
    f"experts_backward(bool[] wanted, Tensor gradient, Tensor saved, {_SCHEMA}) "
    f"-> ({', '.join(['Tensor'] * len(_DIFFERENTIABLE))})",
    _gradients,
    _run_backward,
)


def _save(context: Context, results: tuple[Tensor, Tensor], *given: Any) -> None:  # noqa: ANN401
    own = _Arguments(*given)
    context.save_for_backward(results[1], *(own[index] for index in _TENSORS))
    context.settings = [None if index in _TENSORS else value for index, value in enumerate(own)]
    context.mark_non_differentiable(results[1])
    # Or autograd would fill a gradient of the pre-activation with zeros.
    context.set_materialize_grads(False)


def _differentiate(context: Context, gradient: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return ()
    needs, given = context.needs_input_grad, list(context.settings)
    saved, *tensors = context.saved_tensors
    for index, tensor in zip(_TENSORS, tensors, strict=True):
        given[index] = tensor
    own = _Arguments(*given)
    if not own.keeps:
        # The call was recorded without gradients, by `torch.export` or a tracer, and is now being trained.
        with torch.no_grad():
            saved = _forward(*own._replace(keeps=True))[1]
    # The dispatcher leaves out trailing arguments that have their defaults.
    wanted = [index < len(needs) and bool(needs[index]) for index in _DIFFERENTIABLE]
    results = dict(zip(_DIFFERENTIABLE, _backward(wanted, gradient.contiguous(), saved, *own), strict=True))
    return tuple(results.get(index) if is_needed else None for index, is_needed in enumerate(needs))


def _flops(shapes: Any) -> tuple[int, int, int, int]:  # noqa: ANN401
    """Of a product by each projection, and by each adapter. Quantised weights do not show their inputs."""
    pairs, hidden, projected = shapes.ids[0] * shapes.ids[1], shapes.x[1], shapes.gate_up[1]
    width = projected // 2 if _native.is_gated(shapes.activation) else projected
    first_rank, second_rank = (0 if a is None else a[1] for a in (shapes.gate_up_a, shapes.down_a))
    return (
        2 * pairs * hidden * projected,
        2 * pairs * hidden * width,
        2 * pairs * first_rank * (hidden + projected),
        2 * pairs * second_rank * (hidden + width),
    )


def _backward_flops(_: object, wanted: list[bool], *arguments: Any) -> int:  # noqa: ANN401
    gate_up, down, gate_up_lora, down_lora = _flops(_Arguments(*arguments[2:]))
    needs = {_Arguments._fields[index] for index, flag in zip(_DIFFERENTIABLE, wanted, strict=True) if flag}
    gate_up_products = len(needs & {"x", "gate_up"})
    down_products = bool(needs - {"down", "down_bias"}) + ("down" in needs)
    return gate_up_products * gate_up + down_products * down + 2 * (gate_up_lora + down_lora)


_forward.differentiate(_save, _differentiate)
_forward.count_flops(lambda _, *arguments: sum(_flops(_Arguments(*arguments))))
_backward.count_flops(_backward_flops)


def _factors(name: str, lora: Adapter | None, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """They are small, so they are copied into the form that the kernels are fastest on."""
    if lora is None:
        return None, None
    if len(lora) != 2:
        raise ValueError(f"`{name}` has {len(lora)} items, expected the two factors")
    expect_axes(3, **{f"{name}[0]": lora[0], f"{name}[1]": lora[1]})
    return lora[0].to(dtype).contiguous(), lora[1].to(dtype).contiguous()


def fused_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    first: Projection,
    second: Projection,
    activation: Activation,
    activations: str | None = None,
) -> Tensor:
    """`experts`, with its arguments in groups."""
    expect_axes(2, x=x, ids=ids, weights=weights)
    (gate_up, gate_up_scales, gate_up_format), gate_up_bias, gate_up_lora = first
    (down, down_scales, down_format), down_bias, down_lora = second
    if activations is not None:
        check_activations(activations, gate_up=first[0], down=second[0])
    casts = False
    if torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        # The op casts float32 master weights itself, or quantises them straight to FP8.
        x, casts = autocast(x)[0], activations is None
        gate_up, down = (own if own.dtype == torch.float32 else autocast(own)[0] for own in (gate_up, down))
    tensors, tracks = (x, as_indices(ids), weights, gate_up, down, gate_up_bias, down_bias), torch.is_grad_enabled()
    keeps = tracks and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    factors: tuple[Tensor | None, ...] = (None,) * 4
    if gate_up_lora is not None or down_lora is not None:
        if tracks and (gate_up.requires_grad or down.requires_grad):
            raise ValueError("`gate_up` and `down` must be frozen to have adapters, but one requires a gradient")
        factors = _factors("gate_up_lora", gate_up_lora, x.dtype) + _factors("down_lora", down_lora, x.dtype)
        keeps = True
    name, limit, alpha = activation
    options = (gate_up_scales, down_scales, gate_up_format, down_format, activations, casts or None)
    return _forward(*tensors, name, float(limit), float(alpha), keeps, *factors, *options)[0]


def weighing_inputs(x: Tensor, weights: Tensor, ids: Tensor, run: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """`run(x, weights, ids)` with the weights on the experts' inputs, as in Llama-4. Each pair becomes a token."""
    pairs, ids = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1), ids.reshape(-1, 1)
    out = run(pairs, torch.ones_like(ids, dtype=torch.float32), ids)
    return out if weights.shape[1] == 1 else torch.unflatten(out, 0, weights.shape).sum(1)


def experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Weights,
    down: Weights,
    *,
    activation: str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float = 7.0,
    alpha: float = 1.702,
    activations: str | None = None,
    gate_up_lora: Adapter | None = None,
    down_lora: Adapter | None = None,
) -> Tensor:
    """For each token of `x` [T, H], the sum of its experts' outputs times their `weights`. Those and `ids` are [T, K].

    `gate_up` is [E, 2I, H], gate rows first, and `down` is [E, H, I]. Each is a tensor or `QuantizedWeights`. An id
    outside `0..E` adds nothing.

    `activation` is "swiglu", "geglu", "geglu_tanh", or a SwiGLU with limits: GPT-OSS's "clamped_swiglu" with `limit`
    and `alpha`; "pre_clamped_swiglu" or "post_clamped_swiglu", which clamp the gate to `limit` before or after its
    SiLU; or "soft_capped_swiglu", which caps the gate at `alpha` and the up value at `limit`.
    With "gelu", "gelu_tanh", "relu" or "relu_squared" there is no gate, and `gate_up` is [E, I, H].

    `activations="fp8"` rounds the rows of both products to FP8. The weights are then in "fp8" or "mxfp4", or are dense
    and are rounded to FP8 anew in each pass. `activations="int8"` is for speed on the CPU, and takes weights in any
    quantised format but "fp8".

    `gate_up_lora` and `down_lora` are low-rank adapters `(a, b)`, [E, R, inputs] and [E, outputs, R], which add
    `b @ a` to their projection. Both projections must then be frozen.
    """
    first = Projection(as_operand("gate_up", gate_up), gate_up_bias, gate_up_lora)
    second = Projection(as_operand("down", down), down_bias, down_lora)
    return fused_experts(x, weights, ids, first, second, Activation(activation, limit, alpha), activations)
