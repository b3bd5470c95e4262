"""ATen's reducing ops, written with the invariant kernels.

Each function takes the op's arguments by their names in its schema, with `self` and `input` as `x`.
One that returns `NotImplemented` has the op opened into the simpler ones that it is made of.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusion_backend import arguments
from fusion_backend.ir import algebra
from fusion_backend.lowerings.attention import sdpa
from fusion_backend.lowerings.attention.segment import WIDEST
from fusion_backend.lowerings.einsum import functions as contractions
from fusion_backend.lowerings.einsum import notation
from fusion_backend.lowerings.experts.grouped_mm import grouped_product, grouped_sums
from fusion_backend.lowerings.invariant.functions import Dims, converted, softmax, total

SUBSTITUTES: dict[str, Callable[..., Any]] = {}

contract = functools.partial(contractions.contract, kernels=True)


def substitutes(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        SUBSTITUTES.update(dict.fromkeys(names, function))
        return function

    return register


@substitutes("matmul", "mm", "bmm", "mv", "dot", "vdot")
def _matmul(x: Tensor, out_dtype: torch.dtype | None = None, **second: Tensor) -> Tensor:
    [y] = second.values()
    if min(x.dim(), y.dim()) > 1 and guard_or_false(x.shape[-1] == 1) and out_dtype is None:
        return x * y  # Nothing is summed, and Inductor can fuse it.
    left, rows = ("k", "") if x.dim() == 1 else ("...mk", "m")
    right, columns = ("k", "") if y.dim() == 1 else ("...kn", "n")
    return contract(
        f"{left},{right}->{'...' if rows or columns else ''}{rows}{columns}", x, y, dtype=out_dtype
    )


@substitutes("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return contract("...k,nk->...n" if weight.dim() == 2 else "...k,k->...", x, weight, bias, dtype=x.dtype)


def _added(expr: str) -> Callable[..., Tensor]:
    def product(x: Tensor, beta: Any, alpha: Any, out_dtype: Any = None, **factors: Tensor) -> Tensor:
        a, b = factors.values()
        alpha = arguments.number("alpha", alpha)
        added = functools.partial(contract, expr, bias=x, dtype=out_dtype or a.dtype, beta=beta)
        late = added(a, b, alpha=alpha)
        if a.dtype == torch.float16 or not algebra.is_extreme(alpha):
            return late
        # The sum may leave float32's range before `alpha` brings it back, where eager's does not.
        root = 2.0 ** int(math.log2(abs(alpha)) / 2)
        with torch.no_grad():
            early = added(a * root, b * root, alpha=alpha / root**2)
            is_better = early.isfinite() if root > 1 else early.isfinite() & ~late.isfinite()
        return _Corrected.apply(late, is_better, early)

    return product


class _Corrected(torch.autograd.Function):
    """`x` with other values in some places, and its own gradient in all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, values: Tensor) -> Tensor:
        return torch.where(places, values, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


SUBSTITUTES.update(
    addmm=_added("mk,kn->mn"),
    addmv=_added("mk,k->m"),
    addbmm=_added("bmk,bkn->mn"),
    baddbmm=_added("bmk,bkn->bmn"),
)


@substitutes("einsum")
def _einsum(equation: str, tensors: Sequence[Tensor], path: Any) -> Any:
    if len(tensors) == 2 and not isinstance(
        labels := notation.parse(equation, *map(Tensor.dim, tensors)), str
    ):
        left, right, result = map(set, labels)
        distinct = (len(left), len(right)) == tuple(map(len, labels[:2]))
        if distinct and left - result and left - result == right - result:
            return contract(equation, *tensors)
    return NotImplemented


@substitutes("_grouped_mm")
def _grouped_mm(x: Tensor, mat2: Tensor, offs: Tensor | None, bias: None, out_dtype: Any) -> Tensor:
    """PyTorch takes no bias, and no `out_dtype` but that of `x`."""
    if offs is None:
        return _matmul(x, mat2=mat2)
    if x.dim() == 3:
        return grouped_product(mat2.mT, x.mT, offs).mT
    return grouped_product(x, mat2, offs) if mat2.dim() == 3 else grouped_sums(x.mT, mat2, offs)


@substitutes("sum")
def _sum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None, correction: float | None = None
) -> Tensor:
    dtype = dtype or x.dtype
    return total(converted(x, dtype), dim, keepdim, dtype, correction=correction)


