"""Decoding over a quantised cache, as people write it."""

import math

import torch
import torch.nn.functional as F

from tests.support.attention.caches import poisoned

SPELLINGS = {}


def spelling(prepare=lambda *inputs: inputs):
    """`prepare` turns the standard inputs into the function's own, outside the compiled code."""

    def register(function):
        SPELLINGS[function.__name__] = function, prepare
        return function

    return register


def live(k, used):
    return torch.arange(k.shape[1], device=k.device) < used[:, None]


def heads_first(codes, scales, dtype):
    return (codes.float() * scales[..., None]).to(dtype).transpose(1, 2)


def sdpa(q, keys, values, mask=None, **options):
    return F.scaled_dot_product_attention(q[:, :, None], keys, values, mask, enable_gqa=True, **options)[
        :, :, 0
    ]


def grouped_scores(q, keys):
    """`[B, Hkv, group, S]` from float32 keys `[B, S, Hkv, D]`."""
    grouped = q.float().reshape(q.shape[0], keys.shape[2], -1, q.shape[-1])
    return torch.einsum("bgrd,btgd->bgrt", grouped, keys) / math.sqrt(q.shape[-1])


def grouped_mix(weights, values, q):
    return torch.einsum("bgrt,btgd->bgrd", weights, values).flatten(1, 2).to(q.dtype)


def masked_scores(q, k, ks, used, fill=-math.inf):
    return grouped_scores(q, k * ks[..., None]).masked_fill(~live(k, used)[:, None, None], fill)


@spelling()
def plain(q, k, v, ks, vs, used):
    group = q.shape[1] // k.shape[2]
    keys = (k.float() * ks[..., None]).repeat_interleave(group, dim=2)
    values = (v.float() * vs[..., None]).repeat_interleave(group, dim=2)
    scores = torch.einsum("bhd,bthd->bht", q.float(), keys) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(~live(k, used)[:, None], float("-inf")).softmax(-1)
    return torch.einsum("bht,bthd->bhd", weights, values).to(q.dtype)


@spelling()
def with_sdpa(q, k, v, ks, vs, used):
    return sdpa(q, heads_first(k, ks, q.dtype), heads_first(v, vs, q.dtype), live(k, used)[:, None, None])


