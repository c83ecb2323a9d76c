"""Reading a map from pairs to rows, [T, K] or [T, E], in which a pair with no row has -1."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import _permute
from . import _rows

# The most rows that are summed at once for a token of a wide map.
_SEGMENT = 64


def _invert(row_of_pair: Tensor, rows: int) -> Tensor:
    """The pair of each row. An unused row has -1."""
    places = torch.where((row_of_pair >= 0) & (row_of_pair < rows), row_of_pair, rows).flatten().long()
    pairs = torch.arange(places.shape[0], device=places.device, dtype=torch.int32)
    return pairs.new_full((rows + 1,), -1).scatter(0, places, pairs)[:rows]


def _kept_pairs(row_of_pair: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Three vectors of `rows` entries: the pairs that have a row, in order; their rows; and which entries are real."""
    is_kept = (row_of_pair >= 0).logical_and_(row_of_pair < rows)
    pairs = torch.nonzero_static(is_kept.flatten(), size=rows)[:, 0]
    is_real, pairs = pairs >= 0, pairs.clamp(min=0)
    return pairs, row_of_pair.flatten()[pairs], is_real


def _spread(values: Tensor, places: Tensor, is_real: Tensor, size: int, fill: int) -> Tensor:
    """A vector of `size` entries, with the real `values` at their `places`."""
    return values.new_full((size + 1,), fill).scatter(0, places.long().where(is_real, size), values)[:size]


def gather_values(values: Tensor, row_of_pair: Tensor, rows: int) -> Tensor:
    """Each row's own entry of `values`, which has the map's shape. An unused row gets zero."""
    pairs, places, is_real = _kept_pairs(row_of_pair, rows)
    return _spread(values.flatten().index_select(0, pairs), places, is_real, rows, 0)


def combine(rows: Tensor, row_of_pair: Tensor, weights: Tensor | None, has_gaps: bool = False) -> Tensor:
    """Each token's weighted sum of its rows. Unused rows must come last, unless the rows `has_gaps`."""
    (tokens, top_k), count = row_of_pair.shape, rows.shape[0]
    pairs = tokens * top_k
    if has_gaps:
        # A routing would close the gaps, so the unused rows go to spare tokens, whose sums are cut off.
        spare_tokens = (count + top_k - 1) // top_k
        listed = _invert(row_of_pair, count)
        listed = torch.where(listed >= 0, listed, torch.arange(pairs, pairs + count, device=listed.device))
        listed = pad(listed, (0, pairs + spare_tokens * top_k - count), value=-1)
        weights = None if weights is None else pad(weights, (0, 0, 0, spare_tokens))
    else:
        listed = _invert(row_of_pair, pairs)
    # The rows are in the order listed, as if all were one expert's.
    routing = _permute.routing(listed, listed.new_full((1,), min(count, listed.shape[0])), 1, top_k, count)
    out = _rows.combine(rows, weights, routing)
    return out[:tokens] if has_gaps else out


def combine_by_mask(rows: Tensor, row_of_pair: Tensor, weights: Tensor | None, pad_offsets: Tensor | None) -> Tensor:
    """`combine` for a map [T, E]. The rows of expert `e` lie `pad_offsets[e]` further on than the map says."""
    (tokens, experts), count, has_gaps = row_of_pair.shape, rows.shape[0], pad_offsets is not None
    # A routing takes about 20 bytes for each entry of its map. Up to here that is no more than the segments would take.
    if tokens == 0 or experts <= 2 * _SEGMENT + rows.shape[1] * rows.element_size() // 20:
        if pad_offsets is not None:
            row_of_pair = torch.where(row_of_pair >= 0, row_of_pair + pad_offsets, -1)
        return combine(rows, row_of_pair, weights, has_gaps)

    # A map [T, K] would be small, but only a read-back could tell the most pairs that a token has. So each token's
    # pairs are cut into segments, whose number has a bound. One combine sums each segment, and a second sums each
    # token's segments, which for nearly every token is a copy.
    pairs, places, is_real = _kept_pairs(row_of_pair, count)
    if pad_offsets is not None:
        places = places + pad_offsets[pairs % experts]
    token_of_pair = (pairs // experts).where(is_real, tokens)
    ranks = torch.arange(count, device=pairs.device) - torch.searchsorted(token_of_pair, token_of_pair)
    segment_of_pair = (ranks % _SEGMENT == 0).cumsum(0) - 1
    per_token = (experts + _SEGMENT - 1) // _SEGMENT
    segments = min(tokens + count // _SEGMENT, tokens * per_token)

    def in_segments(values: Tensor, fill: int) -> Tensor:
        slots = segment_of_pair * _SEGMENT + ranks % _SEGMENT
        return _spread(values, slots, is_real, segments * _SEGMENT, fill).view(segments, _SEGMENT)

    weights = None if weights is None else in_segments(weights.flatten().index_select(0, pairs), 0)
    sums = combine(rows, in_segments(places, -1), weights, has_gaps)
    segment_map = _spread(
        segment_of_pair, token_of_pair * per_token + ranks // _SEGMENT, is_real, tokens * per_token, -1
    )
    return combine(sums, segment_map.view(tokens, per_token), None)
