"""mHC's relatives on 8192 tokens of width 4096 in bfloat16: forward, and with the backward pass.

The first three are layers of the `hyper-connections` package, unedited. The sublayer only doubles its input.
"""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.lowerings.mhc import tiles
from tools.cases import Case, Search
from tools.cases.mhc import pre

BATCH, TOKENS, HIDDEN, STREAMS, BLOCKS = 2, 4096, 4096, 4, 8


def random(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype) * scale


def residual() -> Tensor:
    return random(BATCH, TOKENS, STREAMS, HIDDEN)


@torch.library.custom_op("benchmark::sublayer", mutates_args=(), schema="(Tensor x) -> Tensor")
def sublayer(x: Tensor) -> Tensor:
    """No compiler can fuse the steps before and after it into one, as none can across a real sublayer."""
    return (x * 2).contiguous()


sublayer.register_fake(lambda x: x.new_empty(x.shape))
sublayer.register_autograd(lambda ctx, grad: sublayer(grad))


def from_package(module: str, name: str) -> tuple[Callable[..., Tensor], Callable[[], list[Tensor]]]:
    """The layer as a function of its input and its parameters, and those."""
    layer = getattr(importlib.import_module(f"hyper_connections.{module}"), name)(
        STREAMS, dim=HIDDEN, branch=sublayer, layer_index=0
    )
    names = [name for name, _ in layer.named_parameters()]

    def function(x: Tensor, *parameters: Tensor) -> Tensor:
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    def inputs() -> list[Tensor]:
        x = residual() if module == "mHCv2" else random(BATCH * STREAMS, TOKENS, HIDDEN)
        return [x, *(p.detach().to(x) + random(*p.shape, scale=0.02) for p in layer.parameters())]

    return function, inputs


def attention_residual(blocks: Tensor, query: Tensor, gain: Tensor) -> Tensor:
    weights = torch.einsum("h,nbth->nbt", query, F.rms_norm(blocks, gain.shape, gain, 1e-6)).softmax(0)
    return torch.einsum("nbt,nbth->bth", weights, blocks)


def one_product(x: Tensor, weights: Tensor, post: Tensor) -> Tensor:
    """`weights[..., n, 1 + n]` gives the mix and the carried streams at once."""
    both = torch.einsum("...ij,...ih->...jh", weights.to(x.dtype), x)
    return both[..., 1:, :] + post.to(x.dtype)[..., None] * sublayer(both[..., :1, :])


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(F.rms_norm(x.flatten(-2).to(weight.dtype), weight.shape[1:], eps=1e-6), weight)


def permutations(x: Tensor, weight: Tensor, orders: Tensor) -> Tensor:
    m = logits(x, weight)
    comb = torch.einsum("...p,pij->...ij", m[..., 8:].softmax(-1), orders.detach())
    return one_product(x, torch.cat([m[..., :4, None].sigmoid(), comb], -1), 2 * m[..., 4:8].sigmoid())


def with_bias(x: Tensor, weight: Tensor, scale: Tensor, base: Tensor, bias: Tensor) -> Tensor:
    post, comb, mixed = pre(x, weight, scale, base)
    spread = post * sublayer(mixed)[..., None, :] + post * bias
    return (spread + (comb[..., None] * x[..., None, :]).sum(-3)).to(x.dtype)


def with_gates(
    compute: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor, earlier: Tensor | None = None
) -> Tensor:
    gates = compute(logits(x, weight))
    mixed = ((gates[..., :4] if earlier is None else earlier)[..., None] * x).sum(-2).to(x.dtype)
    carried = (gates[..., 8:].unflatten(-1, (4, 4, 1)) * x[..., None, :]).sum(-3)
    return (gates[..., 4:8, None] * sublayer(mixed)[..., None, :] + carried).to(x.dtype)


def plain_gates(m: Tensor) -> Tensor:
    comb = m[..., 8:].unflatten(-1, (4, 4)).softmax(-1).softmax(-2)
    return torch.cat([m[..., :8].sigmoid(), comb.flatten(-2)], -1)


