"""Quantised weights as a module, and any weights as the operand of an op."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _native
from ._arguments import expect_axes

# The formats that rows in FP8 can be multiplied by.
FP8_FORMATS = ("fp8", "mxfp4")
_PLANES = ("codes", "scales")


class Operand(NamedTuple):
    """Dense weights have only `values`, and repacked ones have no `scales`. Quantised data is [E, outputs, bytes]."""

    values: Tensor
    scales: Tensor | None = None
    format: str | None = None


class QuantizedWeights(nn.Module):
    """Frozen matrices [E, outputs, inputs] that stay quantised, for `moekit.experts` and `moekit.grouped_matmul`.

    `format` names one of moekit's formats, such as "fp8", "mxfp4", "int4" or "q4_k". `codes` and `scales` are
    [E, rows, ...], in that format's dtypes or as bytes. A cast of the module leaves them as they are.

    With `repack`, a GPU that has a faster layout holds the weights in that alone, and the host keeps the codes and the
    scales. Those are what `state_dict`, `to` and pickling use. FP8 activations need `repack=False`.
    """

    # They are parameters because DDP would send buffers to every rank at each step.
    codes: Tensor | None
    scales: Tensor | None
    repacked: Tensor | None

    def __init__(self, format: str, codes: Tensor, scales: Tensor, *, repack: bool = True) -> None:
        super().__init__()
        expect_axes(3, codes=codes, scales=scales)
        self.format, self._repack = format, repack
        planes = []
        for name, plane, own in zip(_PLANES, (codes, scales), _native.plane_dtypes(format), strict=True):
            if plane.dtype not in (torch.uint8, getattr(torch, own)):
                raise ValueError(f"`{name}` is {plane.dtype}, but those of {format} are {own}")
            planes.append(_aligned(plane.detach().contiguous().view(torch.uint8)))
        self.shape = torch.Size(_native.describe_planes(planes[0], planes[1], format)[0])
        self._host_planes: tuple[Tensor, Tensor] | None = None
        self._hold(planes[0], planes[1])

    @classmethod
    def from_dense(cls, weights: Tensor, format: str, *, repack: bool = True) -> "QuantizedWeights":
        """Rounds `weights` [E, outputs, inputs] to the nearest values of `format`, on the host.

        That is "fp8", "mxfp4", "q8_0", "int4" or "int4_g32". "int4" gives "int4_g32" if 128 does not divide the inputs.
        """
        expect_axes(3, weights=weights)
        return cls(*_native.quantize(weights.detach().cpu(), format), repack=repack).to(weights.device)

    @property
    def device(self) -> torch.device:
        return self._operand().values.device

    @property
    def repack(self) -> bool:
        """Whether a GPU may hold the weights in a layout of its own. It can be changed."""
        return self._repack

    @repack.setter
    def repack(self, repack: bool) -> None:
        if repack != self._repack:
            self._repack = repack
            self._move(lambda plane: plane.to(self.device))

    def planes(self) -> tuple[Tensor, Tensor]:
        """The codes and the scales, as bytes. Those of repacked weights are on the host."""
        if self._host_planes is not None:
            return self._host_planes
        assert self.codes is not None and self.scales is not None
        return self.codes.detach(), self.scales.detach()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that the weights stand for."""
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        _native.dequantize(out, self._operand())
        return out

    def _operand(self) -> Operand:
        """What an op takes. It is not for files."""
        if self.repacked is None:
            assert self.codes is not None
            return Operand(self.codes, self.scales, self.format)
        if _is_exporting():
            raise RuntimeError("repacked weights suit only this GPU, so they cannot be exported; set `repack = False`")
        return Operand(self.repacked, None, self.format)

    def extra_repr(self) -> str:
        return f"{self.format}, shape={list(self.shape)}"

    def _hold(self, codes: Tensor, scales: Tensor, origin: tuple[Tensor, Tensor] | None = None) -> None:
        """Takes these planes, or repacks them. `origin` is what they were copied from, perhaps on the host already."""
        row_bytes = _native.describe_planes(codes, scales, self.format)[1] if self._repack and codes.is_cuda else None
        held: tuple[Tensor | None, ...] = (codes, scales, None)
        host_planes = None
        if row_bytes is not None:
            repacked = codes.new_empty((*self.shape[:2], row_bytes))
            _native.repack(repacked, codes, scales, self.format)
            codes, scales = origin or (codes, scales)
            held, host_planes = (None, None, repacked), (codes.cpu(), scales.cpu())
        self._host_planes = host_planes
        for name, tensor in zip((*_PLANES, "repacked"), held, strict=True):
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    def _move(self, move: Callable[[Tensor], Tensor]) -> None:
        codes, scales = self.planes()
        self._hold(move(codes), move(scales), None if codes.is_meta else (codes, scales))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeights":
        if fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device != self.device:
            self._move(fn)
        elif self.repacked is None:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(zip((prefix + name for name in _PLANES), self.planes(), strict=True))
        # Several formats have planes of the same shapes. This is a tensor so that safetensors can hold it.
        destination[f"{prefix}format"] = torch.tensor(list(self.format.encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + name for name in (*_PLANES, "format")]
        unexpected_keys.extend(key for key in state_dict if key.startswith(prefix) and key not in keys)
        if missing := [key for key in keys if key not in state_dict]:
            missing_keys.extend(missing)
            return
        codes, scales, name = (state_dict[key] for key in keys)
        found = (bytes(name.tolist()).decode(), *((list(plane.shape), plane.dtype) for plane in (codes, scales)))
        expected = (self.format, *((list(plane.shape), plane.dtype) for plane in self.planes()))
        if found != expected:
            error_msgs.append(f"`{prefix}` has the format, codes and scales {found}, expected {expected}")
        elif local_metadata.get("assign_to_params_buffers"):
            self._hold(_aligned(codes.contiguous()), _aligned(scales.contiguous()))
        else:
            # In place, since a captured CUDA graph holds the addresses.
            planes = self.planes()
            for plane, source in zip(planes, (codes, scales), strict=True):
                plane.copy_(source)
            if self.repacked is not None:
                _native.repack(self.repacked, planes[0].to(self.device), planes[1].to(self.device), self.format)

    def __reduce__(self) -> tuple[Any, ...]:
        # The empty tensor names the device in a way that `map_location` can change.
        return _unpickle, (self.format, *self.planes(), self._repack, torch.empty(0, device=self.device))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """It is called and not traced, since some releases of `torch.compile` trace the question as always true."""
    return torch.compiler.is_exporting()


def _unpickle(format: str, codes: Tensor, scales: Tensor, repack: bool, place: Tensor) -> QuantizedWeights:
    return QuantizedWeights(format, codes, scales, repack=repack).to(place.device)


def _aligned(plane: Tensor) -> Tensor:
    """Kernels load 16 bytes at a time, and a tensor in a mapped file may start anywhere."""
    return plane if plane.data_ptr() % 16 == 0 else plane.clone()


Weights = Tensor | QuantizedWeights


def as_operand(name: str, weights: Weights) -> Operand:
    if isinstance(weights, QuantizedWeights):
        return weights._operand()
    if not isinstance(weights, Tensor) or weights.dim() != 3:
        expect_axes(3, **{name: weights})
    return Operand(weights)


def check_activations(activations: str | None, **operands: Operand) -> None:
    """Checks the argument `activations`. The ops check the operands' formats, but cannot name `repack`."""
    if activations not in (None, "fp8", "int8"):
        raise ValueError(f'`activations` is {activations!r}, expected "fp8", "int8" or None')
    for name, operand in operands.items():
        if activations == "fp8" and operand.format in FP8_FORMATS and operand.scales is None:
            raise ValueError(f"`{name}` is repacked for 16-bit activations; set its `repack` to False for FP8 ones")


def check_format(format: str, activations: str | None) -> None:
    """Refuses to quantise to a format that such activations cannot be multiplied by."""
    if not suits(format, activations):
        wanted = 'FP8 activations need "fp8" or "mxfp4"' if activations == "fp8" else "int8 activations need another"
        raise ValueError(f"`format` is {format!r}, but {wanted}")


def in_format(weights: Weights, format: str, dtype: torch.dtype, repack: bool) -> QuantizedWeights:
    """`weights`, rounded to `format` unless they have it. Those in another one are first decoded to `dtype`."""
    if isinstance(weights, QuantizedWeights) and weights.format == format:
        return weights
    dense = weights if isinstance(weights, Tensor) else weights.dequantize(dtype)
    return QuantizedWeights.from_dense(dense, format, repack=repack)


def suits(format: str | None, activations: str | None) -> bool:
    """Whether weights in this quantised format can be multiplied by such activations. With no format, they cannot."""
    return format in FP8_FORMATS if activations == "fp8" else activations is None or format not in (None, "fp8")
