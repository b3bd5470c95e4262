"""Inputs and the oracle that the attention tests share."""

import torch

from fusion_backend.lowerings.attention.functions import attention_reference

TOLERANCE = {"atol": 1e-3, "rtol": 1e-2}


def quantised(shape, dtype=torch.int8, device="cpu"):
    """Standard normal data as codes, with one float32 scale per last dimension."""
    x = torch.randn(shape, device=device)
    scales = x.abs().amax(-1) / (127 if dtype == torch.int8 else 448)
    x = x / scales[..., None]
    return (x.round() if dtype == torch.int8 else x).to(dtype), scales


def decode_inputs(
    lengths=(70, 7), capacity=80, heads=(4, 2), size=32, dtype=torch.bfloat16, codes=torch.int8, device="cpu"
):
    """`q, k, v, ks, vs, used`, as `ops.attention` takes them."""
    (k, ks), (v, vs) = (quantised((len(lengths), capacity, heads[1], size), codes, device) for _ in "kv")
    q = torch.randn(len(lengths), heads[0], size, device=device).to(dtype)
    return [q, k, v, ks, vs, torch.tensor(lengths, dtype=torch.int32, device=device)]


def poisoned(inputs):
    """The inputs with NaN and infinite scales past each length."""
    q, k, v, ks, vs, used = inputs
    past = (torch.arange(k.shape[1], device=k.device) >= used[:, None])[..., None]
    return [q, k, v, ks.masked_fill(past, torch.nan), vs.masked_fill(past, torch.inf), used]


def assert_attends(actual, q, k, v, ks, vs, used, scale=None, unit=1.0):
    """`actual` is within the tolerance of the float64 result, both counted in `unit`."""
    exact = attention_reference(
        q.double(), k, v, ks.double(), vs.double(), used, scale or q.shape[-1] ** -0.5
    )
    assert actual.dtype == q.dtype
    torch.testing.assert_close(actual.double() / unit, exact / unit, **TOLERANCE)
