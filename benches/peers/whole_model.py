"""Times Granite 3.1 1B under transformers, with `grouped_mm` and with moekit as its experts. Weights are random.

Usage: python whole_model.py [cpu | cuda]. It needs the moekit package. Times are on the wall clock, Python included.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import moekit

TOKENS, NEW_TOKENS, ROUNDS = 512, 16, 9
GRANITE = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main(device: str) -> None:
    moekit.hf.register()
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model("granitemoe", **GRANITE)
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (1, TOKENS))

    @torch.no_grad()
    def prefill() -> None:
        model(tokens, logits_to_keep=1)

    @torch.no_grad()
    def decode() -> None:
        model.generate(tokens[:, :1], min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)

    def train() -> None:
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    for work, count in ((prefill, TOKENS), (decode, NEW_TOKENS), (train, TOKENS)):
        times: dict[str, list[float]] = {"grouped_mm": [], "moekit": []}
        # In turn, so that a change in the machine's speed hits both. The first round warms up.
        for _ in range(ROUNDS + 1):
            for name, taken in times.items():
                model.set_experts_implementation(name)
                taken.append(seconds(work))
        rates = (f"{name} {count / statistics.median(taken[1:]):.1f}" for name, taken in times.items())
        print(f"{work.__name__:8} tokens/s: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu")
