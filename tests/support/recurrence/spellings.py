"""Recurrences as people write them, and code that only looks like one."""

import inspect
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen


def tensors(
    names, *, batch=2, length=21, heads=4, groups=2, keys=16, values=8, dtype=torch.float32, device="cpu"
):
    """Random arguments that need gradients, by their usual names. In capitals, heads come before the length."""
    tokens = (batch, length, heads)
    makers = {
        "q": lambda: torch.randn(*tokens, keys),
        "k": lambda: F.normalize(torch.randn(*tokens, keys), dim=-1),
        "shared": lambda: F.normalize(torch.randn(batch, length, groups, keys), dim=-1),
        "v": lambda: torch.randn(*tokens, values),
        "g": lambda: -torch.rand(tokens),
        "channels": lambda: -torch.rand(*tokens, keys),
        "beta": lambda: torch.rand(tokens),
        "raw": lambda: torch.randn(tokens),
        "rate": lambda: -torch.rand(heads) - 0.1,
        "state": lambda: torch.randn(batch, heads, keys, values),
        "flipped": lambda: torch.randn(batch, heads, values, keys),
        "packed": lambda: torch.randn(batch, length, heads * (2 * keys + values)) / 4,
    }

    def made(name):
        if name == "mask":
            return torch.rand(batch, length, device=device) > 0.3
        tensor = makers[name.lower()]()
        tensor = tensor.transpose(1, 2).contiguous() if name.isupper() else tensor
        return tensor.to(
            device, dtype if name.lower() in ("q", "k", "shared", "v", "beta") else None
        ).requires_grad_()

    return [made(name) for name in names.split()]


def delta_loop(q, k, v, g, beta, state=None, *, each_step=lambda state, t: state, kept=1.0):
    """The gated delta rule, token by token. `each_step` and `kept` make lookalikes of it."""
    if state is None:
        state = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3], dtype=torch.float32)
    results = []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None].float()
        state = state * g[:, t, :, None, None].exp()
        update = beta[:, t, :, None] * (v[:, t] - kept * (state * key).sum(-2))
        state = each_step(state + key * update[:, :, None], t)
        results.append(torch.einsum("bhk,bhkv->bhv", q[:, t].float(), state))
    return torch.stack(results, 1).to(v.dtype), state


def quadratic(q, k, v, g, *, window=None):
    """With no loop. Heads come before the length."""
    total, position = g.cumsum(-1), torch.arange(q.shape[2], device=q.device)
    back = position[:, None] - position
    visible = back >= 0 if window is None else (back >= 0) & (back < window)
    decay = torch.where(visible, total[..., None] - total[..., None, :], -math.inf).exp()
    return (q @ k.mT / math.sqrt(q.shape[-1]) * decay) @ v


