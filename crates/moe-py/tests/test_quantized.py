"""Quantised weights as a module and as an operand, and FP8 activations."""

import copy
import io

import oracle
import pytest
import safetensors.torch
import torch
from oracle import assert_agrees, assert_near, random_ids, relative_error

import moekit
from moekit import QuantizedWeights

# The relative error of rounding normal weights to each.
FORMATS = {"fp8": 0.027, "mxfp4": 0.115, "q8_0": 0.0054, "int4": 0.1, "int4_g32": 0.08}


def quantized(format, shape=(3, 128, 128), **options):
    return QuantizedWeights.from_dense(torch.randn(shape) / shape[2] ** 0.5, format, **options)


def routed(tokens=5, hidden=128, dtype=torch.float32):
    return torch.randn(tokens, hidden, dtype=dtype), torch.rand(tokens, 2), random_ids(tokens, 3, 2)


@pytest.mark.parametrize("format", FORMATS)
def test_rounding(format, device):
    dense = torch.randn(2, 64, 128)
    weights = QuantizedWeights.from_dense(dense, format)
    assert (weights.format, weights.shape, weights.device.type) == (format, dense.shape, device.type)
    assert relative_error(weights.dequantize(), dense) == pytest.approx(FORMATS[format], rel=0.1)


def test_planes_in_their_own_dtypes():
    codes, scales = torch.randn(2, 130, 200).to(torch.float8_e4m3fn), torch.rand(2, 2, 2)
    expected = codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :130, :200]
    assert torch.equal(QuantizedWeights("fp8", codes, scales).dequantize(), expected)


@pytest.mark.parametrize(("format", "dtype"), [("fp8", torch.float32), ("int4", torch.bfloat16)])
def test_ops_follow_the_dequantised_weights(format, dtype):
    gate_up, down, (x, weights, ids) = quantized(format), quantized(format, (3, 128, 64)), routed(dtype=dtype)
    dense, sizes = (gate_up.dequantize().double(), down.dequantize().double()), torch.tensor([1, 0, 2, 1])
    assert_agrees(
        lambda x, weights, *biases: moekit.experts(
            x, weights, ids, gate_up, down, gate_up_bias=biases[0], down_bias=biases[1]
        ),
        lambda x, weights, *biases: oracle.experts(x, weights, ids, *dense, "swiglu", *biases),
        x,
        weights,
        *torch.randn(2, 3, 128),
    )
    assert_agrees(
        lambda x: moekit.grouped_matmul(x, gate_up, sizes, group_offset=1),
        lambda x: oracle.grouped_matmul(x, dense[0], sizes, 1),
        x,
    )


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_copies_moves_and_casts_keep_every_bit(device):
    on_host = QuantizedWeights.from_dense(torch.randn(2, 64, 128, device="cpu"), "fp8")
    expected, state = on_host.dequantize(), copy.deepcopy(on_host.state_dict())
    weights = copy.deepcopy(on_host).to(device, torch.bfloat16).half()
    assert (weights.repacked is not None) == (device.type == "cuda" and torch.cuda.get_device_capability()[0] == 9)
    assert all(torch.equal(tensor.cpu(), state[key]) for key, tensor in weights.state_dict().items())

    loaded, assigned = quantized("fp8", (2, 64, 128)), quantized("fp8", (2, 64, 128)).to("meta")
    address = loaded._operand().values.data_ptr()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(weights.state_dict())))
    assert loaded._operand().values.data_ptr() == address
    assigned.load_state_dict(saved_and_loaded(weights.state_dict(), map_location=device), assign=True)
    unpacked = copy.deepcopy(weights)
    unpacked.repack = False
    assert unpacked.repacked is None
    for other in (weights, loaded, assigned, unpacked, saved_and_loaded(weights, weights_only=False)):
        assert other.device.type == device.type and torch.equal(other.dequantize().cpu(), expected)
    for other in (saved_and_loaded(weights, weights_only=False, map_location="cpu"), weights.cpu()):
        assert other.repacked is None and torch.equal(other.dequantize(), expected)


def test_a_state_of_another_format_is_refused():
    planes = torch.zeros(1, 2, 16, dtype=torch.uint8), torch.ones(1, 2, 1, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="'iq4_nl'.*expected.*'q4_0'"):
        QuantizedWeights("q4_0", *planes).load_state_dict(QuantizedWeights("iq4_nl", *planes).state_dict())


def test_refusals():
    weights, (x, *routing) = quantized("q8_0", repack=False), routed()
    codes, scales = weights.planes()
    refused = {
        '`format` is "q9".*q4_k': lambda: QuantizedWeights("q9", codes, scales),
        "`scales` is torch.float32": lambda: QuantizedWeights("q8_0", codes, scales.float()),
        "`scales` has shape": lambda: QuantizedWeights("q8_0", codes, scales[:, 1:]),
        '`format` is "q4_k", expected one of fp8': lambda: quantized("q4_k"),
        "rows of 40": lambda: quantized("mxfp4", (1, 8, 40)),
        "the weight NaN": lambda: QuantizedWeights.from_dense(torch.full((1, 2, 32), torch.nan), "int4"),
        "`gate_up` has shape": lambda: moekit.experts(x, *routing, weights, weights),
        "`activations` is 'int4'": lambda: moekit.experts(x, *routing, weights, weights, activations="int4"),
        "`gate_up` is q8_0": lambda: moekit.experts(
            x, *routing, weights, weights, activation="relu", activations="fp8"
        ),
        "`weights` was not repacked": lambda: torch.ops.moekit.quantized_matmul(
            x, codes, None, "q8_0", torch.tensor([5, 0, 0]), None, None, False, None, 128, x.dtype
        ),
    }
    for words, call in refused.items():
        with pytest.raises(ValueError, match=words):
            call()


