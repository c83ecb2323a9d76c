from collections.abc import Sequence

from torch import Tensor, dtype

class Pattern:
    def __init__(self, block: int, shape: Sequence[int], offsets: Tensor, columns: Tensor) -> None: ...

def top_k(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    score: str,
    renormalize: bool,
    scale: float,
    groups: int,
    kept_groups: int,
    group_score: str,
) -> None: ...
def top_k_backward(
    out: Tensor, gradient: Tensor, logits: Tensor, ids: Tensor, k: int, score: str, renormalize: bool, scale: float
) -> None: ...
def sort(sorted: Tensor, positions: Tensor, keys: Tensor, end_bit: int | None) -> None: ...
def histogram(out: Tensor, x: Tensor, _bins: int) -> None: ...
def cumsum(out: Tensor, x: Tensor, inclusive: bool) -> None: ...
def round_up(out: Tensor, x: Tensor, multiple: int) -> None: ...
def replicate(out: Tensor, x: Tensor, bins: Tensor, columns: int) -> None: ...
def replicate_backward(out: Tensor, gradient: Tensor, bins: Tensor) -> None: ...
def gather(
    out: Tensor,
    row_of_pair: Tensor,
    x: Tensor,
    choices: Tensor,
    bins: Tensor | None,
    sizes: Sequence[int],
    gives_map: bool,
) -> None: ...
def combine(
    out: Tensor, rows: Tensor, weights: Tensor | None, choices: Tensor, bins: Tensor | None, sizes: Sequence[int]
) -> None: ...
def combine_backward(
    of_rows: Tensor,
    of_weights: Tensor,
    gradient: Tensor,
    rows: Tensor,
    weights: Tensor,
    choices: Tensor,
    bins: Tensor | None,
    sizes: Sequence[int],
) -> None: ...
def grouped_matmul(
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    sizes: Tensor,
    bias: Tensor | None,
    existing: Tensor | None,
    offset: int | None,
    _dtype: dtype,
) -> None: ...
def weight_gradient(
    out: Tensor,
    gradient: Tensor,
    x: Tensor,
    sizes: Tensor,
    existing: Tensor | None,
    offset: int | None,
    _matrices: int,
    _dtype: dtype,
) -> None: ...
def bias_gradient(
    out: Tensor, gradient: Tensor, sizes: Tensor, offset: int | None, _matrices: int, _dtype: dtype
) -> None: ...
def linear(out: Tensor, x: Tensor, weight: Tensor) -> None: ...
def experts(out: Tensor, pre_activation: Tensor | None, arguments: tuple[object, ...]) -> None: ...
def experts_backward(
    outputs: Sequence[Tensor | None], gradient: Tensor, pre_activation: Tensor, arguments: tuple[object, ...]
) -> None: ...
def to_dense(out: Tensor, values: Tensor, pattern: Pattern) -> None: ...
def sample(out: Tensor, dense: Tensor, pattern: Pattern) -> None: ...
def masked_matmul(out: Tensor, a: Tensor, b: Tensor, pattern: Pattern) -> None: ...
def sparse_matmul(out: Tensor, values: Tensor, b: Tensor, is_transposed: bool, pattern: Pattern) -> None: ...
def softmax(out: Tensor, values: Tensor, pattern: Pattern) -> None: ...
def softmax_backward(out: Tensor, gradient: Tensor, results: Tensor, pattern: Pattern) -> None: ...
def check(tensor: Tensor, /) -> None: ...
