"""A program written against the release must keep working. Add lines to released_signatures.txt, and change none."""

import functools
import inspect
import sys
from pathlib import Path

import pytest
import torch

import moekit

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)

# Each line is a name under `moekit`, with its parameters.
LINES = Path(__file__).with_name("released_signatures.txt").read_text().splitlines()
RELEASED = {path: eval(f"lambda {rest[:-1]}: ...") for path, rest in (line.split("(", 1) for line in LINES)}


def incompatibilities(released, current):
    """The parameters that could make a call which was valid fail, or mean something else."""
    old, new = (inspect.signature(function).parameters for function in (released, current))
    for position, (name, parameter) in enumerate(old.items()):
        if name not in new or new[name].kind not in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD):
            yield name
        elif parameter.kind != parameter.KEYWORD_ONLY and list(new).index(name) != position:
            yield name
        elif parameter.default is not parameter.empty and new[name].default != parameter.default:
            yield name
    for name, parameter in new.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in old and parameter.default is parameter.empty and not is_variadic:
            yield name


@pytest.mark.parametrize("path", RELEASED)
def test_signature(path):
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, moekit)
    assert list(incompatibilities(RELEASED[path], getattr(owner, name))) == []
    if inspect.ismodule(owner):
        assert name in owner.__all__ and sys.modules[".".join(["moekit", *owners])] is owner


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda x, k=1, more=0, *, scale=2, other=0: ..., True),
        (lambda x=0, k=1, scale=2: ..., True),
        (lambda x, k=1: ..., False),
        (lambda y, k=1, *, scale=2: ..., False),
        (lambda x, more=0, k=1, *, scale=2: ..., False),
        (lambda x, k=3, *, scale=2: ..., False),
        (lambda x, k, *, scale=2: ..., False),
        (lambda x, *, k=1, scale=2: ..., False),
        (lambda x, /, k=1, *, scale=2: ..., False),
        (lambda x, k=1, *, scale=2, required: ..., False),
    ],
)
def test_the_comparison_can_fail(changed, is_compatible):
    assert any(incompatibilities(lambda x, k=1, *, scale=2: ..., changed)) != is_compatible


def test_attributes():
    assert {"compat", "hf"} <= set(moekit.__all__) and isinstance(moekit.__version__, str)
    assert {"megablocks", "megablox", "transformer_engine", "xformers"} <= set(moekit.compat.__all__)
    module = moekit.MoE(16, 8, 4, 2)
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    assert shapes == {"router": (4, 16), "gate_up": (4, 16, 16), "down": (4, 16, 8)}
    settings = module.top_k, module.activation, module.score, module.renormalize, module.scale
    assert settings == (2, "swiglu", "softmax", False, 1.0)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_sparse_tensor_that_the_release_saved(weights_only):
    loaded = torch.load(Path(__file__).with_name("released_sparse.pt"), weights_only=weights_only)
    assert loaded.to_dense().tolist() == [[[1, 0], [2, 3]]]
