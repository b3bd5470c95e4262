"""Decode steps as people write them. Their arguments have a length of 1."""

import torch
import torch.nn.functional as F

from tests.support.recurrence.spellings import kimi, nemotron, qwen


def qwen_step(q, k, v, g, beta, state):
    q, k = (x.repeat_interleave(2, 2) for x in (q, k))
    out, new = qwen.torch_recurrent_gated_delta_rule(q, k, v, g, beta, state, True, True)
    return out, state.copy_(new) * 1


def kimi_step(q, k, v, g, beta, state):
    return kimi.recurrent_kimi_delta_attention(q, k, v, g, beta, state, True, True)


def mamba_step(x, dt, a, b, c, d, state):
    a, d = a[:, None, None].expand(state.shape[1:]), d[:, None].expand(state.shape[1:3])
    dt = dt.mT.expand(state.shape[:3])
    return nemotron.mamba2_selective_state_update(state, x[:, 0], dt, a, b[:, 0], c[:, 0], d, d, True)


def step(q, k, v, g, beta, state, *, kept=torch.exp, predicted=lambda state, k: (state * k).sum(-2)):
    q, k, v, g, beta = (x[:, 0] for x in (q, k[..., None], v, g[..., None, None], beta[..., None]))
    state = kept(g) * state
    state = (beta * (v - predicted(state, k)))[:, :, None] * k + state
    return (q[..., None] * state).sum(-2), state


def by_einsum(q, k, v, g, beta, state):
    q, k, v, g, beta = (x[:, 0] for x in (q, k, v, g, beta))
    state = state * g.exp()[..., None, None]
    update = (v - torch.einsum("bhk,bhkv->bhv", k, state)) * beta[..., None]
    state = state + torch.einsum("bhk,bhv->bhkv", k, update)
    return torch.einsum("bhk,bhkv->bhv", q, state), state


def retention(q, k, v, state):
    q, k, v = (F.elu(x).transpose(1, 2) for x in (q, k, v))
    state = 0.9 * state + k.mT @ v
    return q @ state, state


DELTA = "q k v g beta state"
STEPS = {
    "Qwen3.5": (qwen_step, "shared shared v g beta state"),
    "Kimi": (kimi_step, "q k v channels beta state"),
    "Mamba-2": (mamba_step, "v raw rate shared shared rate flipped"),
    "commuted": (step, DELTA),
    "einsum": (by_einsum, DELTA),
    "retention": (retention, "q k v state"),
}
