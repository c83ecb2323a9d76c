"""The options of `moekit.MoE`, its routing, and autocast."""

import pickle

import oracle
import pytest
import torch
from oracle import assert_near

import moekit


def plain_forward(module, x):
    """In float64, for a sigmoid router with two groups of three experts, of which it keeps one."""
    own = {name: tensor.double() for name, tensor in module.named_parameters()}
    x, logits = x.double(), x.double() @ own["router"].T + own["router_bias"]
    choice = (logits.sigmoid() + module.selection_bias).view(-1, 2, 3)
    is_kept = choice.amax(2, keepdim=True) == choice.amax((1, 2), keepdim=True)
    ids = choice.masked_fill(~is_kept, -torch.inf).flatten(1).topk(2).indices
    weights = logits.sigmoid().gather(1, ids)
    weights = 2.5 * weights / weights.sum(1, keepdim=True)
    chosen = torch.nn.functional.one_hot(ids.flatten(), 6)
    admitted = ids.masked_fill(((chosen.cumsum(0) * chosen).sum(1) > int(0.8 * ids.numel() / 6)).view(-1, 2), -1)
    assert (admitted < 0).any()
    routed = (own["gate_up"], own["down"], "swiglu", own["gate_up_bias"], own["down_bias"])
    shared = ((x @ own["shared_gate"].T).sigmoid(), ids[:, :1] * 0, own["shared_gate_up"], own["shared_down"])
    probabilities = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)
    balance = 6 * (chosen.sum(0).double() / len(x) * probabilities.mean(0)).sum()
    y = oracle.experts(x, weights, admitted, *routed) + oracle.experts(x, *shared)
    return y, moekit.Routing(logits, ids, chosen.sum(0), balance, logits.logsumexp(1).square().mean())


def complete_module():
    router = {"score": "sigmoid", "renormalize": True, "scale": 2.5, "groups": 2, "capacity_factor": 0.8}
    parts = {"bias": True, "router_bias": True, "selection_bias": True, "shared_width": 24, "shared_gate": True}
    module = moekit.MoE(16, 8, 6, 2, **router, **parts)
    for bias in (module.router_bias, module.gate_up_bias, module.down_bias, module.selection_bias):
        bias.data.normal_(std=0.2)
    return module


def test_every_option_at_once():
    module, x, gradient = complete_module(), torch.randn(30, 16, requires_grad=True), torch.randn(30, 16)
    compiled, outcomes = torch.compile(module, fullgraph=True, backend="aot_eager"), []
    for y, routing in (plain_forward(module, x), module(x, return_routing=True), compiled(x, return_routing=True)):
        loss = (y * gradient).sum() + 20 * routing.balance_loss + routing.z_loss
        outcomes.append((y, *routing, *torch.autograd.grad(loss, [x, *module.parameters()])))
    for expected, *results in zip(*outcomes, strict=True):
        for actual in results:
            assert_near(actual, expected)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_losses_of_no_tokens_and_of_extreme_logits(score):
    module = moekit.MoE(16, 8, 4, 4, score=score, router_bias=True)
    assert [loss.item() for loss in module(torch.randn(0, 16), return_routing=True)[1][-2:]] == [0, 0]
    module.router_bias.data.fill_(-500)
    assert module(torch.randn(5, 16), return_routing=True)[1].balance_loss.item() == pytest.approx(4)


def test_the_selection_bias_stays_in_float32_and_balances_the_load(device):
    # Each device draws other numbers, and only some start out this uneven.
    with torch.device("cpu"):
        module, x = moekit.MoE(16, 8, 4, 1, score="sigmoid", selection_bias=True), torch.randn(200, 16) + 1
    module, x = module.to(device), x.to(device)
    module.selection_bias += 1.0001
    module, x = module.bfloat16(), x.bfloat16()
    assert torch.equal(module.selection_bias, torch.full((4,), 1.0001)) and module.router.dtype == torch.bfloat16
    largest = []
    for _ in range(25):
        loads = module(x, return_routing=True)[1].loads
        module.update_selection_bias(loads, rate=0.01)
        largest.append(loads.max().item())
    assert largest[0] > 90 and largest[-1] < 65


def test_autocast_saves_no_copy_of_the_experts(device):
    module, x, saved = moekit.MoE(32, 16, 4, 2), torch.randn(9, 32), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda own: own)
    with hooks, torch.autocast(device.type, torch.bfloat16):
        y = module(x)
    assert {tensor.data_ptr() for tensor in saved if tensor.dim() == 3} == {
        module.gate_up.data_ptr(),
        module.down.data_ptr(),
    }
    gradient = torch.autograd.grad(y.sum(), module.down)[0]
    rounded = module.bfloat16()(x.bfloat16())
    assert torch.equal(y, rounded) and gradient.dtype == torch.float32
    assert_near(gradient, torch.autograd.grad(rounded.sum(), module.down)[0], torch.bfloat16)


def test_the_router_can_stay_in_float32_under_autocast(device):
    module, x = moekit.MoE(32, 16, 4, 2, float32_router=True), torch.randn(9, 32)
    with torch.autocast(device.type, torch.bfloat16):
        y, routing = module(x, return_routing=True)
    assert y.dtype == torch.bfloat16
    assert_near(routing.logits, x @ module.router.T)


def test_a_module_that_the_release_pickled():
    module, x = moekit.MoE(16, 8, 4, 2), torch.randn(3, 16)
    expected, released = module(x), {"top_k", "activation", "score", "renormalize", "scale"}
    for name in {*vars(module), "selection_bias"} - set(vars(torch.nn.Module())) - released:
        delattr(module, name)
    assert torch.equal(pickle.loads(pickle.dumps(module))(x), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shared_gate": True}, "`shared_width` is None"),
        ({"shared_width": 0}, "`shared_width` is 0"),
        ({"capacity_factor": float("nan")}, "`capacity_factor` is nan"),
        ({"groups": 3}, "3 groups"),
        ({"group_score": "worst"}, "`group_score`"),
        ({"activations": "fp4"}, "`activations`"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        moekit.MoE(16, 8, 4, 2, **options)
