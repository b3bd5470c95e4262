"""The format `fusion2`: each call of `ops` is one custom op, `fusion2::<name>`, that holds only its arguments.

Stored programs rely on these schemas. An argument may be added at the end, with a default; nothing else may change.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusion_backend import arguments, ops
from fusion_backend._torch import eager
from fusion_backend.codegen.op import WRAPPED, recomputed_gradients

Function = TypeVar("Function", bound=Callable[..., Any])


def differentiated(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for a backward pass.

    Another compiler that traces this would cache our kernels' keys past an upgrade, so it gets plain PyTorch.
    """
    with arguments.without_kernels() if eager.in_dispatch_mode() else contextlib.nullcontext():
        return function(*args)


def _stored(schema: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Defines the op that calls a function. `fake` takes the same arguments, and allocates the results."""

    def define(function: Function) -> Function:
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.constants = {at: arg for at, arg in enumerate(inputs) if not isinstance(arg, Tensor)}
            ctx.save_for_backward(*(arg for arg in inputs if isinstance(arg, Tensor)))

        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            tensors, every = ctx.saved_tensors, range(len(ctx.needs_input_grad))
            places = [at for at in every if at not in ctx.constants]

            def again(*tensors: Tensor) -> Sequence[Tensor]:
                args = ctx.constants | dict(zip(places, tensors, strict=True))
                results = differentiated(function, *(args[at] for at in every))
                return [results] if isinstance(results, Tensor) else results

            with eager.without_autocast(tensors[0].device):
                found = recomputed_gradients(
                    again, tensors, grads, [ctx.needs_input_grad[at] for at in places]
                )
            return tuple(map(dict(zip(places, found, strict=True)).get, every))

        name = function.__name__
        op = torch.library.custom_op(f"fusion2::{name}", function, mutates_args=(), schema=schema)
        op.register_fake(fake)
        op.register_autograd(backward, setup_context=setup_context)
        WRAPPED[getattr(torch.ops.fusion2, name).default] = function
        return function

    return define


def _like(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.new_empty(tensor.shape)


@_stored(
    "(Tensor q, Tensor k, Tensor v, Tensor ks, Tensor vs, Tensor used, int? parts, float scale) -> Tensor",
    _like,
)
def attention(
    q: Tensor, k: Tensor, v: Tensor, ks: Tensor, vs: Tensor, used: Tensor, parts: int | None, scale: float
) -> Tensor:
    return ops.attention(q, k, v, ks, vs, used, parts, scale=scale).contiguous()


def _empty_product(expr: str, a: Tensor, b: Tensor, c: Tensor | None, dtype: torch.dtype) -> Tensor:
    operands, result = expr.split("->")
    pairs = zip(operands.replace(",", ""), [*a.shape, *b.shape], strict=True)
    sizes = {letter: size for letter, size in pairs if size != 1}
    return a.new_empty([sizes.get(letter, 1) for letter in result], dtype=dtype)


@_stored("(str expr, Tensor a, Tensor b, Tensor? c, ScalarType dtype) -> Tensor", _empty_product)
def einsum(expr: str, a: Tensor, b: Tensor, c: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`expr` has an arrow and a letter for each dimension. `dtype` is that of `d`."""
    return ops.einsum(expr, a, b, _empty_product(expr, a, b, c, dtype), c)


@_stored(
    "(Tensor a, Tensor b, Tensor? bias) -> Tensor",
    lambda a, b, bias: a.new_empty([*a.shape[:-1], b.shape[1]]),
)
def matmul_persistent(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return ops.matmul_persistent(a, b, bias).contiguous()


@_stored("(Tensor x, int dim) -> Tensor", _like)
def log_softmax(x: Tensor, dim: int) -> Tensor:
    return ops.log_softmax(x, dim).contiguous()


def _empty_mean(x: Tensor, dim: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    shape = [1 if at in dim else size for at, size in enumerate(x.shape) if keepdim or at not in dim]
    return x.new_empty(shape, dtype=dtype)


@_stored("(Tensor x, int[] dim, bool keepdim, ScalarType dtype) -> Tensor", _empty_mean)
def mean_dim(x: Tensor, dim: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    """`dim` lists every dimension that is averaged, counted from the front."""
    return ops.mean_dim(x, dim, keepdim, dtype).contiguous()


def _empty_pre_step(residual: Tensor, *_: Any) -> tuple[Tensor, ...]:
    *lead, n, hidden = residual.shape
    post, comb = (residual.new_empty([*lead, n, width], dtype=torch.float32) for width in (1, n))
    return post, comb, residual.new_empty([*lead, hidden])


@_stored(
    "(Tensor residual, Tensor fn, Tensor mhc_scale, Tensor mhc_base, float rms_eps, float mhc_pre_eps, "
    "float mhc_sinkhorn_eps, float mhc_post_mult_value, int sinkhorn_repeat, int? n_splits) "
    "-> (Tensor, Tensor, Tensor)",
    _empty_pre_step,
)
def mhc_pre_big_fuse(*args: Any) -> tuple[Tensor, ...]:
    return tuple(result.contiguous() for result in ops.mhc_pre_big_fuse(*args))


@_stored(
    "(Tensor layer_output, Tensor residual, Tensor post_mix, Tensor comb_mix) -> Tensor",
    lambda layer_output, residual, *_: _like(residual),
)
def mhc_post(layer_output: Tensor, residual: Tensor, post_mix: Tensor, comb_mix: Tensor) -> Tensor:
    return ops.mhc_post(layer_output, residual, post_mix, comb_mix).contiguous()
