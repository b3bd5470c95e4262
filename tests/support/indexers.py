"""Indexers as people write them. Each takes `q[b, s, h, d]`, `k[b, t, d]` and `w[b, s, h]`."""

import torch
import torch.nn.functional as F


def inputs(batch=2, queries=5, keys=70, heads=4, width=16, dtype=torch.bfloat16, device="cpu", trains=False):
    shapes = (batch, queries, heads, width), (batch, keys, width), (batch, queries, heads)
    return [torch.randn(shape, device=device).to(dtype).requires_grad_(trains) for shape in shapes]


def head_scores(q, k):
    return q.float() @ k.mT.float().unsqueeze(1)


def by_matmul(q, k, w):
    """DeepSeek V3.2 and GLM-5."""
    return (w.float().unsqueeze(-2) @ F.relu(head_scores(q, k) * 0.25)).squeeze(-2)


def by_sum(q, k, w):
    """DeepSeek V4."""
    return (F.relu(head_scores(q, k)) * 0.25 * (w.float() * 0.5).unsqueeze(-1)).sum(dim=2)


def future(q, k):
    return torch.arange(q.shape[1], device=q.device)[:, None] < torch.arange(k.shape[1], device=q.device)


def causal(q, k, w):
    return by_matmul(q, k, w).masked_fill(future(q, k), float("-inf"))


def masked(q, k, w, mask):
    return by_matmul(q, k, w).masked_fill(~mask, -1e4)


SPELLINGS = {
    "matmul": by_matmul,
    "sum": by_sum,
    "causal": causal,
    "einsum": lambda q, k, w: torch.einsum("bsht,bsh->bst", torch.einsum("bshd,btd->bsht", q, k).relu(), w),
    "heads_last": lambda q, k, w: (torch.einsum("bshd,btd->bsth", q, k).relu() * w[:, :, None]).sum(-1),
    "heads_first": lambda q, k, w: (q.transpose(1, 2) @ k.mT[:, None]).relu().mul(w.mT[..., None]).sum(1),
    "no_weights": lambda q, k, w: head_scores(q, k).relu().sum(2) / 4,
    "mean_of_squares": lambda q, k, w: head_scores(q, k).relu().square().mean(2),
    "additive_mask": lambda q, k, w: by_sum(q, k, w) + torch.where(future(q, k), -1e9, 0.0),
    "masked_before_the_sum": lambda q, k, w: (
        head_scores(q, k).masked_fill(future(q, k)[:, None], -1.0).sigmoid() * w[..., None]
    ).sum(2),
    "filled_from_a_tensor": lambda q, k, w: torch.where(future(q, k), k[:, None, :, 1], by_sum(q, k, w)),
    "tril": lambda q, k, w: by_sum(q, k, w).tril(3),
    "in_place": lambda q, k, w: (
        head_scores(q, k).relu_().mul_(w[..., None]).sum(2).masked_fill_(future(q, k), -5.0)
    ),
    "rounded": lambda q, k, w: causal(q, k, w).to(q.dtype),
    "keys_first": lambda q, k, w: by_sum(q, k, w).mT.contiguous(),
}