@spelling(lambda q, *cache: (q, *(t.transpose(1, 2).contiguous() for t in cache[:4]), cache[4]))
def expanded_heads_and_a_bias(q, k, v, ks, vs, used):
    def shared(codes, scales):
        b, h, s, d = codes.shape
        x = codes.to(q.dtype) * scales.to(q.dtype).unsqueeze(-1)
        return x[:, :, None].expand(b, h, q.shape[1] // h, s, d).reshape(b, -1, s, d)

    bias = torch.where(torch.arange(k.shape[2], device=k.device) >= used[:, None, None, None], -math.inf, 0.0)
    scores = torch.matmul(input=q[:, :, None] * 0.2, other=shared(k, ks).mT.contiguous()) + bias
    weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
    return (weights.clone() @ shared(v, vs)).transpose(1, 2).reshape(len(q), 1, -1)


@spelling()
def scales_after_the_products(q, k, v, ks, vs, used):
    scores = ks.transpose(1, 2)[:, :, None] * grouped_scores(q, k.float())
    scores = torch.where(live(k, used)[:, None, None], scores, -torch.inf)
    return grouped_mix(scores.softmax(-1) * vs.transpose(1, 2)[:, :, None], v.float(), q)


@spelling()
def softmax_spelt_out_and_divided_last(q, k, v, ks, vs, used):
    scores = masked_scores(q, k, ks, used)
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    mixed = torch.einsum("bgrt,btgd->bgrd", weights, v * vs[..., None])
    return (mixed / (weights.sum(-1, keepdim=True) + 0.25)).to(q.dtype)


@spelling()
def negated_maximum_added(q, k, v, ks, vs, used):
    scores = masked_scores(q, k, ks, used)
    weights = (-scores.amax(-1, keepdim=True) + scores).exp()
    return grouped_mix(weights / weights.sum(-1, keepdim=True), v * vs[..., None], q)


@spelling()
def through_logsumexp(q, k, v, ks, vs, used):
    scores = masked_scores(q, k, ks, used)
    return grouped_mix((scores - scores.logsumexp(-1, keepdim=True)).exp(), v * vs[..., None], q)


@spelling()
def multiply_and_sum(q, k, v, ks, vs, used):
    keys, values = ((c * s[..., None]).repeat_interleave(2, 2) for c, s in ((k, ks), (v, vs)))
    scores = (keys * q[:, None]).sum(-1) / 6
    scores.masked_fill_(~live(k, used)[..., None], -math.inf)
    return (scores.softmax(1)[..., None] * values).sum(1)


@spelling()
def bmm_over_flat_heads(q, k, v, ks, vs, used):
    keys, values = (
        heads_first(*pair, q.dtype).repeat_interleave(2, 1).flatten(0, 1) for pair in ((k, ks), (v, vs))
    )
    bias = torch.zeros(k.shape[:2], dtype=q.dtype, device=q.device).masked_fill(~live(k, used), -math.inf)
    bias = bias.repeat_interleave(q.shape[1], 0)[:, None]
    scores = torch.baddbmm(bias, q.flatten(0, 1)[:, None], keys.mT, alpha=0.3, beta=2)
    return torch.bmm(scores.softmax(-1), values).view(q.shape)


@spelling()
def heads_tiled_not_interleaved(q, k, v, ks, vs, used):
    keys, values = (heads_first(*pair, q.dtype).repeat(1, 2, 1, 1) for pair in ((k, ks), (v, vs)))
    return sdpa(q, keys, values, live(k, used)[:, None, None], scale=0.11)


@spelling(lambda q, k, v, ks, vs, used: (q, k, v, ks[0, 0], vs[0, 0, 0], 37))
def scales_per_head_and_tensor_and_a_slice(q, k, v, ks, vs, n):
    return grouped_mix(grouped_scores(q, k[:, :n] * ks[:, None]).softmax(-1), v[:, :n].float(), q) * vs


@spelling(lambda q, k, v, ks, vs, used: (q, k, v, torch.rand_like(k[:, :1].float()) / 50, used))
def scales_per_channel(q, k, v, scales, used):
    return sdpa(
        q.float(), (k * scales).transpose(1, 2), (v * scales).transpose(1, 2), live(k, used)[:, None, None]
    )


@spelling(lambda q, k, v, ks, vs, used: (q, k, v, torch.rand_like(k[..., :4].float()) / 50, used))
def scales_per_channel_group(q, k, v, scales, used):
    keys = (k.unflatten(-1, (4, -1)) * scales[..., None]).flatten(-2).to(q.dtype).transpose(1, 2)
    values = (v * scales.repeat_interleave(v.shape[-1] // 4, -1)).to(q.dtype).transpose(1, 2)
    return sdpa(q, keys, values, live(k, used)[:, None, None])


@spelling(
    lambda q, k, v, ks, vs, used: (
        q,
        k.byte() ^ 128,
        v.byte() ^ 128,
        ks,
        vs,
        128 + 9 * torch.randn_like(ks),
        used,
    )
)
def zero_points(q, k, v, ks, vs, zero, used):
    keys = (k.float() - zero[..., None]) * ks[..., None]
    values = v * vs[..., None] + (-zero * vs)[..., None]
    scores = grouped_scores(q, keys).masked_fill(~live(k, used)[:, None, None], -math.inf)
    return grouped_mix(scores.softmax(-1), values, q)


@spelling(
    lambda q, k, v, ks, vs, used: (q.half(), k.to(torch.float8_e5m2), v.to(torch.float8_e4m3fn), ks, vs, used)
)
def float8(q, k, v, ks, vs, used):
    return with_sdpa(q, k, v, ks, vs, used)


@spelling(lambda q, k, v, ks, vs, used: (q, k, (v * vs[..., None]).to(q.dtype), ks, used))
def only_keys_quantised(q, k, v, ks, used):
    return sdpa(q, heads_first(k, ks, q.dtype), v.transpose(1, 2), live(k, used)[:, None, None])


@spelling()
def soft_cap_and_sliding_window(q, k, v, ks, vs, used):
    distance = (used[:, None] - 1 - torch.arange(k.shape[1], device=k.device))[:, None, None]
    scores = 2 * torch.tanh(grouped_scores(q, k * ks[..., None]) / 2) - 0.01 * distance
    weights = scores.masked_fill((distance < 0) | (distance >= 5), -math.inf).softmax(-1)
    return grouped_mix(weights, v * vs[..., None], q)


@spelling(
    lambda q, k, v, ks, vs, used: (q, k, v, ks, vs, (live(k, used) & (ks[..., 0] > ks.median())).long())
)
def a_mask_as_data(q, k, v, ks, vs, mask):
    scores = grouped_scores(q, k * ks[..., None]).masked_fill(mask[:, None, None] == 0, -math.inf)
    return grouped_mix(scores.softmax(-1), v * vs[..., None], q)


@spelling(lambda q, *rest: (torch.randn_like(q[:, None].expand(-1, 5, -1, -1)), *rest))
def causal_queries(q, k, v, ks, vs, used):
    count = q.shape[1]
    positions = used[:, None] - count + torch.arange(count, device=q.device)
    mask = torch.arange(k.shape[1], device=q.device) <= positions[:, None, :, None]
    keys, values = heads_first(k, ks, q.dtype), heads_first(v, vs, q.dtype)
    out = F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, mask, enable_gqa=True)
    return out.transpose(1, 2).contiguous().flatten(2)


@spelling(lambda q, k, v, ks, vs, used: (q, k, v, ks, vs, ~live(k, used) * torch.finfo(torch.float32).min))
def a_finite_bias_as_data(q, k, v, ks, vs, bias):
    scores = grouped_scores(q, k * ks[..., None]) + bias[:, None, None]
    return grouped_mix(scores.softmax(-1), v * vs[..., None], q)


@spelling()
def a_finite_fill(q, k, v, ks, vs, used):
    return grouped_mix(masked_scores(q, k, ks, used, -1e9).softmax(-1), v * vs[..., None], q)


@spelling(lambda q, k, v, ks, vs, used: (q, k, v, torch.rand_like(k[0, 0].float()) / 50, k[0, 1].int(), used))
def zero_points_per_channel(q, k, v, scales, zero, used):
    keys, values = (((codes.int() - zero) * scales).to(q.dtype).transpose(1, 2) for codes in (k, v))
    return sdpa(q, keys, values, live(k, used)[:, None, None])


@spelling(lambda q, k, v, ks, vs, used: (q, k, v, torch.rand_like(k[..., :2].float()) / 50, used))
def scales_per_channel_group_in_float32(q, k, v, scales, used):
    keys, values = ((codes.unflatten(-1, (2, -1)) * scales[..., None]).flatten(-2) for codes in (k, v))
    scores = grouped_scores(q, keys).masked_fill(~live(k, used)[:, None, None], -math.inf)
    return grouped_mix(scores.softmax(-1), values, q)


def _paged(q, k, v, ks, vs, used):
    order = torch.randperm(k.shape[0] * k.shape[1] // 8, device=k.device)
    pools = [t.flatten(0, 1).unflatten(0, (-1, 8))[order] for t in (k, v, ks, vs)]
    table = order.argsort().view(len(q), -1).int()
    return q, *pools, table.masked_fill(~live(k, used)[:, ::8], -1), used


@spelling(_paged)
def paged(q, k, v, ks, vs, table, used):
    return with_sdpa(q, *(pool[table].flatten(1, 2) for pool in (k, v, ks, vs)), used)


@spelling(_paged)
def paged_by_slot_with_heads_by_index(q, k, v, ks, vs, table, used):
    token, head = (
        torch.arange(table.shape[1] * 8, device=q.device),
        torch.arange(q.shape[1], device=q.device) // 2,
    )
    gathered = [pool[table[:, token // 8], token % 8][:, :, head] for pool in (k, v, ks, vs)]
    return with_sdpa(q, *gathered, used)


@spelling(lambda *inputs: poisoned(inputs))
def garbage_and_nan_zeroed(q, k, v, ks, vs, used):
    weights = masked_scores(q, k, ks, used).softmax(-1).nan_to_num()
    return grouped_mix(weights, torch.where(live(k, used)[..., None, None], v * vs[..., None], 0), q)


def _with_recent(count):
    return lambda q, k, v, ks, vs, used: (
        q,
        k,
        v,
        ks,
        vs,
        *(torch.randn_like(k[:, :count].to(q.dtype)) for _ in "kv"),
    )


@spelling(_with_recent(3))
def recent_tokens_joined_on(q, k, v, ks, vs, new_k, new_v):
    keys = torch.cat([heads_first(k, ks, q.dtype), new_k.transpose(1, 2)], dim=2)
    return sdpa(q, keys, torch.cat([heads_first(v, vs, q.dtype), new_v.transpose(1, 2)], dim=-2))


@spelling(_with_recent(1))
def the_new_token_joined_on(q, k, v, ks, vs, new_k, new_v):
    keys, values = (torch.cat([c * s[..., None], new], 1) for c, s, new in ((k, ks, new_k), (v, vs, new_v)))
    return grouped_mix(grouped_scores(q, keys).softmax(-1), values, q)


@spelling(_with_recent(3))
def scores_joined_and_weights_split(q, k, v, ks, vs, new_k, new_v):
    scores = torch.cat([grouped_scores(q, k * ks[..., None]), grouped_scores(q, new_k.float())], -1)
    old, new = scores.softmax(-1).split([k.shape[1], new_k.shape[1]], -1)
    return grouped_mix(old, v * vs[..., None], q) + grouped_mix(new, new_v.float(), q)


@spelling()
def attention_sinks(q, k, v, ks, vs, used):
    scores = masked_scores(q, k, ks, used)
    sinks = q.float()[..., :1].view(*scores.shape[:3], 1)
    return grouped_mix(torch.cat([scores, sinks], -1).softmax(-1)[..., :-1], v * vs[..., None], q)


@spelling()
def updated_in_place(q, k, v, ks, vs, used):
    rows = torch.arange(len(q), device=q.device)
    k[rows, used] = (q[:, ::2] * 32).round().to(torch.int8)
    ks[rows, used] = 1 / 32
    v[:, 3] = 7
    used += 1
    return plain(q, k, v, ks, vs, used)
