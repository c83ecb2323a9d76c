"""Times `generate` with a static cache on Granite 3.1 1B, with quantised and with bf16 experts. Weights are random.

Usage: python quantized_model.py. It needs the moekit package and a GPU. Times are on the wall clock, Python included.
Each decoding step replays a CUDA graph. That stands in for `torch.compile`, which takes minutes for each variant.
"""

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers

import moekit
from whole_model import GRANITE, seconds

BATCHES, PROMPT, NEW_TOKENS, ROUNDS = (1, 16), 8, 32, 3
THEIRS, FORMATS = ("batched_mm", "grouped_mm"), ("fp8", "mxfp4", "int4")


class Replayed:
    """A model's decoding step, which is captured at its first call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.graph = model, torch.cuda.CUDAGraph()
        self.inputs: dict[str, Any] = {}

    def __call__(self, **inputs: object) -> object:
        if not self.inputs:
            self.inputs = {name: own.clone() if isinstance(own, torch.Tensor) else own for name, own in inputs.items()}
            with torch.cuda.graph(self.graph):
                self.outputs = self.model(**self.inputs)
        for name, own in inputs.items():
            if isinstance(own, torch.Tensor):
                self.inputs[name].copy_(own)
        self.graph.replay()
        return self.outputs


def generation(model: Any, batch: int) -> Callable[[], torch.Tensor]:  # noqa: ANN401
    prompt = torch.randint(model.config.vocab_size, (batch, PROMPT), device="cuda")
    cache, step = transformers.StaticCache(config=model.config, max_cache_len=PROMPT + NEW_TOKENS), Replayed(model)

    def generate(tokens: int = NEW_TOKENS, **options: object) -> torch.Tensor:
        cache.reset()
        model.get_compiled_call = lambda _: step
        options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "attention_mask": torch.ones_like(prompt)}
        result: torch.Tensor = model.generate(prompt, past_key_values=cache, do_sample=False, **options)
        return result

    expected = generate(4, disable_compile=True)
    if not torch.equal(generate(4), expected):
        raise RuntimeError("the captured step gives other tokens")
    return generate


def prepare() -> dict[tuple[str, int], Callable[[], torch.Tensor]]:
    moekit.hf.register()
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model("granitemoe", **GRANITE)
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    runs = {}
    for name in (*THEIRS, "moekit", *FORMATS):
        model = copy.deepcopy(dense)
        if name in FORMATS:
            moekit.hf.quantize(model, name)
        else:
            model.set_experts_implementation(name)
        print(f"{name}: {sum(own.nbytes for own in model.parameters()) >> 20} MiB of weights", flush=True)
        runs.update({(name, batch): generation(model, batch) for batch in BATCHES})
    return runs


def measure(runs: dict[tuple[str, int], Callable[[], torch.Tensor]]) -> None:
    for (name, batch), run in runs.items():
        taken = statistics.median(seconds(run) for _ in range(ROUNDS))
        print(f"{name:10} batch {batch:2}: {batch * NEW_TOKENS / taken:7.0f} tokens/s", flush=True)


if __name__ == "__main__":
    measure(prepare())
