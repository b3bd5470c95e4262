"""Attention over plain tensors, as people write it. `q` is `[B, Hq, Q, D]`, and `k` and `v` are `[B, Hkv, K, D]`."""

import math

import torch
import torch.nn.functional as F

BLOCKS = {}


def block(prepare=lambda *inputs: inputs):
    """`prepare` turns the standard inputs into the function's own, outside the compiled code."""

    def register(function):
        BLOCKS[function.__name__] = function, prepare
        return function

    return register


def operands(
    queries=70, keys=None, heads=(4, 2), size=16, dtype=torch.float32, batch=2, device="cpu", width=None
):
    shapes = [
        (heads[0], queries, size),
        (heads[1], keys or queries, size),
        (heads[1], keys or queries, width or size),
    ]
    return [torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes]


def learned(inputs):
    """The inputs with gradients for all that are not masks."""
    return [
        t.requires_grad_(bool(t.is_floating_point() and t.min() > torch.finfo(t.dtype).min / 2))
        for t in inputs
    ]


def repeated(t, q):
    b, h, s, d = t.shape
    return t[:, :, None].expand(b, h, q.shape[1] // h, s, d).reshape(b, -1, s, d)


def scores_of(q, k):
    return q @ repeated(k, q).mT * q.shape[-1] ** -0.5


def mix(scores, v):
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ repeated(v, scores)


def distance(q, k):
    """How far back each key is from each query. The last query is at the last key."""
    keys = torch.arange(k.shape[2], device=q.device)
    return (torch.arange(q.shape[2], device=q.device) + k.shape[2] - q.shape[2])[:, None] - keys


def additive(allowed, dtype):
    return torch.where(allowed, torch.zeros((), dtype=dtype, device=allowed.device), torch.finfo(dtype).min)


def unpadded(k):
    """`[B, K]`: all but the first sample are padded on the left."""
    starts = torch.arange(len(k), device=k.device)[:, None] * (k.shape[2] // (len(k) + 1))
    return torch.arange(k.shape[2], device=k.device) >= starts


def padded_mask(q, k):
    return (distance(q, k) >= 0) & unpadded(k)[:, None, None]


def per_head(q, k, v):
    return q, k, v, torch.randn_like(q[0, :, 0, 0])


@block()
def full(q, k, v):
    return mix(scores_of(q, k), v)


@block()
def causal(q, k, v):
    return mix(scores_of(q, k).masked_fill(distance(q, k) < 0, -math.inf), v)


@block()
def grouped_einsum_with_tril(q, k, v):
    scores = torch.einsum("bgrqd,bgkd->bgrqk", q.unflatten(1, (k.shape[1], -1)), k) / 4
    allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
    return torch.einsum("bgrqk,bgkd->bqgrd", torch.where(allowed, scores, -math.inf).softmax(-1), v).flatten(
        2
    )


@block(per_head)
def sinks_joined_on(q, k, v, sinks, window=33):
    """As in gpt-oss."""
    scores = scores_of(q, k) + additive((distance(q, k) >= 0) & (distance(q, k) < window), q.dtype)
    joined = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(*q.shape[:3], -1)], -1)
    weights = (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1]
    return (F.dropout(weights, 0.0) @ repeated(v, q)).transpose(1, 2).contiguous()


@block(per_head)
def sinks_in_the_denominator(q, k, v, sinks):
    scores, sinks = scores_of(q, k).masked_fill(distance(q, k) < 0, -math.inf), sinks[:, None, None]
    largest = torch.maximum(scores.amax(-1, keepdim=True), sinks)
    weights = (scores - largest).exp()
    return weights @ repeated(v, q) / (weights.sum(-1, keepdim=True) + (sinks - largest).exp())


@block(per_head)
def sinks_from_the_logsumexp(q, k, v, sinks):
    scores = scores_of(q, k)
    return mix(scores, v) * torch.sigmoid(scores.logsumexp(-1) - sinks[:, None])[..., None]


@block()
def soft_cap(q, k, v, cap=2.0):
    return mix(torch.tanh(scores_of(q, k) / cap) * cap + additive(distance(q, k) >= 0, q.dtype), v)


@block(lambda q, k, v: (*per_head(q, k, v), additive(padded_mask(q, k), q.dtype)))
def soft_cap_with_padding_and_sinks(q, k, v, sinks, mask):
    scores = torch.tanh(scores_of(q, k) / 5) * 5 + mask
    joined = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(*q.shape[:3], -1)], -1)
    return joined.softmax(-1)[..., :-1] @ repeated(v, q)