SUBSTITUTES.update(
    mean=functools.partial(_sum, correction=0.0),
    nansum=lambda x, **rest: _sum(torch.where(x.isnan(), 0, x), **rest),
)


def _moments(
    x: Tensor, dim: Dims = None, keepdim: bool = False, unbiased: bool = True, correction: Any = None
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, in float32."""
    correction = float(unbiased) if correction is None else arguments.number("correction", correction)
    mean = total(x, dim, keepdim, correction=0.0)
    # The variance is least at the mean, so no gradient flows through the centre.
    return total(x, dim, keepdim, correction=correction, squared=True, centre=mean.detach()), mean


def _power(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent` with a gradient of 0 at 0, as in `std` and the norms."""
    return torch.where(x == 0, 0.0 if exponent > 0 else math.inf, torch.where(x == 0, 1.0, x) ** exponent)


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def spread(x: Tensor, **rest: Any) -> Any:
        variance, mean = _moments(x, **rest)
        result = (_power(variance, 0.5) if root else variance).to(x.dtype)
        return (result, mean.to(x.dtype)) if with_mean else result

    return spread


SUBSTITUTES.update(
    var=_spread(root=False, with_mean=False),
    std=_spread(root=True, with_mean=False),
    var_mean=_spread(root=False, with_mean=True),
    std_mean=_spread(root=True, with_mean=True),
)


@substitutes("linalg_vector_norm")
def _norm(x: Tensor, ord: Any, dim: Dims, keepdim: bool, dtype: Any) -> Tensor:
    dtype, order = dtype or x.dtype, arguments.number("ord", ord)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), () if dim is None else dim, keepdim).to(
            dtype
        )
    if order == 2:
        return _power(total(x, dim, keepdim, squared=True), 0.5).to(dtype)
    if order == 1:
        return total(x.abs(), dim, keepdim, dtype)
    if order == 0:  # `sign` gives the gradient of 0, but would not count NaN.
        return total(torch.where(x.isnan(), 1.0, x.sign().abs()), dim, keepdim, dtype)
    return _power(total(_power(x.float().abs(), order), dim, keepdim), 1 / order).to(dtype)


@substitutes("softmax", "_softmax")
def _softmax(
    x: Tensor, dim: int, dtype: Any = None, half_to_float: bool = False, log: bool = False
) -> Tensor:
    dtype = torch.float32 if half_to_float else dtype or x.dtype
    return softmax(converted(x, dtype), dim, dtype, log)


SUBSTITUTES.update(dict.fromkeys(("log_softmax", "_log_softmax"), functools.partial(_softmax, log=True)))


@substitutes("logsumexp")
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    row_max = x.detach().float().amax(dim, keepdim=True)
    row_max = torch.where(row_max.isinf(), 0.0, row_max)
    denominator = total((x - row_max).exp(), dim, keepdim)
    return (denominator.log() + row_max.view_as(denominator)).to(
        x.dtype if x.is_floating_point() else torch.float32
    )


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(dtype)


@substitutes("layer_norm")
def _layer_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float, cudnn_enable: bool
) -> Tensor:
    wide = x.float() if x.requires_grad else x  # Its three gradients then add up before they are rounded.
    variance, mean = _moments(wide, list(range(-len(normalized_shape), 0)), keepdim=True, unbiased=False)
    return _affine((wide - mean) * (variance + eps).rsqrt(), weight, bias, x.dtype)


@substitutes("rms_norm")
def _rms_norm(x: Tensor, normalized_shape: Sequence[int], weight: Any, eps: float | None) -> Tensor:
    wide = x.float() if x.requires_grad else x
    square = total(wide, list(range(-len(normalized_shape), 0)), correction=0.0, squared=True)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(wide * (square + eps).rsqrt(), weight, None, x.dtype)