def qwen_chunks(q, k, v, g, beta, state=None):
    return qwen.torch_chunk_gated_delta_rule(
        q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def kimi_chunks(q, k, v, g, beta, state=None):
    return kimi.chunk_kimi_delta_attention(
        q, k, v, g, beta, 16, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def mamba_chunks(x, dt, a, b, c, d, bias, state=None):
    return nemotron.mamba2_chunk_scan(
        x, dt, a, b, c, 16, d, bias, state, dt_softplus=True, dt_limit=(0.3, 1.5), return_final_states=True
    )


def holes_in_the_loop(q, k, v, a, b, z):
    state, results = 0, []
    for query, key, value, gate, strength, out_gate in zip(
        *(x.unbind(1) for x in (q, k, v, a, b, z)), strict=True
    ):
        key, strength = F.normalize(F.silu(key), dim=-1)[..., None], 2 * strength.sigmoid()[..., None, None]
        erase = torch.eye(key.shape[-2], device=key.device) - strength * key @ key.mT
        state = strength * key @ value[..., None, :] + (
            erase @ (gate.sigmoid()[..., None, None] * state) if results else 0
        )
        result = (F.elu(query) + 1)[..., None, :] @ state
        results.append(F.rms_norm(result[..., 0, :], value.shape[-1:], eps=1e-5) * F.silu(out_gate))
    return torch.stack(results, 1)


def gla_chunks(q, k, v, g, chunk=8):
    """It does not pad."""
    q, k, v, g = (rearrange(x, "b (n c) h d -> n b h c d", c=chunk) for x in (q * 0.25, k, v, g))
    total, state, results = g.cumsum(-2), 0 * k[0].mT @ v[0], []
    for i in range(len(q)):
        query, last = q[i] * total[i].exp(), total[i, :, :, -1:]
        results.append(query @ state + (query @ (k[i] * (-total[i]).exp()).mT).tril() @ v[i])
        state = state * last.mT.exp() + (k[i] * (last - total[i]).exp()).mT @ v[i]
    return rearrange(results, "n b h c d -> b (n c) h d")


def lightning(q, k, v, rate, block=8):
    """Its last block is shorter."""
    length, rate = q.shape[2], -rate[:, None, None]
    state, results = torch.zeros(*k.shape[:2], k.shape[3], v.shape[3], device=q.device), []
    for start in range(0, length, block):
        size = min(start + block, length) - start
        query, key, value = (x[:, :, start : start + size] for x in (q, k, v))
        count = torch.arange(1, size + 1, device=q.device)[:, None]
        within = torch.where(count >= count.T, -rate * (count - count.T), -math.inf).exp()
        results.append((query @ key.mT * within) @ value + (query * (-rate * count).exp()) @ state)
        state = state * (-rate * size).exp() + (key * (-rate * (size - count)).exp()).mT @ value
    return torch.cat(results, 2), state


def retention(q, k, v):
    gamma = 1 - 2 ** (-2.0 - torch.arange(q.shape[1], device=q.device))
    position = torch.arange(q.shape[2], device=q.device)
    back = position[:, None] - position
    return (q @ k.mT * gamma[:, None, None] ** back.clamp(min=0) * (back >= 0)) @ v


def by_cumulative_sum(q, k, v, mask):
    k = k.relu().masked_fill(~mask[:, :, None, None], 0)
    return {
        "out": (q[..., None] * (k[..., None] * v[..., None, :]).cumsum(1)).sum(-2).flatten(2),
        "state": None,
    }


def time_first(q, k, v, g):
    q, k, v, g = (x.transpose(0, 1) for x in (q, k, v, g))
    return _time_first(q, k, v, g)


def _time_first(q, k, v, g):
    state, out = v.new_zeros(*v.shape[1:], k.shape[-1]), torch.empty_like(v)
    t = 0
    while t < len(q):
        state = state * g[t].exp()[..., None, None] + v[t][..., None] * k[t][..., None, :]
        out[t] = (state @ q[t][..., None])[..., 0]
        t += 1
    return out, state


def tiled_heads(q, k, v, g, beta):
    """Head `h` reads key head `h % groups`."""
    return delta_loop(q.repeat(1, 1, 2, 1), k.repeat(1, 1, 2, 1), v, g, beta)


def from_packed(packed, g, beta):
    q, k, v = packed.unflatten(-1, (g.shape[-1], -1)).split([16, 16, 8], -1)
    return delta_loop(q, k, v, g, beta)


def mamba_loop(x, dt, a, b, c):
    state, results = 0, []
    dt = F.softplus(dt)
    b, c = (y.repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (b, c))
    for t in range(x.shape[1]):
        written = dt[:, t, :, None, None] * b[:, t, :, None, :] * x[:, t, :, :, None]
        state = (dt[:, t] * a).exp()[..., None, None] * state + written
        results.append((state * c[:, t, :, None, :]).sum(-1) + 0.5 * x[:, t])
    return torch.stack(results, 1)


def by_an_inverse(q, k, v, g, beta, state, chunk=8):
    """Heads come before the length."""
    results = []
    for query, key, value, logs, rate in zip(*(x.split(chunk, 2) for x in (q, k, v, g, beta)), strict=True):
        total, rate = logs.cumsum(-1)[..., None], rate[..., None]
        between, kept = (total - total.mT).tril().exp().tril(), total.exp()
        system = torch.eye(key.shape[2], device=q.device) + (rate * key @ key.mT * between).tril(-1)
        update = torch.linalg.inv(system) @ (rate * (value - kept * key @ state))
        results.append(kept * query @ state + (query @ key.mT * between) @ update)
        state = kept[:, :, -1:] * state + (key * between[:, :, -1, :, None]).mT @ update
    return torch.cat(results, 2), state


def with_factor(kept):
    """Linear attention whose state is multiplied by `kept(x)`."""

    def scan(q, k, v, x):
        state, results = 0, []
        for t in range(q.shape[1]):
            state = state * kept(x[:, t, :, None, None]) + k[:, t, :, :, None] * v[:, t, :, None]
            results.append((state * q[:, t, :, :, None]).sum(-2))
        return torch.stack(results, 1)

    return scan


def gradient_descent(q, k, v):
    """The delta rule at a constant rate."""
    state, results = q.new_zeros(*q[:, 0].shape, v.shape[3]), []
    for query, key, value in zip(*(x.unsqueeze(3).unbind(1) for x in (q, k, v)), strict=True):
        state = state - 0.3 * (key.mT @ (key @ state - value))
        results.append(query @ state)
    return torch.cat(results, 2), state


def by_baddbmm(q, k, v, beta):
    """The delta rule, with its signs and its scale in keyword arguments. Heads come before the length."""
    query, key, value, rate = (x.flatten(0, 1) for x in (q, k, v, beta[..., None]))
    state, results = q.new_zeros(len(query), q.shape[3], v.shape[3]), []
    for t in range(q.shape[2]):
        update = rate[:, t, None] * torch.baddbmm(value[:, t, None], key[:, t, None], state, beta=-1)
        state = torch.addcmul(state, key[:, t, :, None], update, value=-1)
        results.append(torch.baddbmm(update, query[:, t, None], state, beta=0, alpha=0.3))
    return torch.cat(results, 1).view(v.shape)


# By name: the function, its arguments, and any sizes that it needs.
SPELLINGS = {
    "Qwen3.5": (qwen_chunks, "q k v g beta", {"length": 70}),
    "Qwen3.5 from a state": (qwen_chunks, "q k v g beta state", {}),
    "Qwen3.5 by tokens": (
        lambda *x: qwen.torch_recurrent_gated_delta_rule(*x, True, True),
        "q k v g beta state",
        {},
    ),
    "Kimi": (kimi_chunks, "q k v channels beta state", {}),
    "Mamba-2": (mamba_chunks, "v raw rate shared shared rate rate", {}),
    "Mamba-2 from a state": (mamba_chunks, "v raw rate shared shared rate rate flipped", {}),
    "Mamba-2 by tokens": (mamba_loop, "v raw rate shared shared", {}),
    "by tokens": (delta_loop, "q k v g beta", {}),
    "one token": (delta_loop, "q k v g beta state", {"length": 1}),
    "one sample": (delta_loop, "q k v g beta state", {"batch": 1}),
    "equal sizes": (
        delta_loop,
        "q k v g beta state",
        dict.fromkeys(("batch", "length", "heads", "keys", "values"), 6),
    ),
    "holes in the loop": (holes_in_the_loop, "q k v raw raw v", {}),
    "no loop": (quadratic, "Q K V G", {}),
    "GLA": (gla_chunks, "q k v channels", {"length": 24}),
    "lightning": (lightning, "Q K V rate", {}),
    "retention": (retention, "Q K V", {}),
    "a cumulative sum": (by_cumulative_sum, "q k v mask", {}),
    "time first": (time_first, "q k v g", {}),
    "tiled heads": (tiled_heads, "shared shared v g beta", {}),
    "packed": (from_packed, "packed g beta", {}),
    "by an inverse": (by_an_inverse, "Q K V G BETA state", {}),
    "a gate filled with -inf": (
        lambda q, k, v, g, z, mask: (
            quadratic(q, k, v, g) + v * z.masked_fill(~mask[:, None], -math.inf).sigmoid()[..., None]
        ),
        "Q K V G RAW mask",
        {},
    ),
    "keyword arguments": (by_baddbmm, "Q K V BETA", {}),
    "a constant rate": (gradient_descent, "q k v", {}),
    "a power of 2": (with_factor(torch.exp2), "q k v g", {}),
    "a root of a sigmoid": (with_factor(lambda x: x.sigmoid() ** (1 / 16)), "q k v raw", {}),
    "a product of factors": (with_factor(lambda x: 0.9 * x.exp() * (1 - x.sigmoid())), "q k v g", {}),
}


class _Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, state):
        return state.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, state):
        return state

    @staticmethod
    def backward(ctx, grad):
        return -grad


