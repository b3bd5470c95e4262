"""Inputs for each kind of recurrence, and a check of the op against its definition in float64."""

import contextlib
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering

from fusion_backend.lowerings.recurrence.functions import recurrence
from fusion_backend.lowerings.recurrence.layer import Layer
from fusion_backend.testing import interpret, through_inductor
from tests.support.running import gradients

NORMED_DELTA_RULE = {"delta_rule": True, "query_epsilon": 1e-6, "key_epsilon": 1e-6}
# Each kind has a decay for each "head", each "channel" or None; whether it has a beta; and its options.
KINDS = {
    "gated_delta": ("head", True, NORMED_DELTA_RULE),
    "kda": ("channel", True, NORMED_DELTA_RULE),
    "delta": (None, True, NORMED_DELTA_RULE),
    "mamba": ("head", True, {"out_dtype": torch.float32}),
    "gla": ("channel", False, {}),
    "linear": (None, False, {}),
}


def layer(
    kind, length=70, heads=(2, 1), sizes=(16, 16), dtype=torch.bfloat16, batch=1, state=True, device="cpu"
):
    """The tensors and the options of a call. `heads` are of values and of keys; `sizes` of keys and of values."""
    decay, has_beta, options = KINDS[kind]
    tokens = (batch, length, heads[0])
    tensors = {name: torch.randn(batch, length, heads[1], sizes[0], dtype=dtype) for name in "qk"}
    tensors["v"] = torch.randn(*tokens, sizes[1], dtype=dtype)
    if decay:
        tensors["decay"] = -0.4 * torch.rand(*tokens, *sizes[:1] * (decay == "channel")) ** 3
    if has_beta:
        tensors["beta"] = torch.rand(tokens, dtype=dtype)
    if state:
        tensors["state"] = torch.randn(batch, heads[0], *sizes)
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    return tensors, {"scale": sizes[0] ** -0.5, "out_dtype": dtype, **options}


def with_kernels(tensors, options):
    with interpret():
        return recurrence(**tensors, **options)


@contextlib.contextmanager
def inductors_modules(device):
    """Inside, Inductor's own module launches the kernels on either device. Yields the source of each module."""
    if device == "cpu":
        with interpret(), through_inductor() as modules:
            yield modules
    else:
        modules = []
        with mock.patch.object(GraphLowering, "save_output_code", modules.append):
            yield modules


def by_definition(tensors, options):
    """In float32, or in float64 if the tensors are."""
    k, v = tensors["k"], tensors["v"]
    has_channels = "decay" in tensors and tensors["decay"].dim() == 4
    options = options | {"out_dtype": v.dtype} if v.dtype == torch.float64 else options
    return Layer(v.shape[2], *k.shape[2:], v.shape[3], (), channel_decay=has_channels, **options).reference(
        tensors
    )


def results(function, tensors, options, trains=True):
    """The result and the last state by name; with `trains`, also the gradient of each tensor."""
    if not trains:
        return dict(zip(("out", "last_state"), function(tensors, options), strict=True))
    leaves = [tensor.detach().requires_grad_() for tensor in tensors.values()]
    found = gradients(lambda *own: function(dict(zip(tensors, own, strict=True)), options), *leaves)
    return dict(zip(("out", "last_state", *(f"grad_{name}" for name in tensors)), found, strict=True))


def assert_accurate_layer(tensors, options, trains=True, function=with_kernels):
    """In norm: within 0.6% of float64 if q, k and v have 16 bits, and else within twice the definition's own error."""
    found = {name: value.cpu() for name, value in results(function, tensors, options, trains).items()}
    tensors = {
        name: tensor.cpu() for name, tensor in tensors.items()
    }  # The definition makes many tiny launches.
    eager = results(by_definition, tensors, options, trains)
    oracle = results(by_definition, {name: t.double() for name, t in tensors.items()}, options, trains)
    is_narrow = all(tensors[name].itemsize == 2 for name in "qkv")
    for name, exact in oracle.items():
        assert (found[name].dtype, found[name].shape) == (eager[name].dtype, eager[name].shape), name
        error, baseline = ((own[name].double() - exact).norm() for own in (found, eager))
        rounding = torch.finfo(found[name].dtype).eps * exact.norm()
        allowed = 0.006 * exact.norm() if is_narrow else 2 * baseline + rounding
        assert error <= allowed, (
            f"{name} is off by {error / exact.norm():.2g}, eager by {baseline / exact.norm():.2g}"
        )
