import pytest
import torch
from oracle import assert_agrees, assert_near

from moekit.compat.transformer_engine import router

SCORES = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: x.exp().log1p().sqrt(),
}


def is_among_best(keys, count):
    return keys >= keys.sort(descending=True).values[..., count - 1, None]


def plain_router(logits, topk, use_pre_softmax, num_groups, group_topk, scale, name, bias):
    is_softmax_last = name == "softmax" and not use_pre_softmax
    scores = logits if is_softmax_last else SCORES[name](logits)
    keys = scores if bias is None else scores + bias
    if group_topk:
        groups = keys.unflatten(-1, (num_groups, -1))
        is_kept = is_among_best((groups * is_among_best(groups, topk // group_topk)).sum(-1), group_topk)
        keys = groups.where(is_kept[..., None], -torch.inf).flatten(-2)
    mask = is_among_best(keys, topk)
    weights = (scores.exp() if is_softmax_last else scores) * mask
    if is_softmax_last or (name != "softmax" and topk > 1):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * (scale or 1), mask


@pytest.mark.parametrize(
    ("topk", "num_groups", "group_topk"), [(1, None, None), (3, None, None), (2, 4, 2), (4, 4, 2), (6, 4, 2), (2, 1, 1)]
)
@pytest.mark.parametrize(
    ("name", "option"),
    [("softmax", False), ("softmax", True), ("sigmoid", False), ("sigmoid", True), ("sqrtsoftplus", True)],
)
def test_router(name, option, topk, num_groups, group_topk):
    """`option` is the softmax before the choice, or else a bias."""
    logits, bias = torch.randn(3, 11, 20), torch.rand(20) / 4 if option and name != "softmax" else None
    rule = topk, option and name == "softmax", num_groups, group_topk, 2.5 if option else None, name, bias
    assert torch.equal(router.fused_topk_with_score_function(logits, *rule)[1], plain_router(logits, *rule)[1])
    # The second term keeps the gradient of a lone weight of one from being only rounding errors.
    assert_agrees(
        lambda x: router.fused_topk_with_score_function(x, *rule)[0] + x / 8,
        lambda x: plain_router(x, *rule)[0] + x / 8,
        logits,
    )


def test_other_forms_of_the_map():
    logits, rule = torch.randn(9, 13).bfloat16(), (3, False, None, None, None, "sigmoid", None)
    probs, mask = router.fused_topk_with_score_function(logits, *rule)
    bits = router.fused_topk_with_score_function(logits, *rule, "bitmap_u8")[1]
    assert probs.dtype == torch.bfloat16 and bits.dtype == torch.uint8 and bits.shape == (9, 2)
    assert torch.equal((bits[..., None] >> torch.arange(8) & 1).flatten(1)[:, :13].bool(), mask)
    ids = torch.empty(9, 3, dtype=torch.int16)
    assert router.fused_topk_with_score_function(logits, *rule, topk_indices=ids)[1] is ids
    assert torch.equal(ids.sort().values.flatten().long(), mask.nonzero()[:, 1])


def balance_loss(logits, name, tokens):
    mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, 2, name)
    return router.fused_moe_aux_loss(scores, mask.sum(0), tokens, 8, 2, 0.01)


@pytest.mark.parametrize("name", SCORES)
def test_auxiliary_loss(name):
    def plain(logits):
        scores = SCORES[name](logits)
        shares = is_among_best(scores, 2).double().mean(0) / 2
        return 0.01 * 8 * shares @ (scores / scores.sum(1, keepdim=True)).mean(0)

    for tokens in (30, torch.tensor(30)):
        assert_agrees(lambda x, tokens=tokens: balance_loss(x, name, tokens), plain, torch.randn(30, 8))


def test_a_very_low_logit_has_a_gradient():
    logits = torch.tensor([[-200.0, 0, 1, 2, 3, 4, 5, 6]], requires_grad=True)
    balance_loss(logits, "sqrtsoftplus", 1).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("topk", (9, False, None, None, None, "softmax", None)),
        ("num_groups", (2, False, 3, 1, None, "softmax", None)),
        ("group_topk", (4, False, 4, 1, None, "softmax", None)),
        ("score_function", (2, False, None, None, None, "tanh", None)),
        ("expert_bias", (2, False, None, None, None, "softmax", torch.ones(8))),
        ("routing_map_format", (2, False, None, None, None, "softmax", None, "bits")),
    ],
)
def test_a_bad_rule_is_refused(name, rule):
    with pytest.raises(ValueError, match=f"`{name}`"):
        router.fused_topk_with_score_function(torch.randn(4, 8), *rule)


def test_the_router_compiles_to_one_graph():
    def route(logits):
        fused = router.fused_topk_with_score_function(logits, 4, False, 4, 2, 2.0, "sigmoid", None)[0]
        composed = router.fused_topk_with_score_function(logits, 4, False, 4, 2, 2.0, "softmax", None)[0]
        return fused + composed + balance_loss(logits, "softmax", 9)

    logits = torch.randn(9, 8, requires_grad=True)
    assert_near(torch.compile(route, fullgraph=True, backend="aot_eager")(logits), route(logits))