@torch.library.custom_op("benchmark::gates", mutates_args=(), schema="(Tensor m) -> Tensor")
def gates_op(m: Tensor) -> Tensor:
    return m.sigmoid()


gates_op.register_fake(torch.empty_like)
gates_op.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0] * (1 - ctx.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Part of the input serves as the gradient of the result."""

    def run(*inputs: Tensor) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        grad = inputs[0] if inputs[0].shape == out.shape else inputs[0][0]
        return [out.detach(), *torch.autograd.grad(out, leaves, grad, materialize_grads=True)]

    return run


def _pooled(result: Any) -> list[Tensor]:
    """With the smallest gradients as one vector. A scalar's error is a single draw, and eager's may be 0 by chance."""
    tensors = [result] if isinstance(result, Tensor) else result
    small = [tensor.float().flatten() for tensor in tensors if tensor.numel() < 16]
    return [tensor for tensor in tensors if tensor.numel() >= 16] + ([torch.cat(small)] if small else [])


def check(function: Callable[..., Any], result: Any, inputs: Sequence[Tensor]) -> None:
    """Against float32, by the norm of the error: at most twice eager's, or a rounding."""
    found = (result, function(*inputs), function(*(tensor.float() for tensor in inputs)))
    for ours, eager, oracle in zip(*map(_pooled, found), strict=True):
        error, baseline = (ours - oracle).norm(), (eager - oracle).norm()
        assert error <= 2 * baseline + 2**-8 * oracle.norm(), f"off by {error:.3g}; eager by {baseline:.3g}"


def _relatives() -> Iterator[tuple[str, Callable[..., Tensor], Callable[[], Sequence[Tensor]]]]:
    wide = functools.partial(random, dtype=torch.float32)

    def weight(rows: int) -> Tensor:
        return wide(rows, STREAMS * HIDDEN, scale=0.01)

    def orders() -> Tensor:
        return torch.eye(STREAMS, device="cuda")[torch.tensor([*itertools.permutations(range(STREAMS))])]

    yield "hyper", *from_package("hyper_connections", "HyperConnections")
    yield (
        "manifold",
        *from_package("manifold_constrained_hyper_connections", "ManifoldConstrainedHyperConnections"),
    )
    yield "manifold_v2", *from_package("mHCv2", "ManifoldConstrainedHyperConnections")
    yield (
        "attention_residual",
        attention_residual,
        lambda: [
            random(BLOCKS, BATCH, TOKENS, HIDDEN),
            random(HIDDEN, scale=0.02),
            1 + random(HIDDEN, scale=0.1),
        ],
    )
    yield "permutations", permutations, lambda: [residual(), weight(32), orders()]
    yield "static", one_product, lambda: [residual(), wide(STREAMS, STREAMS + 1), wide(STREAMS)]
    yield "bias", with_bias, lambda: [residual(), weight(24), wide(3), wide(24), random(HIDDEN)]
    yield "custom_op", functools.partial(with_gates, gates_op), lambda: [residual(), weight(24)]
    yield (
        "shifted",
        functools.partial(with_gates, plain_gates),
        lambda: [residual(), weight(24), wide(BATCH, TOKENS, STREAMS)],
    )


def cases() -> Iterator[Case]:
    for name, function, inputs in _relatives():
        # Forward, the streams are read once and the result is written once.
        moved = 2 * BATCH * TOKENS * HIDDEN * (BLOCKS + 1 if name == "attention_residual" else 2 * STREAMS)
        for suffix, runs, passes in (("", lambda run: run, 1.0), ("/training", with_gradients, 2.5)):
            checked = functools.partial(check, runs(function))
            yield Case(f"relatives/{name}{suffix}", function, inputs, checked, int(moved * passes), runs=runs)


def searches() -> Iterator[Search]:
    forward, training = (case for case in cases() if "attention_residual" in case.name)
    choices = {"elements": (4096, 8192, 16384, 32768), "num_warps": (4, 8, 16)}
    yield Search(tiles.ONE_PASS, choices, [forward])
    yield Search(tiles.ONE_PASS_GRADIENT, choices, [training])
