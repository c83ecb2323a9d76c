"""Registering an op with `torch.library`, and calling it with little overhead."""

import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import _native, _torch_private

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])
Function = TypeVar("Function", bound=Callable[..., object])
# Autograd's context, whose attributes are whatever an op saves for backward.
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
            devices = {name: value.device for (_, name), value in named if isinstance(value, Tensor)}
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
        self.registered: Callable[..., Result] = getattr(torch.ops.moekit, self.name).default
        # The type and the name of each argument.
        self.formals: list[tuple[str, str]] = re.findall(r"([^\s(]+) (\w+)[,)=]", schema.partition("->")[0])

    def count_flops(self, formula: Callable[..., int]) -> None:
        """Tells `FlopCounterMode` of `formula(outputs, *arguments)`, in which each tensor stands as its shape."""
        register = register_flop_formula(getattr(torch.ops.moekit, self.name))
        register(lambda *arguments, out_shape: formula(out_shape, *arguments))

    def differentiate(self, save: Callable[..., None], backward: Callable[..., tuple[Tensor | None, ...]]) -> None:
        """`save(context, results, *arguments)` saves what `backward(context, *gradients)` needs.

        Trailing arguments without a gradient may be left out of its result.
        """

        def setup(ctx: Context, inputs: tuple[object, ...], output: Result) -> None:
            save(ctx, output, *inputs)

        def forward(context: Context, *arguments: object) -> Result:
            results = self.compute(*arguments)
            save(context, results, *arguments)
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
        if _torch_private.is_forward_mode(arguments):
            raise RuntimeError(f"moekit::{self.name} has no forward-mode derivative")
        if _torch_private.is_observed():
            return self._dispatch(arguments)
        # On plain tensors the dispatcher would add nothing but overhead, more than the rest of the call has.
        needs_gradients = False
        for argument in arguments:
            if argument is not None and isinstance(argument, Tensor):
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
        for (kind, name), argument in zip(self.formals, arguments, strict=False):
            if isinstance(argument, torch.dtype):
                argument = torch.empty(0, dtype=argument)
            elif not kind.startswith("Tensor") or (argument is None and kind.endswith("?")):
                continue
            if not isinstance(argument, Tensor) or argument.layout != torch.strided:
                found = argument.layout if isinstance(argument, Tensor) else type(argument).__name__
                raise ValueError(f"`{name}` is {found}, expected a strided tensor") from None
            try:
                _native.check(argument)
            except ValueError as error:
                raise ValueError(f"`{name}`: {error}") from None

    def _refuse_gradients(self, *_: object) -> Result:
        raise RuntimeError(f"moekit::{self.name} has no gradient, so second derivatives are not supported here")


def uncompiled(function: Function) -> Function:
    """`torch.compile` breaks its graph here, and runs `function` as it is."""
    disable: Callable[[Function], Function] = torch.compiler.disable
    return disable(function)


def like(tensor: Tensor) -> Tensor:
    """A contiguous output. Shape functions must promise strides, and a compiler may change those of inputs."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
