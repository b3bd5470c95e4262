"""Language models' heads as people write them. Each takes hidden states, a weight and labels."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

from fusion_backend.lowerings.linear_log_softmax import tiles
from fusion_backend.patterns.linear_log_softmax import fusing
from tests.support.running import assert_gradients

NAME = "linear_log_softmax"
INVARIANT = {"fusion.batch_invariant": True}


def head_inputs(tokens=(2, 5), depth=16, words=37, dtype=torch.float32, trains=False, device="cpu"):
    x = torch.randn(*tokens, depth, device=device).to(dtype).requires_grad_(trains)
    w = (torch.randn(words, depth, device=device) * 2 / depth**0.5).to(dtype).requires_grad_(trains)
    return x, w, torch.randint(words, tokens, device=device)


def unfilled(tokens=8192, depth=2048, words=151936, dtype=torch.bfloat16, trains=False):
    """Inputs of a real size. They take no memory until something reads them."""
    x, w = (torch.empty(rows, depth, dtype=dtype, requires_grad=trains) for rows in (tokens, words))
    return x, w, torch.zeros(tokens, dtype=torch.int64)


@contextlib.contextmanager
def in_slabs(words=16):
    """Training keeps no logits, however few they are, and computes them again in the backward pass."""
    with (
        mock.patch.multiple(tiles, MOST_KEPT_BYTES=0, SLAB=words),
        mock.patch.object(fusing, "TRAINABLE", frozenset()),
    ):
        yield


@contextlib.contextmanager
def in_blocks(tokens=4):
    """Training keeps no logits, however few they are, and a scalar loss takes its gradients in the forward pass."""
    with mock.patch.multiple(tiles, MOST_KEPT_BYTES=0, BLOCK=tokens):
        yield


def assert_trains(function, *inputs, **kwargs):
    return assert_gradients(function, *inputs, patterns=[NAME], **kwargs)


def pick(rows, labels):
    return rows.gather(-1, labels.unsqueeze(-1)).squeeze(-1)


def ramp(like):
    """A positive number for each word."""
    return torch.arange(len(like), device=like.device).to(like.dtype) / len(like) + 0.5


def log_probs(x, w, y):
    return pick(F.linear(x, w).float().log_softmax(-1), y)


def less_logsumexp(x, w, y):
    logits = (x @ w.T).float()
    return pick(logits, y) - logits.logsumexp(-1)


def loss(x, w, y):
    return F.cross_entropy(F.linear(x, w).float().flatten(0, -2), y.flatten())


def padded_labels(x, w, y):
    from transformers.loss.loss_utils import ForCausalLMLoss

    return ForCausalLMLoss(F.linear(x, w), y, len(w))


def shifted_logits(x, w, y):
    logits = F.linear(x, w)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), y[..., 1:].reshape(-1))


def completion(x, w, y):
    """The last tokens at a temperature, and their entropy for the log."""
    logits = F.linear(x, w)[:, :-1][:, -3:] / 0.7
    with torch.no_grad():
        entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
    return pick(logits.log_softmax(-1), y[:, -3:]), entropy


def looped(x, w, y):
    rows = zip(F.linear(x, w), y, strict=True)
    return torch.stack([pick(F.log_softmax(logits, dim=-1), labels) for logits, labels in rows])


def looped_logsumexp(x, w, y):
    logits = F.linear(x, w).float() / 0.7
    return pick(logits, y) - torch.stack([torch.logsumexp(row, dim=-1) for row in logits])


def entropy_in_chunks(x, w, y):
    logits = F.linear(x, w)
    chunks = [chunk.log_softmax(-1) for chunk in logits.flatten(0, 1).split(4)]
    entropy = torch.cat([-(chunk.exp() * chunk).sum(-1) for chunk in chunks])
    return pick(logits[:, :-1].log_softmax(-1), y[:, 1:]), entropy


def entropy(x, w, y):
    logits = F.linear(x, w)
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def soft_cap(x, w, y):
    logits = torch.tanh(F.linear(x, w, w[:, 0]) / 3.0) * 3.0
    return pick(F.log_softmax(logits, -1, dtype=torch.float32), y)


def learned_scales(x, w, y):
    """A temperature for each token, a scale for all and a bias for each word, each with a gradient."""
    logits = F.linear(x, w).float() / (1 + x[..., :1].float().square()) * w[0, 0].float().exp() + w[:, 1]
    return pick(logits.log_softmax(-1), y)


def banned_words(x, w, y):
    logits = F.linear(x, w).masked_fill(torch.arange(len(w), device=x.device) % 2 == 1, -torch.inf)
    return pick(logits.log_softmax(-1), y // 2 * 2)


def padded_vocabulary(x, w, y):
    return pick(F.linear(x, w)[..., :30].log_softmax(-1), y % 30)


def every_argument(x, w, y, reduction="mean"):
    logits, y = F.linear(x, w).float().flatten(0, 1), y.flatten()
    labels = torch.where(y % 3 == 0, 7, y)
    return F.cross_entropy(
        logits, labels, ramp(w).float(), ignore_index=7, reduction=reduction, label_smoothing=0.2
    )


def smoothed(x, w, y):
    return F.cross_entropy(F.linear(x, w).flatten(0, -2), y.flatten(), label_smoothing=0.1)


def z_loss(x, w, y):
    logits = F.linear(x, w).float().flatten(0, 1)
    return F.cross_entropy(logits, y.flatten()) + 0.1 * logits.logsumexp(-1).square().mean()


def spelt_out(x, w, y):
    logits = F.linear(x, w).float()
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    return pick(shifted - shifted.exp().sum(-1, keepdim=True).log(), y)


def indexed(x, w, y):
    rows = F.linear(x, w).flatten(0, 1).log_softmax(-1)
    return rows[torch.arange(len(rows), device=x.device), y.flatten()]


def in_place(x, w, y):
    logits = F.linear(x, w)
    logits.div_(0.7)
    return pick(logits[:, 1:-1].log_softmax(-1), y[:, 2:])


def with_accuracy(x, w, y):
    logits = F.linear(x, w)[..., :-1, :]
    accuracy = (logits.argmax(-1) == y[..., 1:]).float().mean()
    return F.cross_entropy(logits.float().flatten(0, -2), y[..., 1:].flatten()), accuracy


def safe_entropy(x, w, y):
    logits = F.linear(x, w).float().masked_fill(torch.arange(len(w), device=x.device) % 2 == 1, -torch.inf)
    return torch.distributions.Categorical(logits=logits).entropy()


def adapted(x, w, down, up):
    """The logits of a head with a LoRA adapter, as PEFT computes them."""
    logits = F.linear(x, w)
    return (logits + F.linear(F.linear(x.to(down.dtype), down), up) * 1.5).to(logits.dtype)


SPELLINGS = {
    function.__name__: function
    for function in (
        log_probs, less_logsumexp, loss, padded_labels, shifted_logits, completion, looped, looped_logsumexp,
        entropy_in_chunks, entropy, soft_cap, learned_scales, banned_words, padded_vocabulary, every_argument,
        smoothed, z_loss, spelt_out, indexed, in_place, with_accuracy, safe_entropy,
    )
} | {
    "summed": lambda x, w, y: every_argument(x, w, y, "sum"),
    "unreduced": lambda x, w, y: every_argument(x, w, y, "none"),
    "classes_second": lambda x, w, y: F.cross_entropy(F.linear(x, w).transpose(1, 2), y, reduction="none"),
    "nll_loss": lambda x, w, y: F.nll_loss(F.linear(x, w).log_softmax(2).flatten(0, 1), y.flatten()),
    "logsumexp": lambda x, w, y: torch.einsum("bsh,vh->bsv", x, w).logsumexp(-1, keepdim=True),
    "weight_first": lambda x, w, y: (w @ x.flatten(0, 1).T).log_softmax(0).gather(0, y.view(1, -1)),
    "several_labels": lambda x, w, y: F.linear(x, w).log_softmax(-1).gather(-1, torch.stack([y, y // 2, y], -1)),
    "log_of_softmax": lambda x, w, y: pick(F.linear(x, w).softmax(-1).log(), y),
    "addmm": lambda x, w, y: F.cross_entropy(torch.addmm(w[:, 0], x[0], w.T, alpha=0.5, beta=2), y[0]),
}  # fmt: skip
