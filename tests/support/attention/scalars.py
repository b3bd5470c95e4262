"""Attention whose scale is a scalar of another type."""

import numpy as np
import torch

from tests.support.attention.caches import quantised


def attend(scale, q, k, v, s):
    return scale(q @ (k * s).mT).softmax(-1) @ (v * s)


def cache_inputs(device="cpu"):
    (k, s), (v, _) = (quantised((1, 2, 16, 16), device=device) for _ in "kv")
    return torch.randn(1, 2, 1, 16, device=device), k, v, s[..., None]


STORED, TEMPERATURE = 1 / np.sqrt(16), torch.tensor(4.0, dtype=torch.float64)
SCALES = {
    "computed by NumPy": lambda scores: scores / np.sqrt(scores.shape[-1]),
    "inverted by NumPy": lambda scores: scores * (1 / np.sqrt(16)),
    "stored by NumPy": lambda scores: scores * STORED,
    "a float64 tensor": lambda scores: scores / TEMPERATURE,
    "computed in float64": lambda scores: scores / TEMPERATURE.square().sqrt(),
}
