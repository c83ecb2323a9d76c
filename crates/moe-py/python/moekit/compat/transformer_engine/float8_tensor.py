"""A tensor of FP8 codes with one scale, which autograd takes for a tensor of a wider dtype."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private
from ..._library import Context, uncompiled

__all__ = ["DType", "Float8Tensor"]

_aten = torch.ops.aten
_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)


class DType(enum.Enum):
    """`transformer_engine_torch.DType`. Each value is torch's dtype."""

    kByte = torch.uint8
    kInt32 = torch.int32
    kFloat32 = torch.float32
    kFloat16 = torch.float16
    kBFloat16 = torch.bfloat16
    kFloat8E4M3 = torch.float8_e4m3fn
    kFloat8E5M2 = torch.float8_e5m2


class Float8Tensor(Tensor):
    """Its values are the codes in `_data`, which is uint8, times `_scale_inv`.

    Permutations, views and copies keep it in FP8. Any other op of torch gets its values in `dtype`.
    """

    _data: Tensor
    _fp8_dtype: DType
    _scale_inv: Tensor

    def __new__(
        cls,
        *,
        data: Tensor,
        fp8_dtype: DType = DType.kFloat8E4M3,
        fp8_scale_inv: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        shape: Sequence[int] | None = None,
        requires_grad: bool = False,
    ) -> "Float8Tensor":
        if data.dtype not in (torch.uint8, _format(fp8_dtype)):
            raise ValueError(f"`data` is {data.dtype}, expected torch.uint8 or {fp8_dtype.value}")
        if shape is not None and tuple(shape) != data.shape:
            raise ValueError(f"`shape` is {list(shape)}, but `data` has {list(data.shape)}")
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        x = _torch_private.make_wrapper(cls, data.shape, data, dtype=dtype, requires_grad=requires_grad, **layout)
        x._data, x._fp8_dtype = data.detach().view(torch.uint8), fp8_dtype
        x._scale_inv = _as_scale("fp8_scale_inv", fp8_scale_inv, data.device)
        return x

    def __init__(self, **_: object) -> None:
        """`__new__` has done it all."""

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Float8Tensor({self._fp8_dtype.name}, {_values(self, self.dtype)})"

    @classmethod
    @uncompiled
    def to_float8(
        cls, tensor: Tensor, *, fp8_dtype: DType = DType.kFloat8E4M3, scale: Tensor | None = None
    ) -> "Float8Tensor":
        """The codes of `tensor * scale`, which saturate. The gradient passes through unchanged."""
        x: Float8Tensor = _Quantize.apply(tensor, fp8_dtype, _as_scale("scale", scale, tensor.device))  # type: ignore[no-untyped-call]
        return x

    @uncompiled
    def from_float8(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, as an ordinary tensor."""
        values: Tensor = _Dequantize.apply(self, dtype or self.dtype)  # type: ignore[no-untyped-call]
        return values

    dequantize = from_float8

    @property
    def _codes(self) -> Tensor:
        return self._data.view(self._fp8_dtype.value)

    def _has_all_codes(self) -> bool:
        """Whether the scale may change, because it applies to no code outside this view."""
        return self._data.numel() == self._data.untyped_storage().nbytes()

    def _with(self, codes: Tensor, scale_inv: Tensor) -> "Float8Tensor":
        return Float8Tensor(data=codes, fp8_dtype=self._fp8_dtype, fp8_scale_inv=scale_inv, dtype=self.dtype)

    def _holding(self, unscaled: Tensor) -> "Float8Tensor":
        """`unscaled * _scale_inv` in this format. It overwrites `unscaled`, which is float32."""
        magnitudes = unscaled.abs().nan_to_num_(0, 0)
        growth = self._growth(magnitudes.max() if unscaled.numel() else magnitudes.sum())
        return self._with(_encode(unscaled.div_(growth), self._fp8_dtype), self._scale_inv * growth)

    def _growth(self, largest_code: Tensor) -> Tensor:
        """The least factor for the scale that lets this code fit. A power of two adds no rounding."""
        return (largest_code / torch.finfo(self._fp8_dtype.value).max).log2().ceil().clamp(min=0).exp2()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,  # noqa: ANN401
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        x, kwargs = args[0], kwargs or {}
        # In inference mode composite ops arrive whole, and some, such as `to`, would pass for views.
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        if isinstance(x, Float8Tensor) and _only_moves_codes(func, x, args, kwargs):
            data = func(x._data, *args[1:], **{name: value for name, value in kwargs.items() if name != "dtype"})
            # Views share the scale, so that they follow an op in place.
            scale_inv = x._scale_inv if func.is_view else x._scale_inv.clone()
            # A view is an inference tensor only if its base is one.
            with torch.inference_mode(x.is_inference() if func.is_view else torch.is_inference_mode_enabled()):
                return _map(lambda part: x._with(part, scale_inv), data)
        target = x if func.overloadpacket.__name__.endswith("_") else kwargs.get("out")
        is_written = any(isinstance(item, Float8Tensor) for item in (target if isinstance(target, list) else [target]))
        is_whole = isinstance(target, Float8Tensor) and target is x and target._has_all_codes()
        if is_written and (not is_whole or torch.Tag.inplace_view in func.tags):
            raise RuntimeError(f"{func} cannot write to this Float8Tensor, which has one scale; use `from_float8()`")
        result = func(*_map(_plain, args), **{name: _map(_plain, value) for name, value in kwargs.items()})
        if not is_written:
            return result
        updated = x._holding(result.float() / x._scale_inv.view(()))
        x._data.copy_(updated._data)
        x._scale_inv.copy_(updated._scale_inv)
        return x


def _only_moves_codes(func: Any, x: Float8Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:  # noqa: ANN401
    """A byte of zero is zero in both formats, so padding counts too."""
    if func is _aten._to_copy.default:
        return kwargs.get("dtype") in (None, x.dtype)
    if func is _aten.constant_pad_nd.default:
        return not any(args[2:])
    is_view = func.is_view and func is not _aten.view.dtype
    return is_view or func in (_aten.clone.default, _aten._unsafe_view.default, _aten.slice_backward.default)


def _map(function: Callable[[Any], object], value: object) -> Any:  # noqa: ANN401
    return [_map(function, item) for item in value] if isinstance(value, list | tuple) else function(value)


def _plain(value: object) -> object:
    return _values(value, value.dtype) if isinstance(value, Float8Tensor) else value


def _values(x: Float8Tensor, dtype: torch.dtype) -> Tensor:
    return x._codes.float().mul_(x._scale_inv.view(())).to(dtype)


def _format(fp8_dtype: DType) -> torch.dtype:
    if not isinstance(fp8_dtype, DType) or fp8_dtype.value not in _FORMATS:
        raise ValueError(f"`fp8_dtype` is {fp8_dtype}, expected DType.kFloat8E4M3 or DType.kFloat8E5M2")
    return fp8_dtype.value


def _encode(values: Tensor, fp8_dtype: DType) -> Tensor:
    """torch's own conversion does not saturate."""
    largest = torch.finfo(_format(fp8_dtype)).max
    return values.clamp_(-largest, largest).to(fp8_dtype.value)


def _as_scale(name: str, scale: Tensor | None, device: torch.device) -> Tensor:
    if scale is None:
        return torch.ones(1, dtype=torch.float32, device=device)
    if scale.numel() != 1:
        raise ValueError(f"`{name}` has shape {list(scale.shape)}, expected one element")
    return scale.detach().to(device, torch.float32).reshape(1)


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(_: Context, tensor: Tensor, fp8_dtype: DType, scale: Tensor) -> Float8Tensor:
        codes = _encode(tensor.float() * scale.view(()), fp8_dtype)
        return Float8Tensor(data=codes, fp8_dtype=fp8_dtype, fp8_scale_inv=1 / scale, dtype=tensor.dtype)

    @staticmethod
    def backward(_: Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.from_float8() if isinstance(gradient, Float8Tensor) else gradient, None, None


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(_: Context, x: Float8Tensor, dtype: torch.dtype) -> Tensor:
        return _values(x, dtype)

    @staticmethod
    def backward(_: Context, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