@substitutes("scaled_dot_product_attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float, is_causal: bool,
    scale: float | None, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    depth = arguments.static(query.shape[-1])
    scale = 1 / math.sqrt(depth) if scale is None else arguments.number("scale", scale)
    rank = max(t.dim() for t in (query, key, value))
    q, k, v = (t[(None,) * (max(rank, 4) - t.dim())] for t in (query, key, value))
    heads = q.shape[-3] if enable_gqa else torch.broadcast_shapes(*(t.shape[-3:-2] for t in (q, k, v)))[0]
    samples = torch.broadcast_shapes(*(t.shape[:-3] for t in (q, k, v)))

    def flat(t: Tensor) -> Tensor:
        return t.expand(*samples, -1, -1, -1).flatten(0, -4)

    mask = None if attn_mask is None else flat(attn_mask[(None,) * (q.dim() - attn_mask.dim())])
    q, k, v = flat(q).expand(-1, heads, -1, -1), flat(k), flat(v)
    fits = max(depth, arguments.static(v.shape[-1])) <= WIDEST
    if k.shape[1] != v.shape[1] or not fits:
        k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
    out = (sdpa.attention if fits else _spelt_out)(q, k, v, mask, is_causal, scale)
    return out.unflatten(0, samples)[(0,) * (4 - rank)]


def _spelt_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    score = contract("bhld,bhtd->bhlt", q, k, dtype=torch.float32, alpha=scale)
    if causal:
        score = torch.where(score.new_ones(score.shape[2:], dtype=torch.bool).tril(), score, -math.inf)
    if mask is not None:
        score = torch.where(mask, score, -math.inf) if mask.dtype == torch.bool else score + mask
    empty = (score == -math.inf).all(-1, keepdim=True)
    weight = torch.where(empty, 0.0, softmax(torch.where(empty, 0.0, score), -1, v.dtype, log=False))
    return contract("bhlt,bhtd->bhld", weight, v)


@substitutes("sort")
def _sort(x: Tensor, dim: int, descending: bool, stable: Any = None) -> tuple[Tensor, ...]:
    """The order of equal elements would otherwise follow the algorithm, which follows the number of rows."""
    return tuple(x.sort(dim=dim, descending=descending, stable=True))


@substitutes("topk")
def _topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, ...]:
    return tuple(t.narrow(dim, 0, k).contiguous() if t.dim() else t for t in _sort(x, dim, largest))


def sums_integers(name: str, named: dict[str, Any]) -> bool:
    """Whether the call converts each element to an integer before it adds them."""
    dtype = named.get("dtype") or getattr(named.get("out"), "dtype", None)
    return (
        name in ("sum", "nansum") and dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    )


def needs_substitute(name: str, named: dict[str, Any]) -> bool:
    """Whether there is one, and the call needs it. Integer sums are exact, and empty ones have no order."""
    if name.removesuffix("_") not in SUBSTITUTES or sums_integers(name, named):
        return False
    tensors = [
        t for v in named.values() for t in (v if isinstance(v, list) else [v]) if isinstance(t, Tensor)
    ]
    dtypes = [*(t.dtype for t in tensors), named.get("dtype") or torch.bool]
    rounds = name in ("sort", "topk", "logsumexp") or any(d.is_floating_point or d.is_complex for d in dtypes)
    read = [t for t in tensors if t is not named.get("out")]
    return rounds and not any(guard_or_false(t.numel() == 0) for t in read)


def reroute(name: str, named: dict[str, Any]) -> Any:
    """The result of an ATen call, from its substitute; `NotImplemented` if it needs none."""
    if not needs_substitute(name, named):
        return NotImplemented
    if name == "einsum":
        named["path"] = None  # It was chosen for these sizes, the batch's among them.
    target = named["self"] if name.endswith("_") else named.get("out")
    given = {"x" if key in ("self", "input") else key: value for key, value in named.items() if key != "out"}
    if name.endswith("_"):
        given["x"] = given["x"].clone()  # The backward pass may keep it.
    if target is not None and "dtype" in given:
        given["dtype"] = given["dtype"] or target.dtype
    result = SUBSTITUTES[name.removesuffix("_")](**given)
    if target is None:
        return result
    return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
