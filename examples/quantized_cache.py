"""Generates over each format of `QuantizedCache` in an unedited model, and measures what the quantisation costs.

    python -m examples.quantized_cache [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--tokens 128]

The unquantised model answers each prompt greedily. Every cache then reads those same answers, so that their logits
can be compared at each token. Without a GPU, nothing is compiled and the caches run as plain PyTorch.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusion_backend import hf

FORMATS = ["int8", "fp8", "int4"]
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell me a story about a lighthouse keeper.",
    "How do I bake bread?",
]
HEADERS = ["format", "mean error", "largest error", "mean KL, nats", "same top token"]


def distance(logits: Tensor, exact: Tensor) -> list[str]:
    error = (logits - exact).abs()
    divergence = (exact.softmax(-1) * (exact.log_softmax(-1) - logits.log_softmax(-1))).sum(-1)
    same = int((logits.argmax(-1) == exact.argmax(-1)).sum())
    return [
        f"{error.mean():.2g}",
        f"{error.max():.2g}",
        f"{divergence.mean():.2g}",
        f"{same} of {len(exact)}",
    ]


def answer_logits(model: Any, texts: list[tuple[Tensor, int]], format: str | None) -> Tensor:
    """The logits behind each answer's tokens. Each token is encoded on its own, so one pass equals many steps."""
    logits = []
    for tokens, prompt in texts:
        cache = format and hf.QuantizedCache(model.config, tokens.shape[1], format)
        logits.append(model(tokens, past_key_values=cache).logits[0, prompt - 1 : -1].float())
    return torch.cat(logits)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128, help="the most in one answer")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)

    def answer(question: str, **options: Any) -> tuple[Tensor, int]:
        """The prompt's tokens and the answer's, and how many are the prompt's."""
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
            device
        )
        return model.generate(**inputs, do_sample=False, **options), inputs["input_ids"].shape[1]

    texts = [answer(question, max_new_tokens=args.tokens) for question in PROMPTS]
    exact = answer_logits(model, texts, None)
    rows = [[format, *distance(answer_logits(model, texts, format), exact)] for format in FORMATS]
    print(tabulate(rows, HEADERS, disable_numparse=True))

    if on_gpu:
        hf.compile(model)
    for format in FORMATS:
        cache = hf.QuantizedCache(model.config, max_cache_len=256, format=format)
        tokens, prompt = answer(PROMPTS[0], max_new_tokens=32, past_key_values=cache)
        print(f"\n{format}: {tokenizer.decode(tokens[0, prompt:], skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
