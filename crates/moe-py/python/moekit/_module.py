"""A whole MoE block as a module."""

import torch
from torch import Tensor

from . import _native
from ._arguments import autocast
from ._experts import experts
from ._matmul import linear
from ._top_k import top_k


class MoE(torch.nn.Module):
    """A router and its experts, from [..., hidden] to the same shape. The norm and the residual are outside it.

    Its parameters are `router` [E, H], `gate_up` and `down`. `activation` is that of `moekit.experts`, and `score`,
    `renormalize` and `scale` are those of `moekit.top_k`.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        *,
        activation: str = "swiglu",
        score: str = "softmax",
        renormalize: bool = False,
        scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(hidden, width) < 1 or not 1 <= top_k <= experts:
            raise ValueError(f"`hidden` and `width` must be above 0, and `top_k` from 1 to `experts`, {experts}")
        if score not in ("softmax", "sigmoid"):
            raise ValueError(f'`score` is {score!r}, expected "softmax" or "sigmoid"')
        is_gated = _native.is_gated(activation)
        self.top_k, self.activation = top_k, activation
        self.score, self.renormalize, self.scale = score, renormalize, scale

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.router = parameter(experts, hidden)
        self.gate_up = parameter(experts, 2 * width if is_gated else width, hidden)
        self.down = parameter(experts, hidden, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does for each matrix."""
        for weights in (self.router, self.gate_up, self.down):
            bound = weights.shape[-1] ** -0.5
            torch.nn.init.uniform_(weights, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_with_routing(x)[0]

    def forward_with_routing(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also the float32 logits [T, E] and the ids [T, K], for a balance loss."""
        if x.dim() == 0 or x.shape[-1] != self.router.shape[1]:
            raise ValueError(f"`x` has shape {list(x.shape)}, expected [..., hidden = {self.router.shape[1]}]")
        tokens, router = autocast(x.reshape(-1, x.shape[-1]), self.router)
        logits = linear(tokens, router)
        weights, ids = top_k(logits, self.top_k, score=self.score, renormalize=self.renormalize, scale=self.scale)
        return (
            experts(tokens, weights, ids, self.gate_up, self.down, activation=self.activation).view(x.shape),
            logits,
            ids,
        )

    def extra_repr(self) -> str:
        count, hidden, width = self.down.shape
        return f"hidden={hidden}, width={width}, experts={count}, top_k={self.top_k}, activation={self.activation!r}"
