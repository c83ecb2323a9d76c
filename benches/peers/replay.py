"""The skewed choices of a real model, as an input and a router that make them again."""

from pathlib import Path

import torch
from torch import Tensor

from common import GRANITE

TEXTS = ("prose", "code")


def replayed(text: str, dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    """The router reads the logits off the first columns of the input, as in `moekit bench`."""
    here, name = Path(__file__).resolve().parent, f"granite-layer12-{text}.u8"
    # The GPU bundle has the file beside this one.
    path = here / name if (here / name).exists() else here / "../../crates/moe-conformance/data" / name
    ids = torch.tensor(list(path.read_bytes())).view(GRANITE.tokens, GRANITE.top_k)
    x = torch.randn(GRANITE.tokens, GRANITE.hidden)
    x[:, : GRANITE.experts] = 0
    x.scatter_(1, ids, (2 - torch.arange(GRANITE.top_k) / 8).expand_as(ids))
    return x.to(device, dtype), torch.eye(GRANITE.experts, GRANITE.hidden, dtype=dtype, device=device)
