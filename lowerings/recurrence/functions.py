"""The recurrence as a plain function."""

from __future__ import annotations

from typing import Any

import torch

from fusion_backend import arguments
from fusion_backend.lowerings.recurrence.layer import LARGEST_HEAD, Layer, Tensors
from fusion_backend.lowerings.recurrence.op import Recurrence


def recurrence(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    decay: torch.Tensor | None = None,
    beta: torch.Tensor | None = None,
    state: torch.Tensor | None = None,
    *,
    delta_rule: bool = False,
    scale: float = 1.0,
    query_epsilon: float | None = None,
    key_epsilon: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result `[B, T, H, V]` and the float32 last state `[B, H, K, V]` of the recurrence that `Layer` defines.

    `q` and `k` are `[B, T, G, K]`, where `G` divides `H`, and `v` is `[B, T, H, V]`. `decay` is a logarithm,
    `[B, T, H]` or `[B, T, H, K]`; `beta` is `[B, T, H]`, and `state` `[B, H, K, V]`. Any strides will do.
    """
    optional = {"decay": decay, "beta": beta, "state": state}
    tensors = {"q": q, "k": k, "v": v} | {name: t for name, t in optional.items() if t is not None}
    arguments.check_floats(**tensors)
    if out_dtype not in (None, *arguments.FLOATS):
        raise TypeError(f"out_dtype must be bfloat16, float16 or float32, not {out_dtype}")
    fields = (
        *_sizes(tensors),
        tuple((name, tensor.dtype) for name, tensor in tensors.items()),
        out_dtype or v.dtype,
        decay is not None and decay.dim() == 4,
        bool(delta_rule),
        arguments.number("scale", scale),
        None if query_epsilon is None else arguments.number("query_epsilon", query_epsilon),
        None if key_epsilon is None else arguments.number("key_epsilon", key_epsilon),
    )
    if not arguments.runs_kernels(v):
        return Layer(*fields).reference(tensors)
    out, last_state = _op(*fields)(*tensors.values())
    return out, last_state


def _sizes(tensors: Tensors) -> tuple[int, int, int, int]:
    """The heads, the heads of keys, and the channels of a key and of a value. It checks every shape."""
    for name in ("k", "v"):
        if tensors[name].dim() != 4:
            raise ValueError(
                f"{name} must be [batch, length, heads, channels], not {list(tensors[name].shape)}"
            )
    batch, length = tensors["v"].shape[:2]
    heads, values = map(arguments.static, tensors["v"].shape[2:])
    key_heads, keys = map(arguments.static, tensors["k"].shape[2:])
    if not 0 < key_heads <= heads or heads % key_heads:
        raise ValueError(f"the {key_heads} heads of k must divide the {heads} heads of v")
    if not (0 < keys <= LARGEST_HEAD and 0 < values <= LARGEST_HEAD):
        raise ValueError(f"a head must have 1 to {LARGEST_HEAD} channels; k has {keys} and v has {values}")
    has_channels = "decay" in tensors and tensors["decay"].dim() == 4
    shapes = {
        "q": (batch, length, key_heads, keys),
        "k": (batch, length, key_heads, keys),
        "decay": (batch, length, heads, keys) if has_channels else (batch, length, heads),
        "beta": (batch, length, heads),
        "state": (batch, heads, keys, values),
    }
    for name, shape in shapes.items():
        if name in tensors:
            arguments.check_shape(name, tensors[name], shape)
    return heads, key_heads, keys, values


@arguments.op_factory
def _op(*fields: Any) -> Recurrence:
    return Recurrence(Layer(*fields))
