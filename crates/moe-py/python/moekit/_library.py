"""Registering an op with `torch.library`, and calling it with little overhead."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _native

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])
Function = TypeVar("Function", bound=Callable[..., object])
# Autograd's context, whose attributes are whatever an op keeps.
Context = Any

_LIBRARY = torch.library.Library("moekit", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)


class Op(Generic[Result]):
    """`torch.ops.moekit.<name>`. `allocate` makes its outputs, and `run` takes those and then the arguments."""

    def __init__(self, schema: str, allocate: Callable[..., Result], run: Callable[..., None]) -> None:
        def compute(*arguments: object) -> Result:
            results = allocate(*arguments)
            try:
                run(*(results if isinstance(results, tuple) else (results,)), *arguments)
            except (AttributeError, TypeError, ValueError, RuntimeError):
                self._name_unreadable(arguments)
                raise
            return results

        def shapes(*arguments: object) -> Result:
            # One tensor on the meta device sends a call here, and a real output would be left unwritten.
            named = zip(self.formals, arguments, strict=False)
            devices = {formal.name: value.device for formal, value in named if isinstance(value, Tensor)}
            if len(set(devices.values())) > 1:
                places = ", ".join(f"`{name}` is on {device}" for name, device in devices.items())
                raise ValueError(f"the tensors must share a device, but {places}")
            return allocate(*arguments)

        self.name = schema.partition("(")[0]
        self.compute = compute
        self.with_gradients: Callable[..., Result] = self._refuse_gradients
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(self.name, compute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moekit::{self.name}", shapes, lib=_LIBRARY)
        overload = getattr(torch.ops.moekit, self.name).default
        self.registered: Callable[..., Result] = overload
        self.formals = overload._schema.arguments

    def differentiate(self, keep: Callable[..., None], backward: Callable[..., tuple[Tensor | None, ...]]) -> None:
        """`keep(context, results, *arguments)` saves what `backward(context, *gradients)` needs.

        Trailing arguments without a gradient may be left out of its result.
        """

        def setup(ctx: Context, inputs: tuple[object, ...], output: Result) -> None:
            keep(ctx, output, *inputs)

        def forward(context: Context, *arguments: object) -> Result:
            results = self.compute(*arguments)
            keep(context, results, *arguments)
            return results

        def padded(context: Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            results = backward(context, *gradients)
            return results + (None,) * (len(context.needs_input_grad) - len(results))

        torch.library.register_autograd(f"moekit::{self.name}", padded, setup_context=setup, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(padded)}
        function: Any = type(f"moekit_{self.name}", (torch.autograd.Function,), methods)
        self.with_gradients = function.apply

    def __call__(self, *arguments: object) -> Result:
        if torch.compiler.is_compiling():
            return self.registered(*arguments)
        # torch would take a missing rule for a tangent of zero.
        if forward_ad._current_level >= 0:
            raise RuntimeError(f"moekit::{self.name} has no forward-mode derivative")
        if _is_watched():
            return self._dispatch(arguments)
        # On plain tensors the dispatcher would add nothing but its own time, which is more than all of ours.
        needs_gradients = False
        for argument in arguments:
            if isinstance(argument, Tensor):
                if type(argument) not in _PLAIN or argument.is_meta or argument.is_neg():
                    return self._dispatch(arguments)
                needs_gradients = needs_gradients or argument.requires_grad
        if needs_gradients and torch.is_grad_enabled():
            return self.with_gradients(*arguments)
        return self.compute(*arguments)

    def _dispatch(self, arguments: tuple[object, ...]) -> Result:
        """The dispatcher only warns of a gradient that an op lacks."""
        if self.with_gradients == self._refuse_gradients and torch.is_grad_enabled():
            if any(isinstance(argument, Tensor) and argument.requires_grad for argument in arguments):
                self._refuse_gradients()
        return self.registered(*arguments)

    def _name_unreadable(self, arguments: tuple[object, ...]) -> None:
        """The native side does not know whose tensor it could not read, and may have met our output first."""
        for formal, argument in zip(self.formals, arguments, strict=True):
            if isinstance(argument, torch.dtype):
                argument = torch.empty(0, dtype=argument)
            elif "Tensor" not in str(formal.type) or (argument is None and "Optional" in str(formal.type)):
                continue
            if not isinstance(argument, Tensor) or argument.layout != torch.strided:
                found = argument.layout if isinstance(argument, Tensor) else type(argument).__name__
                raise ValueError(f"`{formal.name}` is {found}, expected a strided tensor") from None
            try:
                _native.check(argument)
            except ValueError as error:
                raise ValueError(f"`{formal.name}`: {error}") from None

    def _refuse_gradients(self, *_: object) -> Result:
        raise RuntimeError(f"moekit::{self.name} has no gradient, so second derivatives are not supported here")


def _is_watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch._C._autograd._profiler_enabled()
    )


def uncompiled(function: Function) -> Function:
    """`torch.compile` breaks its graph here, and runs `function` as it is."""
    disable: Callable[[Function], Function] = torch.compiler.disable
    return disable(function)


def expect_axes(count: int, **tensors: Tensor) -> None:
    """Shape functions run before the native checks, and need this much."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dim() != count:
            found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"is {type(tensor).__name__}"
            raise ValueError(f"`{name}` {found}, expected a tensor of {count} axes")


def expect_count(**numbers: int) -> None:
    for name, number in numbers.items():
        if number < 0:
            raise ValueError(f"`{name}` is {number}, expected 0 or more")


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The operands of a matmul, in the dtype that autocast asks for, if it is on."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    return tuple(tensor.to(torch.get_autocast_dtype(kind)) for tensor in tensors)


def like(tensor: Tensor) -> Tensor:
    """A contiguous output. Shape functions must promise strides, and a compiler may change those of inputs."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