def test_a_quantised_module_compiles_to_one_graph():
    module, x = moekit.MoE(128, 64, 3, 2, shared_width=64).quantize("int4"), torch.randn(5, 128, requires_grad=True)
    results = [function(x) for function in (torch.compile(module, fullgraph=True, backend="aot_eager"), module)]
    assert torch.equal(*results)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_captured_graph_follows_a_loaded_state():
    first, second = (moekit.MoE(128, 64, 8, 2, dtype=torch.bfloat16).quantize("mxfp4") for _ in range(2))
    x, graph = torch.randn(3, 128, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = second(x)
        with torch.cuda.graph(graph):
            captured = first(x)
    first.load_state_dict(second.state_dict())
    graph.replay()
    assert torch.equal(captured, expected)


def test_only_portable_weights_are_exported():
    module, x = moekit.MoE(128, 64, 3, 2).quantize("int4"), torch.randn(5, 128)
    if module.down.repacked is not None:
        with pytest.raises(RuntimeError, match="cannot be exported"):
            torch.export.export(module, (x,))
    module.gate_up.repack = module.down.repack = False
    assert torch.equal(torch.export.export(module, (x,)).module()(x), module(x))


def in_fp8(rows):
    """Rows of at most 128 values, which share one scale."""
    scales = rows.abs().amax(-1, keepdim=True).float() / 448
    return (rows.float() / scales).to(torch.float8_e4m3fn).double() * scales


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_fp8_activations(format):
    gate_up, down = quantized(format, repack=False), quantized(format, (3, 128, 64), repack=False)
    (x, weights, ids), dense = routed(), (gate_up.dequantize().double(), down.dequantize().double())
    projected = torch.einsum("th,eoh->teo", in_fp8(x), dense[0])
    outputs = torch.einsum("tei,ehi->teh", in_fp8(oracle.activate("swiglu", projected)), dense[1])
    expected = (outputs[torch.arange(5)[:, None], ids] * weights[..., None]).sum(1)
    # Without the rounding, results are about 4% away.
    assert relative_error(moekit.experts(x, weights, ids, gate_up, down, activations="fp8"), expected) < 0.01
    product = moekit.grouped_matmul(x, gate_up, torch.tensor([0, 5, 0]), activations="fp8")
    assert relative_error(product, projected[:, 1]) < 0.002


def in_int8(rows):
    blocks = rows.float().unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scales).round().double() * scales).flatten(-2)


def test_int8_activations():
    gate_up, down = quantized("q8_0"), quantized("mxfp4", (3, 128, 64))
    (x, weights, ids), dense = routed(), (gate_up.dequantize().double(), down.dequantize().double())
    x = x.detach().float().requires_grad_()
    projected = torch.einsum("th,eoh->teo", in_int8(x.detach()), dense[0])
    outputs = torch.einsum("tei,ehi->teh", in_int8(oracle.activate("swiglu", projected)), dense[1])
    expected = (outputs[torch.arange(5)[:, None], ids] * weights[..., None]).sum(1)
    # Without the rounding, results are about 1% away.
    out, plain = (moekit.experts(x, weights, ids, gate_up, down, activations=own) for own in ("int8", None))
    assert relative_error(out, expected) < 1e-3
    assert relative_error(*(torch.autograd.grad(y.sum(), x)[0] for y in (out, plain))) < 0.02
    product = moekit.grouped_matmul(x, gate_up, torch.tensor([0, 5, 0]), activations="int8")
    assert relative_error(product, projected[:, 1]) < 1e-4
    with pytest.raises(ValueError, match="`weights` is fp8, but int8 activations"):
        moekit.grouped_matmul(x, quantized("fp8"), torch.tensor([0, 5, 0]), activations="int8")


@pytest.mark.parametrize("autocast", [False, True])
def test_fp8_training_never_sees_stale_weights(autocast, device):
    module, x = moekit.MoE(128, 64, 3, 2, activations="fp8"), torch.randn(9, 128, requires_grad=True)
    exact, gradient = moekit.MoE(128, 64, 3, 2), torch.randn(9, 128)

    def step(module):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            y = module(x)
        return y, *torch.autograd.grad(y, [x, module.gate_up, module.down], gradient.to(y.dtype))

    for _ in range(2):
        exact.load_state_dict(module.state_dict())
        for actual, expected in zip(step(module), step(exact), strict=True):
            assert 0.02 < relative_error(actual, expected) < 0.09
        # This leaves no trace in a tensor's version, and neither does a fused optimiser.
        module.gate_up.data.neg_()
        module.down.data.mul_(3)


def test_a_quantised_module_is_rounded_again_or_refuses():
    module, x = moekit.MoE(128, 64, 3, 2, shared_width=64).quantize("q8_0"), torch.randn(5, 128)
    expected = module(x)
    for format in ("nonsense", "q4_k"):
        with pytest.raises(ValueError, match=f'`format` is "{format}", expected one of fp8'):
            module.quantize(format)
    module.quantize("fp8")
    assert {module.gate_up.format, module.down.format, module.shared_down.format} == {"fp8"}
    assert 1e-3 < relative_error(module(x), expected) < 0.08
    with pytest.raises(ValueError, match="int8 activations need another"):
        moekit.MoE(128, 64, 3, 2, activations="int8").quantize("fp8")
