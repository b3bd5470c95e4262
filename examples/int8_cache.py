"""Generates with an int8 cache in an unmodified model, and measures what the quantisation costs.

    python examples/int8_cache.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--tokens 48]

Without a GPU, `generate` runs the cache as plain PyTorch, and one fused step runs in the interpreter.
"""

from __future__ import annotations

import argparse
import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, StaticCache

import fusion_backend
from fusion_backend.hf import Int8Cache


def decode_logits(model: Any, cache: Any, tokens: torch.Tensor, prompt: int) -> torch.Tensor:
    """The logits at each step of decoding `tokens`, so that two caches see the same text."""
    model(tokens[:, :prompt], past_key_values=cache)
    steps = [model(token, past_key_values=cache).logits[0, 0] for token in tokens[:, prompt:].split(1, 1)]
    return torch.stack(steps).float()


def distance(logits: torch.Tensor, exact: torch.Tensor) -> str:
    error = (logits - exact).abs()
    divergence = (exact.softmax(-1) * (exact.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean()
    same = int((logits.argmax(-1) == exact.argmax(-1)).sum())
    return (
        f"mean {error.mean():.3g}, largest {error.max():.3g}, KL {divergence:.2g} nats, "
        f"the same top token in {same} of {len(exact)} steps"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    prompt = inputs["input_ids"].shape[1]
    capacity = prompt + args.tokens + 1

    cache = Int8Cache(model.config, capacity)
    compiling = {"compile_config": CompileConfig(backend="fusion")} if on_gpu else {}
    tokens = model.generate(
        **inputs, past_key_values=cache, max_new_tokens=args.tokens, do_sample=False, **compiling
    )
    print(tokenizer.decode(tokens[0, prompt:], skip_special_tokens=True), end="\n\n")

    cache.reset()
    exact = decode_logits(model, StaticCache(model.config, capacity), tokens, prompt)
    print(
        "Logits, int8 cache against unquantised:",
        distance(decode_logits(model, cache, tokens, prompt), exact),
    )

    unfused = model(tokens[:, -1:], past_key_values=copy.deepcopy(cache)).logits[0].float()
    explain = fusion_backend.explain(model, fullgraph=True, options={"fusion.interpret": not on_gpu})
    report = explain(tokens[:, -1:], past_key_values=cache)
    print(f"Fused {len(report.matches)} of {len(cache)} layers' attention.", *report.misses, sep="\n")
    print("Logits, fused against plain PyTorch:", distance(report.output.logits[0].float(), unfused))


if __name__ == "__main__":
    main()
