"""Elementwise ops on sparse tensors. They run on the values, which is right if the result is zero off the pattern."""

import functools
import traceback
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from ._wrapper import Wrapper, commit, like, unsupported, values_of

# Whether an op on these arguments gives zero where all its sparse operands are zero.
Rule = Callable[[Sequence[Any], dict[str, Any]], bool]


def _all_sparse(count: int) -> Rule:
    def rule(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        named = (kwargs[name] for name in ("input", "other", "end", "tensor1", "tensor2") if name in kwargs)
        return all(isinstance(operand, Wrapper) for operand in [*args, *named][:count])

    return rule


def _is_positive_power(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    exponent = args[1] if len(args) > 1 else kwargs.get("exponent")
    return isinstance(exponent, int | float) and exponent > 0


def _clamps_around_zero(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    bounds = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
    low, high = (0 if bounds.get(name) is None else bounds[name] for name in ("min", "max"))
    return isinstance(low, int | float) and isinstance(high, int | float) and low <= 0 <= high


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("abs", "conj", "nan_to_num", "neg", "relu", "sign", "sqrt", "square", "zero"), _all_sparse(1)),
    **dict.fromkeys(("sin", "tanh", "expm1", "log1p", "round", "floor", "ceil", "trunc"), _all_sparse(1)),
    # These make a tensor with the same pattern, and fill its entries.
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"), _all_sparse(1)),
    **dict.fromkeys(("div", "truediv", "divide", "true_divide"), _all_sparse(1)),
    **dict.fromkeys(("add", "sub", "subtract", "maximum", "minimum", "lerp"), _all_sparse(2)),
    **dict.fromkeys(("addcmul", "addcdiv"), _all_sparse(3)),
    **dict.fromkeys(("mul", "multiply"), lambda *_: True),
    "pow": _is_positive_power,
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamps_around_zero),
    "clamp_max": lambda args, kwargs: _clamps_around_zero((args[0], None, *args[1:]), kwargs),
    # Only an optimiser may use these.
    **dict.fromkeys(("reciprocal", "rsqrt", "rdiv", "rsub", "gt", "lt", "eq", "setitem"), lambda *_: False),
}
_OPERATORS = {
    **{f"__{name}__": name for name in ("abs", "neg", "add", "sub", "mul", "div", "truediv", "pow", "rdiv", "rsub")},
    **{f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul", "div", "truediv", "pow")},
    "__radd__": "add",
    "__rmul__": "mul",
    "__rtruediv__": "rdiv",
    "__setitem__": "setitem_",
}
# The ops on lists of tensors that optimisers, gradient clipping and the gradient scaler use.
_LIST_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")
_LIST_OPS_OUTSIDE_STEP = ("_foreach_zero_", "_foreach_mul_", "_foreach_norm", "_amp_foreach_")


def covers(name: str) -> bool:
    return _OPERATORS.get(name, name).removesuffix("_") in _RULES or name.startswith(_LIST_PREFIXES)


def apply(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    if name.startswith(_LIST_PREFIXES):
        return _apply_to_lists(func, name, args, kwargs)
    name, operands = _OPERATORS.get(name, name), [*args, *kwargs.values()]
    first, *others = (operand for operand in operands if isinstance(operand, Wrapper))
    if not all(other.shape == first.shape and other._pattern.equals(first._pattern) for other in others):
        raise ValueError("the operands have different patterns")
    is_in_place = name.endswith("_") or kwargs.get("inplace")
    out = operands[0] if is_in_place else kwargs.get("out")
    has_dense = any(_is_dense(operand) for operand in operands)
    if (
        has_dense
        or not (out is None or isinstance(out, Wrapper))
        or not (_RULES[name.removesuffix("_")](args, kwargs) or _is_optimizer_stepping())
    ):
        raise ValueError(
            f"`{name}` would make a sparse tensor dense: it can meet only one of the same pattern, "
            "or be scaled by a number"
        )
    values = {id(operand): values_of(operand) for operand in operands if isinstance(operand, Wrapper)}
    result = func(
        *(values.get(id(value), value) for value in args),
        **{key: values.get(id(value), value) for key, value in kwargs.items()},
    )
    return like(first, result) if out is None else commit(out, values[id(out)])


def _apply_to_lists(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """A list may mix sparse and dense tensors, but those at one position of all the lists must be alike."""
    lists = [value for value in args if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor)]
    if not (name.startswith(_LIST_OPS_OUTSIDE_STEP) or _is_optimizer_stepping()):
        raise unsupported(next(type(x) for tensors in lists for x in tensors if isinstance(x, Wrapper)), name)
    for column in zip(*lists, strict=False):
        patterns = [x._pattern for x in column if isinstance(x, Wrapper)]
        if patterns and (any(map(_is_dense, column)) or not all(map(patterns[0].equals, patterns))):
            raise ValueError("the operands have different patterns")

    def unwrap(value: object) -> object:
        if isinstance(value, list | tuple):
            return [unwrap(item) for item in value]
        return values_of(value) if isinstance(value, Wrapper) else value

    unwrapped: list[Any] = [unwrap(value) for value in args]
    results = func(*unwrapped, **kwargs)
    if name.endswith("_"):
        for x, values in zip(args[0], unwrapped[0], strict=True):
            if isinstance(x, Wrapper):
                commit(x, values)
        return None if results is None else lists[0]
    return tuple(
        like(x, result) if isinstance(x, Wrapper) and result.dim() else result
        for x, result in zip(lists[0], results, strict=True)
    )


def _is_dense(operand: object) -> bool:
    """A tensor or an array with no axes counts as a number."""
    return not isinstance(operand, Wrapper) and getattr(operand, "ndim", 0) > 0


def _is_optimizer_stepping() -> bool:
    """To an optimiser only the entries exist, so Adam may add its epsilon to them, although `x + 1` is refused.

    torch has no flag for this, and its step hooks are global and are not called after an exception.
    """
    if torch.is_grad_enabled():
        return False
    callees: set[CodeType] = set()
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
            # The closure runs the model, where the zeros count.
            return _code_of(frame.f_locals.get("closure")) not in callees
        callees.add(frame.f_code)
    return False


def _code_of(function: object) -> CodeType | None:
    """The code that runs when a function, a method, a partial or a callable object is called."""
    while isinstance(function, functools.partial):
        function = function.func
    code: CodeType | None = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code
