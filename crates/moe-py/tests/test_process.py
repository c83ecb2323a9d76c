"""Forks, exceptions that pass through the native module, and a torch that lacks private names."""

import os
import subprocess
import sys

import pytest
import torch

import moekit

on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)
on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def run_script(source):
    subprocess.run([sys.executable, "-c", source], check=True, timeout=600, env=os.environ | {"RAYON_NUM_THREADS": "3"})


FORKS = """
import os, signal, torch, moekit

# torch's own OpenMP threads do not survive a fork.
torch.set_num_threads(1)
layer, x = moekit.MoE(64, 32, 8, 2), torch.randn(300, 64)
sparse = torch.randn(1, 300, 300).tril()

def compute(_=None):
    with torch.no_grad():
        return layer(x) + moekit.compat.xformers.SparseCSRTensor.from_dense(sparse) @ x[None]

def check_in_children(generations):
    if generations and (child := os.fork()) == 0:
        signal.alarm(200)
        assert torch.equal(compute(), expected)
        check_in_children(generations - 1)
        os._exit(0)
    assert generations == 0 or os.waitpid(child, 0)[1] == 0

expected = compute()
check_in_children(2)
loader = torch.utils.data.DataLoader(
    [0, 1], num_workers=2, collate_fn=compute, multiprocessing_context="fork", timeout=200
)
assert [torch.equal(batch, expected) for batch in loader] == [True, True]
assert torch.equal(compute(), expected)
"""


@on_cpu
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forked_children_and_loader_workers_compute():
    run_script(FORKS)


WITHOUT_PRIVATE_NAMES = """
import importlib.util, pathlib, sys, types
import torch, torch.utils.flop_counter

# torch needs these names itself, so they are hidden only while moekit looks for them.
names = ["_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_get_tracing_state", "_is_fwd_grad_enabled"]
places = [*((torch._C, name) for name in names), (torch._C._autograd, "_profiler_enabled"), (torch, "_assert_async")]
path = pathlib.Path(importlib.util.find_spec("moekit").origin).with_name("_torch_private.py")
spec = importlib.util.spec_from_file_location("moekit._torch_private", path)
private = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
originals = [vars(owner).pop(name) for owner, name in places]
spec.loader.exec_module(private)
for (owner, name), original in zip(places, originals):
    setattr(owner, name, original)
private.forward_ad = types.SimpleNamespace(unpack_dual=torch.autograd.forward_ad.unpack_dual)

import moekit, pytest
assert private.is_observed()
layer, x = moekit.MoE(16, 8, 4, 2), torch.randn(5, 16)
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    layer(x).sum().backward()
assert counter.get_total_flops() > 0 and layer.down.grad.any()
with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
    layer(torch.autograd.forward_ad.make_dual(x, x))
with pytest.raises(RuntimeError, match="an id of 1024"):
    moekit.compat.transformer_engine.moe_permute(x, torch.full((5, 1), 1024), map_type="index")
"""


@on_cpu
def test_private_names_have_substitutes():
    run_script(WITHOUT_PRIVATE_NAMES)


def experts_call():
    x, weights, ids = torch.ones(64, 64), torch.ones(64, 1), torch.zeros(64, 1, dtype=torch.int32)
    matrices = torch.ones(2, 64, 64)
    return lambda: moekit.experts(x, weights, ids, matrices, matrices, activation="relu")


def test_an_interrupt_while_arguments_are_read():
    class Interrupt(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.data_ptr and args[0].dim() == 3:
                raise KeyboardInterrupt
            return func(*args, **kwargs or {})

    call = experts_call()
    with Interrupt(), pytest.raises(KeyboardInterrupt):
        call()


@on_cuda
@pytest.mark.parametrize("callback", ["allocate", "current_stream"])
@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_callback_raises_its_own_exception(monkeypatch, callback, kind):
    from moekit import _cuda

    call, exception = experts_call(), kind("from the callback")

    def fail(*_):
        raise exception

    with monkeypatch.context() as patch, pytest.raises(kind) as caught:
        patch.setattr(_cuda, callback, fail)
        call()
    assert caught.value is exception
    assert call().unique().tolist() == [64 * 64]


@on_cuda
def test_scratch_that_does_not_fit_is_out_of_memory():
    """torch may take 256 MiB more. The output fits in that, and the hidden activations, 1 GiB, do not."""
    size = 1 << 14
    x, gate_up, down = torch.ones(size, 8), torch.ones(1, size, 8), torch.ones(1, 8, size)
    weights, ids = torch.ones(size, 1), torch.zeros(size, 1, dtype=torch.int32)
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (256 << 20)) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
            moekit.experts(x, weights, ids, gate_up, down, activation="relu")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert experts_call()().unique().tolist() == [64 * 64]
