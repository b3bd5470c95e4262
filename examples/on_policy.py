"""One step of reinforcement learning on an unedited model, under Inductor and under this backend.

    python -m examples.on_policy [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--tokens 32]

It samples a left-padded batch with `generate`, scores it in a right-padded training pass, counts the
log-probabilities that differ, and takes a gradient step. Without a GPU the kernels are interpreted, so pass
small sizes and allow some minutes: --layers 1 --tokens 2
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusion_backend import hf, ops
from fusion_backend.testing import interpret

PROMPTS = [
    "The sky is",
    "Here is a short list of the things that I like:",
    "Once upon a time, a lighthouse keeper",
]


def sample(model: Any, prompts: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """`count` tokens after each prompt, and the logits that they were drawn from."""
    ids, mask = padded(prompts, "left")
    out = model.eval().generate(
        ids, attention_mask=mask, max_new_tokens=count, do_sample=True, top_k=0, eos_token_id=None,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return out.sequences[:, -count:], torch.stack(out.logits, 1)


def score(model: Any, prompts: list[Tensor], answers: Tensor) -> Tensor:
    """The logits behind each token of `answers`, from a training pass."""
    ids, mask = padded([torch.cat(pair) for pair in zip(prompts, answers, strict=True)], "right")
    logits = model.train()(ids, attention_mask=mask, use_cache=False).logits
    rows = [row[len(prompt) - 1 :][: answers.shape[1]] for row, prompt in zip(logits, prompts, strict=True)]
    return torch.stack(rows).float()  # as `generate` does


def padded(rows: list[Tensor], side: str) -> list[Tensor]:
    """The tokens and their attention mask."""
    return [
        pad_sequence(own, True, padding_side=side) for own in (rows, [torch.ones_like(row) for row in rows])
    ]


def step(model: Any, prompts: list[Tensor], count: int, log_softmax: Callable[[Tensor, int], Tensor]) -> str:
    answers, logits = sample(model, prompts, count)
    sampled, trained = (
        log_softmax(own, -1).gather(-1, answers[..., None])
        for own in (logits, score(model, prompts, answers))
    )
    reward = (answers % 2).float().mean(1)  # in place of a judge
    loss = -((reward - reward.mean())[:, None, None] * (trained - sampled).exp()).mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    return (
        f"{(sampled != trained).sum()} of {sampled.numel()} log-probabilities differ, by at most "
        f"{(sampled - trained).abs().max():.2g}. Took a step on a gradient of norm {norm:.3g}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="how many to sample after each prompt")
    parser.add_argument("--layers", type=int, help="keep only the first few")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = [torch.tensor(tokenizer.encode(text), device=device) for text in PROMPTS]

    def load() -> Any:
        torch.manual_seed(0)
        cut = {"num_hidden_layers": args.layers} if args.layers else {}
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **cut).to(device)

    model = load()
    model.forward = torch.compile(model.forward)
    print("Inductor:", step(model, prompts, args.tokens, torch.log_softmax))

    model = hf.compile(load(), options={"fusion.batch_invariant": True, "fusion.interpret": not on_gpu})
    with contextlib.nullcontext() if on_gpu else interpret():
        print("fusion:  ", step(model, prompts, args.tokens, ops.log_softmax))


if __name__ == "__main__":
    main()
