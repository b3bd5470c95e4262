"""Skeletons that `register` gives a kernel, each with code that has it."""

import contextlib

import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.skeleton import Group, Hole, Index, Operand, Sum, skeleton

t, m, n, k = Group("token"), Group("other"), Index("column"), Index("depth")
e, h, d = Index("expert", max=256), Index("head"), Index("channel", max=256)


@skeleton
def gated(x: Operand, gate: Hole, up: Hole, activation: Hole):
    return activation(Sum(k, x[t, k] * gate[n, k]), Sum(k, x[t, k] * up[n, k]))[t, n]


@skeleton
def normed(x: Operand, weight: Hole, scaled: Hole):
    return scaled(Sum(k, x[t, k] * x[t, k]), Sum(k, weight[n, k] * x[t, k]))[t, n]


@skeleton
def router(x: Operand, weight: Hole, scores: Hole):
    return scores(Sum(k, weight[e, k] * x[t, k]))[t, ...]


@skeleton
def normed_router(x: Operand, weight: Hole, scores: Hole):
    return scores(Sum(k, x[t, k] * x[t, k]), Sum(k, weight[e, k] * x[t, k]))[t, ...]


@skeleton
def per_head(x: Operand, weight: Hole, rotated: Hole):
    return rotated(Sum(k, weight[h, d, k] * x[t, k]))[t, h, ...]


@skeleton
def distances(x: Operand, y: Operand, distance: Hole):
    return distance(Sum(k, x[t, k] * x[t, k]), Sum(k, y[m, k] * y[m, k]), Sum(k, x[t, k] * y[m, k]))[t, m]


@skeleton
def indexer(weight: Operand, query: Operand, key: Operand, activation: Hole):
    return Sum(e, weight[t, e] * activation(Sum(k, query[t, e, k] * key[m, k]))[t, e, m])


@contextlib.contextmanager
def registered(declared, name="block", **settings):
    declared.register(name, priority=50, **settings)
    try:
        yield
    finally:
        fusion_backend.unregister_pattern(name)


def swiglu(x, weight, other):
    return F.silu(F.linear(x, weight)) * F.linear(x, other)


def halves(x, weight, other):
    gate, up = F.linear(x, weight, other[:, 0]).chunk(2, -1)
    return F.gelu(gate) * up


def interleaved(x, weight, other):
    both = F.linear(x, weight)
    return both[..., ::2].clamp(max=1.0).sigmoid() * (both[..., 1::2] + 1)


def norm_then_linear(x, weight, other):
    return F.linear(F.rms_norm(x, x.shape[-1:], other[0] + 1, 1e-6), weight).tanh()


def route(x, weight, other):
    scores = F.linear(x, weight).float().softmax(-1)
    return scores, (scores + other[:, 0]).unflatten(-1, (4, -1)).amax(-1)


def norm_then_route(x, weight, other):
    return F.linear(F.rms_norm(x, x.shape[-1:], eps=1e-6), weight).softmax(-1)


def rotary(x, weight, other):
    heads = F.linear(x, weight).unflatten(-1, (4, -1))
    first, second = heads.chunk(2, -1)
    angle = x[..., None, : heads.shape[-1]].detach()
    return heads * angle.cos() + torch.cat([-second, first], -1) * angle.sin()


def head_norm(x, weight, other):
    heads = F.linear(x, weight).unflatten(-1, (4, -1))
    return F.rms_norm(heads, heads.shape[-1:], other[0, : heads.shape[-1]], 1e-6)


def distance(x, weight, other):
    return (x.square().sum(-1, keepdim=True) + weight.square().sum(-1) - 2 * x @ weight.T).clamp(min=0).sqrt()


def index(x, weight, other):
    heads = x.unflatten(-1, (4, -1))
    return ((heads @ weight[:, : heads.shape[-1]].T).relu() * x[..., :4, None]).sum(-2)


BLOCKS = {
    function.__name__: (declared, function)
    for declared, functions in [
        (gated, [swiglu, halves, interleaved]),
        (normed, [norm_then_linear]),
        (router, [route]),
        (normed_router, [norm_then_route]),
        (per_head, [rotary, head_norm]),
        (distances, [distance]),
        (indexer, [index]),
    ]
    for function in functions
}


def inputs(*tokens, columns=24, depth=40, dtype=torch.float32, device="cpu", trains=False):
    tensors = torch.randn(*tokens, depth), *torch.randn(2, columns, depth) / depth**0.5
    return [tensor.to(device, dtype, copy=True).requires_grad_(trains) for tensor in tensors]