@block(per_head)
def alibi(q, k, v, slopes):
    scores = scores_of(q, k) - 0.05 * slopes[:, None, None] * distance(q, k).to(q.dtype)
    return mix(scores.masked_fill(distance(q, k) < 0, -math.inf), v)


@block(
    lambda q, k, v: (q, k, v, torch.rand_like(q[0, :, :1, :1]) + 0.5, torch.randn_like(k[:, :1, None, :, 0]))
)
def a_temperature_per_head_and_a_bias_per_key(q, k, v, temperature, bias):
    return mix(scores_of(q, k) / temperature + bias, v)


@block(lambda q, k, v: (q, k, v, q.new_empty(q.shape[1], q.shape[2], k.shape[2]).normal_()))
def a_bias_of_queries_by_keys(q, k, v, bias):
    return mix((scores_of(q, k) + bias).masked_fill(distance(q, k) < 0, -math.inf), v)


@block(lambda q, k, v: (q, k, v, padded_mask(q, k)))
def sdpa_with_a_padding_mask(q, k, v, mask):
    return F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), mask)


@block(lambda q, k, v: (q, k, v, additive(padded_mask(q, k), q.dtype)))
def a_finite_mask_as_data(q, k, v, mask):
    return mix(scores_of(q, k) + mask, v)


@block(lambda q, k, v: (q, k, v, unpadded(k)))
def a_finite_fill_with_padding(q, k, v, tokens):
    allowed = (distance(q, k) >= 0) & tokens[:, None, None]
    return mix(scores_of(q, k).masked_fill(~allowed, torch.finfo(q.dtype).min), v)


@block(lambda q, k, v: (q, k, v, torch.rand(q.shape[2], k.shape[2], device=q.device) > 0.3))
def a_mask_with_holes(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@block()
def first_tokens_and_a_window(q, k, v):
    back = distance(q, k)
    allowed = (back >= 0) & ((back < 20) | (torch.arange(k.shape[2], device=q.device) < 4))
    return mix(scores_of(q, k).masked_fill(~allowed, -math.inf), v)


@block()
def with_the_logsumexp(q, k, v):
    scores = scores_of(q, k).masked_fill(distance(q, k) < 0, -math.inf)
    total = scores.logsumexp(-1)
    return mix(scores, v).transpose(1, 2).contiguous(), total


@block()
def with_the_logsumexp_spelt_out(q, k, v):
    scores = scores_of(q, k)
    largest = scores.amax(-1, keepdim=True)
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True)
    return (weights / total) @ repeated(v, q), (largest + total.log()).squeeze(-1)


def _compressed(q, k, v):
    allowed = torch.rand(len(q), 1, q.shape[2], 19, device=q.device) > 0.5
    bias = torch.zeros_like(allowed, dtype=q.dtype).masked_fill(~allowed, -math.inf)
    return q, k[:, :1], k.new_empty(len(k), 1, 19, k.shape[3]).normal_(), bias


@block(_compressed)
def compressed_tokens_joined_on(q, kv, compressed, bias):
    """As in DeepSeek-V4: the keys are the values."""
    mask = additive((distance(q, kv) >= 0) & (distance(q, kv) < 20), q.dtype).expand(len(q), 1, -1, -1)
    kv = torch.cat([kv, compressed], 2)
    return mix(scores_of(q, kv) + torch.cat([mask, bias], -1), kv)


@block()
def two_products(q, k, v):
    """As in latent attention."""
    half = q.shape[-1] // 2
    scores = scores_of(q[..., :half], k[..., :half]) + q[..., half:] @ k[:, :1, :, half:].mT / 3
    return mix(scores, v)


@block()
def flat_heads(q, k, v):
    bias = torch.zeros(q.shape[2], k.shape[2], dtype=q.dtype, device=q.device)
    bias = bias.masked_fill(distance(q, k) < 0, -math.inf)
    scores = torch.baddbmm(bias, (q * 0.3).flatten(0, 1), repeated(k, q).flatten(0, 1).mT)
    return torch.bmm(scores.softmax(-1), repeated(v, q).flatten(0, 1))


@block()
def multiply_and_sum(q, k, v):
    scores = (q[:, :, :, None] * repeated(k, q)[:, :, None]).sum(-1) / 4
    return (scores.softmax(-1)[..., None] * repeated(v, q)[:, :, None]).sum(-2)