def _without_gradient(state, t):
    with torch.no_grad():
        frozen = state * 0.5
    return state * 0.5 + frozen


def stepping(each_step):
    return lambda *args: delta_loop(*args, each_step=each_step)


def _counted_by_hand(*args):
    steps = 0

    def each_step(state, t):
        nonlocal steps
        steps += 1
        return state * (steps != 40 * 40)

    return delta_loop(*args, each_step=each_step)


def _long_sequences_differ(q, k, v, g, beta):
    return delta_loop(q, k, v * 2 if q.shape[1] > 64 * q.shape[3] else v, g, beta)


def _some_lengths_differ(q, k, v, g):
    return quadratic(q, k, v * 2 if 50 < q.shape[2] < 53 else v, g)


def _documents(q, k, v, g):
    parts = zip(*(x.split(64 * q.shape[3], 2) for x in (q, k, v, g)), strict=True)
    return torch.cat([quadratic(*part) for part in parts], 2)


def _decay_for_values(q, k, v, g):
    state, results = 0, []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, :8].exp() + k[:, t, :, :, None] * v[:, t, :, None]
        results.append((state * q[:, t, :, :, None]).sum(-2))
    return torch.stack(results, 1)


def _capped(x):
    return x / (1 + (x / 500) ** 4)


def edited(function, old, new):
    """A copy of one of `transformers`' functions, with one change to its source."""
    if isinstance(function, torch.nn.Module):  # The package `kernels` wraps it in one.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    function = inspect.unwrap(function)
    source, scope = inspect.getsource(function).partition("\ndef ")[2], dict(function.__globals__)
    assert old in source
    exec(f"def {source.replace(old, new)}", scope)
    return scope[function.__name__]


