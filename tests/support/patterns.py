"""Small users' patterns, their replacements and their inputs."""

import contextlib

import torch
import torch.nn.functional as F

from fusion_backend import register_pattern, unregister_pattern

ran = []


@torch.library.custom_op("test_patterns::swiglu", mutates_args=())
def swiglu_op(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    ran.append(gate.shape)
    return (F.silu(gate) * up).contiguous()


@swiglu_op.register_fake
def _(gate, up):
    return gate.new_empty(torch.broadcast_shapes(gate.shape, up.shape))


def swiglu(gate, up):
    return F.silu(gate) * up


def two(*shape):
    return torch.randn(shape or (4, 8)), torch.randn(shape or (4, 8))


@contextlib.contextmanager
def registered(pattern, example_inputs=two, replacement=None, name="mine", **kwargs):
    """Yields the arguments of each traced call of the replacement, which by default is the pattern."""
    seen = []

    def spy(*args):
        seen.append(args)
        return (replacement or pattern)(*args)

    register_pattern(name=name, example_inputs=example_inputs, replacement=spy, **kwargs)(pattern)
    try:
        yield seen
    finally:
        unregister_pattern(name)


def rms_norm(x, weight, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


_library = torch.library.Library("test_patterns", "FRAGMENT")  # as in a C++ extension: no version is counted
_library.define("gate_(Tensor gate, Tensor(a!) up) -> ()")
torch.library.register_fake("test_patterns::gate_", lambda gate, up: None, lib=_library)


@torch.library.impl(_library, "gate_", "CompositeExplicitAutograd")
def _(gate, up):
    up.data.mul_(F.silu(gate))


def by_an_extension(gate, up):
    torch.ops.test_patterns.gate_(gate, up)
    return up


OVERWRITING = {
    "in place": lambda gate, up: up.mul_(F.silu(gate)),
    "through a view": lambda gate, up: torch.mul(up, F.silu(gate), out=up[...]),
    "an extension": by_an_extension,
}
