"""What a recurrence computes: its sizes, its kind, and its definition in plain PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix

BATCH, LENGTH = ix.size_symbol("batches"), ix.size_symbol("length")
LARGEST_HEAD = 256  # channels of a key or a value

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Layer:
    """A recurrence over any batch and length. Each head has a state `S[K, V]`, and does this for each token:

        S = diag(exp(decay)) S
        u = beta (v - Sᵀ k)   under the delta rule;   u = beta v   without it
        S = S + k uᵀ
        out = scale Sᵀ q

    An epsilon that is not None first replaces its `q` or `k` by `x / sqrt(|x|² + epsilon)`.
    """

    heads: int
    key_heads: int  # of queries and keys. Each serves `heads // key_heads` neighbouring heads.
    key_size: int
    value_size: int
    # Of q, k and v, and then of those of decay, beta and state that it has.
    dtypes: tuple[tuple[str, torch.dtype], ...]
    out_dtype: torch.dtype
    channel_decay: bool = False  # whether each key channel has its own decay
    delta_rule: bool = False
    scale: float = 1.0
    query_epsilon: float | None = None
    key_epsilon: float | None = None

    @property
    def inputs(self) -> dict[str, Buffer]:
        tokens = (BATCH, LENGTH, self.heads)
        shapes = {
            "q": (BATCH, LENGTH, self.key_heads, self.key_size),
            "k": (BATCH, LENGTH, self.key_heads, self.key_size),
            "v": (*tokens, self.value_size),
            "decay": (*tokens, self.key_size) if self.channel_decay else tokens,
            "beta": tokens,
            "state": (BATCH, self.heads, self.key_size, self.value_size),
        }
        return {name: Buffer(name, shapes[name], dtype) for name, dtype in self.dtypes}

    def reference(self, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """The result and the last state, token by token: in float32, or in float64 if `v` is."""
        wide = torch.promote_types(tensors["v"].dtype, torch.float32)
        given = {name: tensor.to(wide) for name, tensor in tensors.items()}
        q, k = (
            _normalised(given[name], epsilon).repeat_interleave(self.heads // self.key_heads, 2)
            for name, epsilon in (("q", self.query_epsilon), ("k", self.key_epsilon))
        )
        v = given["v"]
        state = given.get("state", v.new_zeros(v.shape[0], self.heads, self.key_size, self.value_size))
        results = [v[:, :0]]
        for t in range(v.shape[1]):
            if "decay" in given:
                kept = given["decay"][:, t].exp()
                state = state * (kept[..., None] if self.channel_decay else kept[..., None, None])
            key, update = k[:, t, ..., None], v[:, t]
            if self.delta_rule:
                update = update - (state * key).sum(-2)
            if "beta" in given:
                update = update * given["beta"][:, t, :, None]
            state = state + key * update[..., None, :]
            results.append((state * q[:, t, ..., None]).sum(-2)[:, None] * self.scale)
        return torch.cat(results, 1).to(self.out_dtype), state.clone()


def _normalised(x: torch.Tensor, epsilon: float | None) -> torch.Tensor:
    return x if epsilon is None else x * (x.square().sum(-1, keepdim=True) + epsilon).rsqrt()
