"""Compiles each built-in pattern, and reads the report."""

import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend import testing

INTERPRET = {"fusion.interpret": True}


def pre_step(x, w):
    flat = x.flatten(1)
    m = flat @ w.T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + 1e-6)
    comb = m[:, 4:].unflatten(-1, (2, 2)).softmax(-1)
    return m[:, 2:4].sigmoid(), comb / comb.sum(-2, keepdim=True), (m[:, :2, None].sigmoid() * x).sum(1)


def two_layers(x, w):
    for _ in range(2):
        post, comb, mixed = pre_step(x, w)
        x = post[..., None] * mixed.tanh()[..., None, :] + comb.mT @ x
    return x


def decode(q, k, v, ks, vs, used):
    mask = torch.arange(k.shape[2], device=k.device) < used[:, None, None, None]
    keys, values = (k * ks).to(q.dtype), (v * vs).to(q.dtype)
    return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)


def attend(q, k, v, sinks):
    position = torch.arange(q.shape[2], device=q.device)
    back = position[:, None] - position
    scores = (q @ k.mT / 8).masked_fill((back < 0) | (back >= 8), -torch.inf)
    scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*q.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v


def score(hidden, weight, labels):
    log_probs = (F.linear(hidden, weight).float() / 0.7).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return log_probs.gather(-1, labels[..., None]), entropy


def quantised_linear(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    weight = ((codes.float() - 8).unflatten(-1, (-1, 32)) * scales[..., None]).flatten(-2)
    return F.linear(x, weight.to(x.dtype))


def accumulate(a, b, c):
    return torch.einsum("bmk,bnk->mn", a, b) + c


close = {"rtol": 1e-4, "atol": 1e-4}
streams = torch.randn(3, 2, 8), torch.randn(8, 16) / 4
testing.assert_fuses(two_layers, *streams, patterns=["mhc_pre", "mhc_post_pre", "mhc_post"], **close)
codes, scales = (
    torch.randint(-127, 128, (2, 1, 1, 16, 16), dtype=torch.int8),
    torch.rand(2, 1, 1, 16, 1) / 127,
)
cache = torch.randn(1, 2, 1, 16), *codes, *scales, torch.tensor([9])
testing.assert_fuses(decode, *cache, patterns=["quantized_attention"], **close)
testing.assert_fuses(attend, *torch.randn(3, 1, 2, 20, 16), torch.randn(2), patterns=["attention"], **close)
head = torch.randn(5, 16), torch.randn(37, 16), torch.randint(37, (5,))
testing.assert_fuses(score, *head, patterns=["linear_log_softmax"], **close)
layer = torch.randn(2, 64), torch.randint(256, (16, 32), dtype=torch.uint8), torch.rand(16, 2) / 8
testing.assert_fuses(quantised_linear, *layer, patterns=["einsum"], **close)

inputs = torch.randn(3, 4, 16), torch.randn(3, 5, 16), torch.randn(4, 5)
for backend in ("fusion", fusion_backend.backend):
    fast = torch.compile(accumulate, backend=backend, options=INTERPRET | {"fusion.verify": True})
    with testing.record_launches() as launched:
        result = fast(*inputs)
    assert launched
    testing.assert_accurate(result, accumulate(*inputs), testing.in_float64(accumulate, *inputs), **close)

report = fusion_backend.explain(accumulate, options=INTERPRET, dynamic=True)(*inputs)
torch.testing.assert_close(report.output, result)
[match] = report.matches
assert match.pattern == "einsum"
assert match.source.startswith(f"{__file__}:")
assert match.source in match.lines
assert list(match.kernels) == report.kernels
assert all(f"def {kernel.name}(" in kernel.source for kernel in report.kernels)
assert "einsum" in str(report)
assert report.kernels[0].name in report.to_html()

[miss] = fusion_backend.explain(accumulate, options=INTERPRET)(*(t.double() for t in inputs)).misses
assert (miss.pattern, miss.source) == (match.pattern, match.source)
assert "float64" in miss.reason

names = [
    "mhc_pre",
    "mhc_post",
    "mhc_post_pre",
    "quantized_attention",
    "attention",
    "einsum",
    "linear_log_softmax",
]
assert not fusion_backend.explain(accumulate, options=INTERPRET | {"fusion.disable": names})(*inputs).matches


def interrupted(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


[found] = fusion_backend.explain(interrupted)(torch.ones(2)).breaks
assert found.source.startswith(f"{__file__}:")
assert "graph_break" in found.reason

weight = torch.randn(16, 8)
invariant = INTERPRET | {"fusion.batch_invariant": True}
model = torch.compile(lambda x: (x @ weight).softmax(-1), backend="fusion", fullgraph=True, options=invariant)
testing.assert_batch_invariant(model, torch.randn(3, 16), sizes=(2,), batched=[0])
