"""Fine-tunes Granite 3.1 1B on a text with LoRA adapters on its experts, which moekit keeps in 4 bits.

Usage: python finetune_granite.py TEXT_FILE [--experts int4 | bf16 | peft]. It needs moekit, transformers and peft.
"peft" is the same training without moekit, to compare with.
"""

import argparse
import resource
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import moekit

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def with_adapters(model: Any, experts: str) -> Any:  # noqa: ANN401
    if experts not in ("bf16", "peft"):
        moekit.hf.quantize(model, experts)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=targets)
    )
    if experts != "peft":
        moekit.hf.fuse_lora(model)
    return model


def train(model: Any, batches: torch.Tensor, held_out: torch.Tensor) -> None:  # noqa: ANN401
    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(tokens, labels=tokens, use_cache=False).loss
        return loss

    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 2e-4, fused=True)
    with torch.no_grad():
        print(f"held-out loss before: {loss_of(held_out):.3f}")
    for step, tokens in enumerate(batches):
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    with torch.no_grad():
        print(f"held-out loss after: {loss_of(held_out):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--experts", default="int4", help='a format of `moekit.hf.quantize`, "bf16" or "peft"')
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=128, help="of each step")
    parser.add_argument("--save", type=Path, help="a folder for the adapters")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(options.text.read_text()).input_ids
    needed = (options.steps + 1) * options.tokens
    if len(tokens) < needed:
        parser.error(f"{options.text} has {len(tokens)} tokens, but these steps need {needed}")
    batches = torch.tensor(tokens[:needed], device=device).view(-1, 1, options.tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    # The dense experts never reach the GPU.
    model = with_adapters(model, options.experts).to(device)

    train(model, batches[:-1], batches[-1])
    if device == "cuda":
        print(f"peak GPU memory: {torch.cuda.max_memory_allocated() >> 20} MiB")
    else:
        print(f"peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
    if options.save:
        model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
