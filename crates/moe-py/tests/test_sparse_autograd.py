"""Sparse tensors under autograd, in-place arithmetic and optimisers."""

import copy
import functools
import io

import pytest
import torch
from oracle import assert_agrees, assert_near
from torch.utils.checkpoint import checkpoint

from moekit.compat.xformers import SparseCSRTensor, masked_matmul


def operands(dense):
    *batch, rows, columns = dense.shape
    return [torch.randn(*batch, length, 16) for length in (rows, columns, columns)]


class Twice(torch.autograd.Function):
    """Takes, saves and returns a sparse tensor."""

    @staticmethod
    def forward(context, x):
        result = 2 * x
        context.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(context, gradient):
        x, result = context.saved_tensors
        assert torch.equal(2 * x, result)
        return 2 * gradient


class Densify(torch.autograd.Function):
    """Gives a dense gradient for a sparse argument."""

    @staticmethod
    def forward(_, x):
        return x.to_dense().clone()

    @staticmethod
    def backward(_, gradient):
        return gradient


def with_backward_hook(x):
    module = torch.nn.Identity()
    module.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 2,))
    return module(x)


def scaled_in_place(x):
    x *= 3
    return x.div_(2)


def reentrant(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=True)


def not_reentrant(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False)


# From scores and values to the output. Each also runs on dense scores that are zero off the pattern.
ROUTES = {
    "argument": lambda s, v: reentrant(torch.matmul, s, v),
    "result": lambda s, v: reentrant(lambda s: s * s, s) @ v,
    "chain": lambda s, v: reentrant(torch.matmul, reentrant(torch.neg, s), v),
    "nested": lambda s, v: reentrant(lambda s: reentrant(torch.neg, s) * 2, s) @ v,
    "returned as it is": lambda s, v: reentrant(lambda s: s, s) @ v,
    "used thrice": lambda s, v: reentrant(torch.matmul, s, v) + reentrant(torch.matmul, s, -v.flip(-1)) + s @ v,
    "result used twice": lambda s, v: (t := reentrant(torch.neg, s)) @ v + (t * t) @ v,
    "result unused": lambda s, v: reentrant(lambda s, v: (s * 2, s @ v), s, v)[1],
    "transposed": lambda s, v: reentrant(lambda s: s.mT, s).mT @ v,
    "not reentrant": lambda s, v: not_reentrant(torch.matmul, not_reentrant(torch.square, s), v),
    "function": lambda s, v: Twice.apply(Twice.apply(s)) @ v,
    "dense gradient": lambda s, v: (Densify.apply(s) + Twice.apply(s).to_dense() + Densify.apply(s)) @ v,
    "module hook": lambda s, v: with_backward_hook(s) @ v,
    "in place before": lambda s, v: reentrant(torch.matmul, scaled_in_place(s), v),
    "in place after": lambda s, v: reentrant(torch.matmul, scaled_in_place(reentrant(torch.neg, s)), v),
    "copied": lambda s, v: reentrant(torch.matmul, torch.zeros_like(s).copy_(s), v),
}


@pytest.mark.parametrize("route", ROUTES)
def test_gradients_arrive(pair, route):
    sparse, dense = pair
    inputs, seed, results = operands(dense), torch.randn(*dense.shape[:-1], 16), []
    for scores in (lambda q, k: masked_matmul(q, k.mT, sparse), lambda q, k: q @ k.mT * (dense != 0)):
        q, k, v = (tensor.clone().requires_grad_() for tensor in inputs)
        out = ROUTES[route](scores(q, k), v)
        out.backward(seed)
        results.append((out, q.grad, k.grad, v.grad))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_leaf_accumulates_through_checkpoints(pair):
    sparse, dense = pair
    v = operands(dense)[2]
    sparse.requires_grad_()
    with torch.autograd.detect_anomaly():
        for _ in range(2):
            reentrant(torch.matmul, sparse, v).sum().backward()
    assert sparse.is_leaf and sparse.grad_fn is None
    assert_near(sparse.grad.to_dense(), 2 * v.sum(-1).unsqueeze(-2) * (dense != 0))
    assert torch.equal(sparse.grad.values(), sparse.values().grad)