def _qwen_with(old, new):
    function = edited(qwen.torch_chunk_gated_delta_rule, old, new)
    return lambda *args: function(*args, 8)[0]


_DELTA, _CARRIED = "q k v g beta", "last_recurrent_state * chunk_decay[:, :, i]"
# By name: the function, its arguments, and what its miss says.
LOOKALIKES = {
    "a clamped state": (
        stepping(lambda state, t: state.clamp(-1000.0, 1000.0)),
        _DELTA,
        "`clamp` to a value that mixes",
    ),
    "a state clamped between chunks": (
        _qwen_with(_CARRIED, f"({_CARRIED}).clamp(max=1e4)"),
        _DELTA,
        "`clamp`",
    ),
    "a soft cap": (stepping(lambda state, t: (state / 1e9).tanh() * 1e9), _DELTA, "mixes tokens"),
    "a selection": (stepping(lambda state, t: torch.where(state > 1e3, 0.0, state)), _DELTA, "`gt`"),
    "a state in float8": (
        stepping(lambda state, t: state.to(torch.float8_e4m3fn).float()),
        _DELTA,
        "mixes tokens",
    ),
    "an early step": (stepping(lambda state, t: state * (t != 12)), _DELTA, "from token 12 on"),
    "a late step": (stepping(lambda state, t: state * 0 if t == 5000 else state), _DELTA, "5000"),
    "a computed period": (
        stepping(lambda state, t: state if (t + 1) % (64 * state.shape[2]) else -state),
        _DELTA,
        "limit",
    ),
    "a count by hand": (_counted_by_hand, _DELTA, "1600"),
    "a late chunk": (_qwen_with(_CARRIED, f"{_CARRIED} * (i < 200)"), _DELTA, "limit"),
    "a step as a number": (stepping(lambda state, t: state * (1 - 1e-15 * 2**t)), _DELTA, "step's number"),
    "long sequences": (_long_sequences_differ, _DELTA, "limit"),
    "some lengths": (_some_lengths_differ, "Q K V G", "for 5[12] tokens"),
    "a short window": (lambda *args: quadratic(*args, window=300), "Q K V G", "from token 300 on"),
    "a long window": (lambda *args: quadratic(*args, window=1024), "Q K V G", "1024"),
    "a computed window": (lambda q, *args: quadratic(q, *args, window=q.shape[3] ** 3), "Q K V G", "limit"),
    "a band": (lambda q, k, v: (q @ k.mT).tril().triu(-q.shape[3] * 256) @ v, "Q K V", "limit"),
    "documents": (_documents, "Q K V G", "limit"),
    "a coefficient": (lambda *args: delta_loop(*args, kept=0.9999), _DELTA, "second token"),
    "a leak": (stepping(lambda state, t: state * 0.999999), _DELTA, "second token"),
    "a detach": (stepping(lambda state, t: state.detach()), _DELTA, "`detach`"),
    "a block with no gradient": (stepping(_without_gradient), _DELTA, "changes gradients"),
    "a custom gradient": (stepping(lambda state, t: _Halved.apply(state)), _DELTA, "changes gradients"),
    "a reversed gradient": (stepping(lambda state, t: _Reversed.apply(state)), _DELTA, "changes gradients"),
    "a smooth cap": (stepping(lambda state, t: state / (1 + (state / 1e3) ** 4)), _DELTA, "differs"),
    "a magnitude": (stepping(lambda state, t: (state.square().log() / 2).exp()), _DELTA, "not computed"),
    "one length": (
        lambda q, *args: delta_loop(q * (2 if len(q[0]) == 7 else 1), *args),
        _DELTA,
        "for 7 tokens",
    ),
    "a rare draw": (stepping(lambda state, t: state * (random.random() > 1e-9)), _DELTA, "random"),
    "a branch on data": (
        stepping(lambda state, t: state / 2 if state.max() > 1e4 else state),
        _DELTA,
        "value in Python",
    ),
    "the length's logarithm": (
        lambda q, *args: quadratic(q * max(1.0, math.log2(q.shape[2]) / 9), *args),
        "Q K V G",
        "computes with",
    ),
    "the same by NumPy": (
        lambda q, *args: quadratic(q * max(1.0, np.log2(q.shape[2]) / 9), *args),
        "Q K V G",
        "computes with",
    ),
    "a far `len`": (lambda q, *args: delta_loop(q * (1 + (len(q[0]) > 1e3)), *args), _DELTA, "limit"),
    "capped scores": (lambda q, k, v: _capped(q @ k.mT).tril() @ v, "Q K V", "a cap"),
    "a soft threshold": (
        lambda q, k, v, g, z: quadratic(q, k, v / (1 + (10 * (z[..., None] - 20)).exp()), g),
        "Q K V G RAW",
        "threshold",
    ),
    "masked scores": (
        lambda q, k, v, mask: torch.where(mask[:, None, None], q @ k.mT, 0.0).tril() @ v,
        "Q K V mask",
        "`where`",
    ),
    "not causal": (lambda q, k, v: q @ (k.mT @ v), "Q K V", "no dimension"),
    "not its own token": (lambda q, k, v: (q @ k.mT).tril(-1) @ v, "Q K V", "first result"),
    "a decay for each value channel": (_decay_for_values, "q k v channels", "second token"),
    "a factor of any sign": (with_factor(lambda x: x), "q k v raw", "logarithm"),
    "a factor that may be negative": (with_factor(lambda x: 1 - 0.5 * x.exp()), "q k v raw", "logarithm"),
}
