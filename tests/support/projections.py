"""The groups of products in a decoder layer, and their inputs."""

import torch
import torch.nn.functional as F

ONE = ["projection"]


def randn(*shape, scale=1.0, dtype=torch.float32, device="cpu"):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def rms(x, gain, eps=1e-6):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def by_pairs(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def in_part(x, cos, sin):
    turned = x.shape[-1] // 2
    return torch.cat([by_halves(x[..., :turned], cos[..., :turned], sin[..., :turned]), x[..., turned:]], -1)


def after_a_norm(x, cos, sin):
    return by_halves(F.rms_norm(x, x.shape[-1:], eps=1e-6), cos, sin)


def by_index_copy(cache, positions, new):
    cache.index_copy_(2, positions, new)


def by_assignment(cache, positions, new):
    cache[:, :, positions] = new


def queries_keys_values(rotate=by_halves, write=by_index_copy, is_one_weight=False, linear=F.linear):
    def block(x, gain, weight, bias, cos, sin, keys, values, length):
        x, width = rms(x, gain), keys.shape[1] * keys.shape[3]
        sizes = [len(weight) - 2 * width, width, width]
        if is_one_weight:
            parts = linear(x, weight, bias).split(sizes, -1)
        else:
            parts = [linear(x, *own) for own in zip(weight.split(sizes), bias.split(sizes), strict=True)]
        q, k, v = (part.unflatten(-1, (-1, keys.shape[3])).transpose(1, 2) for part in parts)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        positions = torch.arange(x.shape[1], device=x.device) + length
        length.add_(x.shape[1])
        write(keys, positions, k)
        write(values, positions, v)
        return q

    return block


def attention_inputs(batch=1, tokens=1, width=160, heads=(4, 2), size=24, length=3, **kind):
    rows = (heads[0] + 2 * heads[1]) * size
    return [
        randn(batch, tokens, width, **kind),
        randn(width, **kind),
        randn(rows, width, scale=width**-0.5, **kind),
        randn(rows, **kind),
        *(randn(batch, 1, tokens, size, **kind) for _ in range(2)),
        *(randn(batch, heads[1], 8, size, **kind) for _ in range(2)),
        torch.tensor(length, device=kind.get("device")),
    ]


def gated(x, gain, first, second):
    x = rms(x, gain)
    return F.silu(F.linear(x, first)) * F.linear(x, second)


def one_weight_in_halves(x, gain, first, second):
    gate, up = F.linear(F.rms_norm(x, gain.shape, gain, 1e-5), first, second[:, 0]).chunk(2, -1)
    return F.gelu(gate) * up


def interleaved(x, gain, first, second):
    both = rms(x, 1 + gain) @ first.T
    return both[..., ::2].clamp(max=1.0).sigmoid() * (both[..., 1::2] + 1)


def after_a_layer_norm(x, gain, first, second):
    return F.linear(F.layer_norm(x, gain.shape, gain, second[0]), first).relu()


def after_two_norms(x, gain, first, second):
    hidden = x + rms(x.flip(-1).contiguous(), second[0])
    return hidden, F.linear(rms(hidden, gain), first)


def with_an_adapter(x, gain, first, second):
    x = rms(x, gain)
    return (F.linear(x, first) + F.linear(F.linear(x, second[:6]), second[:, :6]) * 2).tanh()


def added_to_its_input(x, gain, first, second):
    return x + F.linear(x, first[: x.shape[-1]])


MLPS = [
    gated, one_weight_in_halves, interleaved, added_to_its_input, after_a_layer_norm, after_two_norms, with_an_adapter,
]  # fmt: skip


def mlp_inputs(*tokens, columns=136, width=72, **kind):
    weights = (randn(columns, width, scale=width**-0.5, **kind) for _ in range(2))
    return [randn(*tokens, width, **kind), randn(width, **kind), *weights]
