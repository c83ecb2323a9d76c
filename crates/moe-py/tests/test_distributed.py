"""DDP, FSDP2 and transformers' expert parallelism, on two processes."""

import copy
import multiprocessing
import os

import peft
import pytest
import tiny_models
import torch
import transformers
from oracle import assert_near
from torch import distributed
from torch.distributed.fsdp import fully_shard

import moekit

pytestmark = [
    pytest.mark.parametrize("device", ["cpu"], indirect=True),
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="a forked process cannot use autograd beside CUDA"),
]


def on_two_ranks(work, tmp_path):
    """Forks, because a new process would take seconds to import torch and transformers."""

    def run(rank):
        # torch's own OpenMP threads do not survive a fork.
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        work(rank)
        distributed.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("wrap", [torch.nn.parallel.DistributedDataParallel, fully_shard])
def test_data_parallel_gradients_include_the_routers_losses(wrap, format, tmp_path):
    module, batches = moekit.MoE(32, 32, 4, 2, shared_width=32, selection_bias=True), torch.randn(2, 7, 32)
    module = module.quantize(format) if format else module

    def loss(module, x):
        y, routing = module(x, return_routing=True)
        return y.square().sum() + routing.balance_loss + routing.z_loss

    def work(rank):
        single, parallel = copy.deepcopy(module), wrap(module)
        for _ in range(2):
            loss(parallel, batches[rank]).backward()
            (sum(loss(single, x) for x in batches) / 2).backward()
        for actual, expected in zip(module.parameters(), single.parameters(), strict=True):
            if expected.requires_grad:
                assert_near(whole(actual.grad), expected.grad)

    on_two_ranks(work, tmp_path)


@pytest.mark.parametrize("wrap", [torch.nn.parallel.DistributedDataParallel, fully_shard])
def test_adapters_over_quantised_experts(wrap, tmp_path):
    model, tokens = tiny_models.model("granitemoe"), tiny_models.tokens()
    moekit.hf.quantize(model, "int4")
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    moekit.hf.fuse_lora(model)

    def work(rank):
        single, own = copy.deepcopy(model), tokens[rank : rank + 1]
        parallel = wrap(model)
        parallel(own, labels=own).loss.backward()
        single(tokens, labels=tokens).loss.backward()
        pairs = [pair for pair in zip(model.parameters(), single.parameters(), strict=True) if pair[1].requires_grad]
        assert len(pairs) == 2
        for actual, expected in pairs:
            assert_near(whole(actual.grad), expected.grad)

    on_two_ranks(work, tmp_path)


def test_expert_parallelism_in_transformers(tmp_path):
    single, tokens = tiny_models.model("qwen3_moe"), tiny_models.tokens()
    single.save_pretrained(tmp_path / "model")
    config = transformers.distributed.DistributedConfig(tp_size=2, ep_size=2, tp_plan={})

    def work(_):
        parallel = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", distributed_config=config, experts_implementation="moekit"
        )
        assert parallel.model.layers[0].mlp.experts.down_proj.to_local().shape[0] == 2
        assert set(moekit.hf.patch(parallel).values()) == {"fused"}
        with torch.no_grad():
            assert_near(parallel(tokens).logits, single(tokens).logits)
        for model in (single, parallel):
            model.train()(tokens, labels=tokens).loss.backward()
        for actual, expected in zip(parallel.parameters(), single.parameters(), strict=True):
            assert_near(whole(actual.grad), expected.grad)

    on_two_ranks(work, tmp_path)
