"""The calls of TransformerEngine 1.11, which had only index maps and took a `DType` as the second argument."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from ..._arguments import expect_axes
from .float8_tensor import DType, Float8Tensor

Function = TypeVar("Function", bound=Callable[..., object])


def permute_arguments(indices: Tensor, num_out_tokens: int = -1, max_token_num: int = -1) -> dict[str, object]:
    return {"routing_map": indices, "num_out_tokens": num_out_tokens, "max_token_num": max_token_num}


def unpermute_arguments(row_id_map: Tensor, probs: Tensor | None = None) -> dict[str, object]:
    return {"row_id_map": row_id_map, "merging_probs": probs}


def accepts_dtype(translate: Callable[..., dict[str, object]]) -> Callable[[Function], Function]:
    """Lets a function take that form too. `translate` gives today's names to the arguments after the dtype."""

    def decorate(function: Function) -> Function:
        def with_dtype(inp: Tensor, dtype: DType, *args: object, **kwargs: object) -> object:
            expect_axes(2, inp=inp)
            stored = inp._fp8_dtype.value if isinstance(inp, Float8Tensor) else inp.dtype
            if not isinstance(dtype, DType) or dtype.value != stored:
                raise ValueError(f"`dtype` is {dtype}, but `inp` holds {stored}")
            return function(inp, map_type="index", **translate(*args, **kwargs))

        @functools.wraps(function)
        def either_form(*args: Any, **kwargs: Any) -> object:  # noqa: ANN401
            has_dtype = "dtype" in kwargs or (len(args) > 1 and isinstance(args[1], DType))
            return with_dtype(*args, **kwargs) if has_dtype else function(*args, **kwargs)

        return cast(Function, either_form)

    return decorate
