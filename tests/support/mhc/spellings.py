"""The pre step as people write it. Each takes (x[..., n, H], w, scale, base)."""

import torch
import torch.nn.functional as F

TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}


def mhc_inputs(*tokens, n=4, hidden=32, dtype=torch.bfloat16, sigma=0.1, device="cpu"):
    x = torch.randn(*tokens, n, hidden, device=device).to(dtype)
    w = torch.randn(n * (n + 2), n * hidden, device=device) * sigma
    return x, w, torch.tensor([0.5, 1.0, 2.0], device=device), torch.randn(n * (n + 2), device=device) * 0.5


def sinkhorn(logits, rounds=4, eps=1e-6):
    c = logits.softmax(-1) + eps
    c = c / (c.sum(-2, keepdim=True) + eps)
    for _ in range(rounds - 1):
        c = c / (c.sum(-1, keepdim=True) + eps)
        c = c / (c.sum(-2, keepdim=True) + eps)
    return c


def product_then_norm(x, w):
    flat = x.flatten(-2).float()
    return flat @ w.T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + 1e-6)


def multiply_and_sum(pre, x):
    return (pre.unsqueeze(-1) * x).sum(-2).to(x.dtype)


def gates(m, scale, base, n):
    pre = torch.sigmoid(m[..., :n] * scale[0] + base[:n]) + 1e-6
    post = 2 * torch.sigmoid(m[..., n : 2 * n] * scale[1] + base[n : 2 * n])
    return pre, post, (m[..., 2 * n :] * scale[2] + base[2 * n :]).unflatten(-1, (n, n))


def block(logits=product_then_norm, normalise=sinkhorn, collapse=multiply_and_sum):
    def pre_step(x, w, scale, base):
        pre, post, comb = gates(logits(x, w), scale, base, x.shape[-2])
        return post, normalise(comb), collapse(pre, x)

    return pre_step


def _flat(x):
    return x.flatten(-2).float()


def _learned_weight(x, w):
    gain = 1 + w[0]
    return F.linear(F.rms_norm(_flat(x), gain.shape, gain, 1e-5), w)


def _three_matrices(x, w):
    n, normed = x.shape[-2], F.rms_norm(_flat(x), (w.shape[1],))
    return torch.cat([normed @ part.t() for part in w.split([n, n, n * n])], -1)


def _tokens_flattened(x, w):
    flat = x.reshape(-1, w.shape[1]).to(torch.float32)
    m = torch.mm(flat, w.t()) / torch.sqrt(1e-6 + (flat * flat).sum(dim=1, keepdim=True) / flat.size(1))
    return m.view(*x.shape[:-2], -1)


def _tokens_last(x, w):
    flat = x.reshape(-1, w.shape[1]).float().T
    return (w @ flat * flat.pow(2).mean(0).add(1e-6).pow(-0.5)).T.reshape(*x.shape[:-2], -1)


def _never_flattened(x, w):
    m = torch.einsum("...nh,mnh->...m", x.float(), w.view(-1, *x.shape[-2:]))
    return m * x.float().pow(2).mean((-2, -1))[..., None].rsqrt()


def _in_place(x, w):
    flat = _flat(x)
    m = flat @ w.T
    m *= flat.square().mean(-1, keepdim=True).add_(1e-6).rsqrt_()
    return m


def _stream_by_stream(x, w):
    n, hidden = x.shape[-2:]
    m = sum(x[..., i, :].float() @ w[:, i * hidden : (i + 1) * hidden].T for i in range(n))
    return m * torch.rsqrt(_flat(x).square().mean(-1, keepdim=True) + 1e-6)


LOGITS = {
    "stream_by_stream": _stream_by_stream,
    "norm_first": lambda x, w: F.linear(_flat(x) * torch.rsqrt(_flat(x).pow(2).mean(-1, True) + 1e-6), w),
    "rms_norm": lambda x, w: F.linear(input=F.rms_norm(_flat(x), (w.shape[1],), eps=1e-6), weight=w),
    "vector_norm": lambda x, w: (
        _flat(x) @ w.mT / (_flat(x).norm(dim=-1, keepdim=True) / w.shape[1] ** 0.5 + 1e-3)
    ),
    "normalize": lambda x, w: (F.normalize(_flat(x), dim=-1) * w.shape[1] ** 0.5) @ w.T,
    "learned_weight": _learned_weight,
    "stored_transposed": lambda x, w: F.rms_norm(_flat(x), (w.shape[1],)) @ w.T.contiguous(),
    "three_matrices": _three_matrices,
    "tokens_flattened": _tokens_flattened,
    "tokens_last": _tokens_last,
    "product_transposed": lambda x, w: (w @ F.rms_norm(_flat(x), (w.shape[1],)).mT).mT,
    "never_flattened": _never_flattened,
    "multiply_and_sum": lambda x, w: (w * F.rms_norm(_flat(x), (w.shape[1],)).unsqueeze(-2)).sum(-1),
    "mean_of_means": lambda x, w: _flat(x) @ w.T / (x.float() ** 2).mean(-1).mean(-1, keepdim=True).sqrt(),
    "needless_copies": lambda x, w: product_then_norm(x.clone().contiguous(), w.clone()).contiguous().clone(),
    "in_place": _in_place,
    "squared_magnitude": lambda x, w: _flat(x) @ w.T * _flat(x).abs().pow(2).mean(-1, keepdim=True).rsqrt(),
    "scaled_inside": lambda x, w: _flat(x) @ w.T * (_flat(x) / 128 * _flat(x)).sum(-1, keepdim=True).rsqrt(),
    "scales_gathered": lambda x, w: (
        product_then_norm(x, w) * w[0, torch.tensor([0, 0, 1] * 8, device=w.device)]
    ),
}