@pytest.mark.parametrize("make", [lambda x: 2 * x, Twice.apply])
def test_the_autograd_interface(pair, make):
    sparse, dense = pair
    seed, seen = torch.randn_like(dense), []
    expected = seed * (dense != 0)
    inner = make(sparse.requires_grad_())
    assert inner.requires_grad and not inner.is_leaf and inner.grad_fn is not None
    loss = (Twice.apply(inner).to_dense() * seed).sum() + (inner.to_dense() * seed).sum()
    for found, factor in zip(torch.autograd.grad(loss, [inner, sparse], retain_graph=True), (3, 6), strict=True):
        assert_near(found.to_dense(), factor * expected)
    for given in (seed, torch.ones_like(sparse)):
        (found,) = torch.autograd.grad(inner, sparse, given, retain_graph=True)
        assert_near(found.to_dense(), 2 * given.to_dense() * (dense != 0))

    inner.retain_grad()
    inner.register_hook(lambda gradient: seen.append(gradient.to_dense()) or -gradient)
    loss.backward(retain_graph=True)
    assert_near(seen[0], 3 * expected)
    assert_near(inner.grad.to_dense(), -3 * expected)
    assert_near(sparse.grad.to_dense(), -6 * expected)
    sparse.grad = None
    inner.backward(seed)
    assert_near(sparse.grad.to_dense(), -2 * expected)


def test_backward_for_chosen_inputs(pair):
    sparse, _ = pair
    loss = sparse.requires_grad_().to_dense().sum()
    torch.autograd.backward(loss, inputs=[sparse], retain_graph=True)
    try:
        gradient = sparse.grad.values()
    except RuntimeError as error:
        assert torch.__version__ < "2.13" and "needs `values()`" in str(error)
        loss.backward(inputs=[sparse.values()])
        gradient = sparse.values().grad
    assert gradient.unique().tolist() == [1]


def test_values_that_were_changed_directly(pair):
    sparse, dense = pair
    v = operands(dense)[2].requires_grad_()
    sparse.values().requires_grad_()
    with pytest.raises(RuntimeError, match="would lose its gradient"):
        reentrant(torch.matmul, sparse, v)
    (sparse @ v).sum().backward()
    first = sparse.values().grad.clone()
    reentrant(torch.matmul, sparse, v).sum().backward()
    assert_near(sparse.values().grad, 2 * first)


def test_a_change_to_a_saved_tensor_is_noticed(pair):
    inner = 2 * pair[0].requires_grad_()
    out = Twice.apply(inner).to_dense().sum()
    inner *= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        pair[0].mul_(2)


def test_a_copy_of_another_pattern_keeps_its_gradient():
    def through_copy(source):
        return SparseCSRTensor.from_dense(torch.eye(4)[None]).copy_(SparseCSRTensor.from_dense(source)).to_dense()

    assert_agrees(through_copy, lambda source: source, torch.randn(1, 4, 4))


def test_training_after_inference_mode(pair):
    sparse, dense = pair
    q, k, _ = operands(dense)
    with torch.inference_mode():
        masked_matmul(q, k.mT, sparse).mT.mT.mT @ q
    assert_agrees(
        lambda q, k: masked_matmul(q, k.mT, sparse).mT.mT.mT @ q, lambda q, k: (q @ k.mT * (dense != 0)).mT @ q, q, k
    )


def test_in_place_arithmetic(pair):
    sparse, dense = pair
    values = sparse.values()
    for x in (sparse, dense):
        original = x
        x /= 2
        x *= torch.tensor(3.0)
        x += x * x
        x -= x.abs().sqrt()
        x.add_(x.clone(), alpha=0.5).neg_().clamp_(-1, 2).pow_(2)
        assert x is original
    assert sparse.values() is values
    assert_near(sparse.to_dense(), dense)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.add_(1),
        lambda x: x.__isub__(torch.tensor(1.0)),
        lambda x: x.add_(x.to_dense()),
        lambda x: x.to_dense().mul_(x),
        lambda x: x.clamp_(min=1),
        lambda x: x.pow_(0),
        lambda x: 1 / x,
        lambda x: torch.div(torch.tensor(1.0), x),
        lambda x: 1 - x,
    ],
)
def test_arithmetic_that_would_fill_the_zeros_is_refused(pair, op):
    sparse, dense = pair
    with torch.no_grad(), pytest.raises(ValueError, match="dense"):
        op(sparse)
    assert torch.equal(sparse.to_dense(), dense)


OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "foreach": True}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("Adam", {"foreach": True}),
    ("AdamW", {"fused": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    *((name, {}) for name in ("AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop")),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_an_optimizer_moves_the_entries_as_it_would_the_values(pair, name, options):
    sparse, _ = pair
    target, runs = torch.randn_like(sparse.values()), []
    for parameter in (torch.nn.Parameter(sparse.clone()), torch.nn.Parameter(sparse.values().clone())):
        optimizer = getattr(torch.optim, name)([parameter], lr=0.05, **options)
        values = parameter.values() if type(parameter) is type(sparse) else parameter
        for step in range(7):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            (values - target).square().sum().backward()
            torch.nn.utils.clip_grad_value_([parameter], 2.0)
            torch.nn.utils.clip_grad_norm_([parameter], 5.0)
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        runs.append(values)
    assert not torch.equal(runs[0], sparse.values())
    assert_near(*runs)


@pytest.mark.parametrize("kind", ["function", "partial", "object"])
def test_an_optimizers_closure_cannot_fill_in_the_zeros(pair, kind):
    parameter = torch.nn.Parameter(pair[0])

    def shifted():
        with torch.no_grad():
            return parameter + 1

    class Closure:
        def __call__(self):
            return shifted()

    closure = {"function": shifted, "partial": functools.partial(shifted), "object": Closure()}[kind]
    with pytest.raises(ValueError, match="dense"):
        torch.optim.SGD([parameter]).step(closure)


def test_other_ops_that_keep_the_zeros(pair):
    sparse, dense = pair
    unary = [(name,) for name in ("sin", "tanh", "expm1", "round", "floor", "ceil", "trunc")]
    scaling = [(name, 2) for name in ("multiply", "divide", "true_divide")]
    for name, *arguments in [*unary, *scaling, ("clip", -0.5, 0.5), ("clamp_min", -0.5), ("clamp_max", 0.5)]:
        assert_near(getattr(sparse.clone(), f"{name}_")(*arguments).to_dense(), getattr(dense, name)(*arguments))
    assert_near(sparse.abs().log1p().subtract(sparse).to_dense(), dense.abs().log1p() - dense)
    for name, bound in (("clamp_min", 1), ("clamp_max", -1)):
        with pytest.raises(ValueError, match="dense"):
            getattr(sparse, name)(bound)


def test_a_gradient_scaler(pair, device):
    sparse, dense = pair
    scaler, optimizer = torch.amp.GradScaler(device.type), torch.optim.SGD([sparse.requires_grad_()], 0.25)
    scaler.scale(sparse.to_dense().square().sum()).backward()
    scaler.step(optimizer)
    assert_near(sparse.to_dense(), dense / 2)


def test_given_values_stay_the_ones_that_are_trained():
    values = torch.ones(1, 2, requires_grad=True)
    sparse = SparseCSRTensor(torch.tensor([0, 1, 2]), torch.tensor([1, 0]), values, (1, 2, 2))
    for trained in (values, sparse):
        optimizer = torch.optim.SGD([trained], 1.0)
        optimizer.zero_grad()
        reentrant(torch.matmul, sparse, torch.ones(1, 2, 1)).sum().backward()
        optimizer.step()
    assert sparse.values() is values and values.tolist() == [[-1, -1]]


def test_a_sparse_parameter_of_a_module(pair):
    sparse, dense = pair
    module, file = torch.nn.ParameterDict({"weight": torch.nn.Parameter(sparse)}), io.BytesIO()
    module.weight.to_dense().sum().backward()
    torch.save(module.weight, file)
    file.seek(0)
    for parameter in (copy.deepcopy(module).weight, torch.load(file), module.bfloat16().weight):
        assert isinstance(parameter, torch.nn.Parameter) and parameter.is_leaf
        parameter.grad = None
        reentrant(lambda x: x.to_dense(), parameter).sum().backward()
        assert torch.equal(parameter.to_dense(), dense.to(parameter.dtype))
        assert torch.equal(parameter.grad.to_dense(), (dense != 0).to(parameter.dtype))
    assert module.weight.values().dtype == torch.bfloat16
