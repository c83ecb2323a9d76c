"""Random expert weights in each of the peers' formats, and their values in f32."""

import torch
from torch import Tensor

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# The inputs that share a scale, for each 4-bit format.
GROUPS = {"mxfp4": 32, "int4": 128, "int4_g32": 32}
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def randn(*size: int) -> Tensor:
    return torch.randn(size, dtype=BF16, device="cuda")


def to_fp8(matrix: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Codes, and one f32 scale for each block of `rows` by `columns`."""
    height, width = matrix.shape
    blocks = matrix.float().view(height // rows, rows, width // columns, columns)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-6) / 448
    return (blocks / scales).to(FP8).view(height, width), scales.view(height // rows, width // columns)


def from_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    rows, columns = codes.shape[0] // scales.shape[0], codes.shape[1] // scales.shape[1]
    return codes.float() * scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


class Weights:
    """One projection, [experts, outputs, inputs]. 4-bit codes are two to a byte, the even input in the low half."""

    def __init__(self, kind: str, experts: int, outputs: int, inputs: int) -> None:
        self.kind, self.shape = kind, (experts, outputs, inputs)
        if kind == "bf16":
            self.codes, self.scales = randn(*self.shape).mul_(0.02), torch.empty(0)
        elif kind == "fp8":
            pairs = [to_fp8(randn(outputs, inputs) * 0.02, 128, 128) for _ in range(experts)]
            self.codes = torch.stack([codes.view(torch.uint8) for codes, _ in pairs]).view(FP8)
            self.scales = torch.stack([scales for _, scales in pairs])
        else:
            self.codes = torch.randint(0, 256, (experts, outputs, inputs // 2), dtype=torch.uint8, device="cuda")
            size = (experts, outputs, inputs // GROUPS[kind])
            if kind == "mxfp4":
                self.scales = torch.randint(119, 122, size, dtype=torch.uint8, device="cuda")
            else:
                self.scales = (torch.rand(size, device="cuda") * 0.002 + 0.003).to(BF16)

    def dequantized(self, expert: int) -> Tensor:
        codes = self.codes[expert]
        if self.kind == "bf16":
            return codes.float()
        if self.kind == "fp8":
            return from_fp8(codes, self.scales[expert])
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        scales = self.scales[expert].float().repeat_interleave(GROUPS[self.kind], 1)
        if self.kind != "mxfp4":
            return (codes.float() - 8) * scales
        table = torch.tensor(E2M1, device="cuda")
        return torch.cat([table, -table])[codes.int()] * torch.exp2(scales - 127)