def _softmax_spelt_out(logits):
    c = (logits - logits.max(dim=-1, keepdim=True).values.detach()).exp()
    c = c / c.sum(-1, keepdim=True)
    for _ in range(4):
        c = c * c.sum(-2, keepdim=True).reciprocal()
        c = c * c.sum(-1, keepdim=True).reciprocal()
    return c


def _columns_first(logits):
    c = logits.exp()
    for _ in range(5):
        c = c / c.sum(-2).unsqueeze(-2).clamp(min=1e-6)
        c = F.normalize(c, p=1, dim=-1)
    return c


def _log_space(logits):
    for _ in range(5):
        logits = logits - logits.logsumexp(-1, keepdim=True)
        logits = logits.log_softmax(-2)
    return logits.exp()


def _potentials(logits):
    u = v = torch.zeros_like(logits[..., 0])
    for _ in range(5):
        u = -torch.logsumexp(logits + v.unsqueeze(-2), -1)
        v = -torch.logsumexp(logits + u.unsqueeze(-1), -2)
    return torch.exp(logits + u.unsqueeze(-1) + v.unsqueeze(-2))


def _scaling_vectors(logits):
    kernel = logits.exp()
    v = torch.ones_like(kernel[..., :1])
    for _ in range(5):
        u = 1 / (kernel @ v + 1e-6)
        v = 1 / (kernel.mT @ u + 1e-6)
    return u * kernel * v.mT


def _by_transposing(logits):
    c = logits.reshape(-1, logits.shape[-1]).softmax(1).view(logits.shape)
    for _ in range(7):
        c = c.transpose(-1, -2)
        c = c / c.sum(-1, keepdim=True)
    return c


def _rounds_in_place(logits):
    c = logits.exp()
    for _ in range(4):
        c /= c.sum(-1, keepdim=True)
        c.div_(c.sum(-2, keepdim=True))
    return c


def _by_diagonal_matrices(logits):
    c = logits.exp() + logits.new_tensor(1e-6)
    for _ in range(3):
        c = torch.diag_embed(1 / c.sum(-1)) @ c
        c = c @ torch.diag_embed(1 / c.sum(-2).clamp_min(torch.tensor(1e-6)))
    return c.nan_to_num()


SINKHORNS = {
    "by_diagonal_matrices": _by_diagonal_matrices,
    "softmax_spelt_out": _softmax_spelt_out,
    "columns_first": _columns_first,
    "log_space": _log_space,
    "potentials": _potentials,
    "scaling_vectors": _scaling_vectors,
    "by_transposing": _by_transposing,
    "rounds_in_place": _rounds_in_place,
    "one_round": lambda logits: sinkhorn(logits, rounds=1),
    "near_identity": lambda logits: sinkhorn(logits + 2 * torch.eye(logits.shape[-1], device=logits.device)),
}


def _bmm(pre, x):
    n, hidden = x.shape[-2:]
    return (
        torch.bmm(pre.reshape(-1, 1, n), x.reshape(-1, n, hidden).float())
        .view(*x.shape[:-2], hidden)
        .type_as(x)
    )


def _accumulated(pre, x):
    total = torch.zeros_like(x[..., 0, :], dtype=torch.float32)
    for weight, stream in zip(pre.unbind(-1), x.unbind(-2), strict=True):
        total = total.addcmul(weight[..., None], stream)
    return total


COLLAPSES = {
    "accumulated": _accumulated,
    "einsum": lambda pre, x: torch.einsum("...n,...nh->...h", pre, x.float()).to(x.dtype),
    "bmm": _bmm,
    "transposed_matmul": lambda pre, x: (x.float().mT @ pre[..., None]).squeeze(-1),
    "mean": lambda pre, x: (x * pre[..., None]).mean(-2),
    "python_loop": lambda pre, x: sum(pre[..., i, None] * x[..., i, :] for i in range(x.shape[-2])).to(
        x.dtype
    ),
    "stack_then_sum": lambda pre, x: torch.stack(
        [pre[..., i, None] * x[..., i, :] for i in range(x.shape[-2])]
    ).sum(0),
    "absent": lambda pre, x: pre,
}


SPELLINGS = {
    **{name: block(logits=f) for name, f in LOGITS.items()},
    **{name: block(normalise=f) for name, f in SINKHORNS.items()},
    **{f"collapse_{name}": block(collapse=f) for name, f in COLLAPSES.items()},
}
