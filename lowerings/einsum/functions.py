"""Contractions as plain functions: two for `fusion_backend.ops`, and `contract` for batch invariance."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from fusion_backend import arguments, overlap, sharding
from fusion_backend._torch import eager
from fusion_backend.codegen import shortcut
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.contraction import ContractionOp
from fusion_backend.codegen.products.product import (
    ALIGNMENT,
    FLOAT8,
    LONGEST_AXIS,
    Product,
    allows_tf32,
    shape_of,
)
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.einsum import notation
from fusion_backend.lowerings.einsum.notation import Labels


def einsum(
    expr: str, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor | None = None, c: torch.Tensor | None = None
) -> torch.Tensor:
    """Writes `torch.einsum(expr, a, b) + c` into `d`, in `d`'s dtype, and returns it. Sums are float32.

    `c` broadcasts, and may be `d`. Without `d` the result is a new contiguous tensor of the dtype
    that the arguments promote to, where float8 counts as bfloat16.
    """
    if d is None:
        return shortcut.call(_einsum, expr, a, b, None, c, allows_tf32())
    if (c is None or c is d) and _are_apart(d, a, b):
        shortcut.call(_einsum_into, expr, a, b, d, c is d, allows_tf32())
        torch.autograd.graph.increment_version(d)
        return d
    return _einsum(expr, a, b, d, c)


def _are_apart(d: Any, a: Any, b: Any) -> bool:
    """Whether the kernels may write `d` in place, which a call's layouts alone do not tell."""
    return eager.is_plain_call([d, a, b]) and not (overlap.meet(d, a) or overlap.meet(d, b))


def _einsum_into(
    expr: str, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, adds: bool, _tf32: bool
) -> tuple[()]:
    _einsum(expr, a, b, d, d if adds else None)
    return ()


def _einsum(
    expr: str,
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor | None,
    c: torch.Tensor | None,
    _tf32: bool = False,
) -> torch.Tensor:
    """`_tf32` is there to keep the shortcut's routes for the two settings apart."""
    given = {name: tensor for name, tensor in (("d", d), ("c", c)) if tensor is not None}
    arguments.check_tensors(a=a, b=b, **given)
    if wide := {name: t for name, t in (("a", a), ("b", b)) if t.dtype not in FLOAT8} | given:
        arguments.check_floats(**wide)
    labels, sizes = _read(expr, a, b)
    shape = [sizes[label] for label in labels[2]]
    if c is not None:
        _check_broadcasts("c", c, shape)
    if d is None:
        dtype = _promoted(a, b) if c is None else _wider(_promoted(a, b), c.dtype)
        return _contract(labels, sizes, a, b, c, dtype, invariant=False)
    arguments.check_shape("d", d, shape)
    if overlap.repeats_elements(d):
        raise ValueError(f"d overlaps itself: its strides are {list(d.stride())}. Pass a dense tensor")
    for name, operand in (("a", a), ("b", b)):
        if overlap.share_memory(d, operand):
            raise ValueError(f"d overlaps {name}, which would be overwritten while it is read")
    in_place = eager.is_plain_call([a, b, *given.values()]) and (
        c is None or c is d or not overlap.share_memory(c, d)
    )
    if not in_place and c is not None and overlap.share_memory(c, d):
        c = c.clone()  # The op saves it for the backward pass, and `d` is about to change.
    result = _contract(labels, sizes, a, b, c, d.dtype, invariant=False, out=d if in_place else None)
    return d if result is d else d.copy_(result)


def matmul_persistent(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`a[..., K] @ b[K, N] + bias[N]` in `a`'s dtype. A row's bits do not depend on the other rows."""
    return shortcut.call(_matmul, a, b, bias, allows_tf32())


def _matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, _tf32: bool) -> torch.Tensor:
    arguments.check_floats(a=a, b=b, **({} if bias is None else {"bias": bias}))
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have the same dtype, not {a.dtype} and {b.dtype}")
    if a.dim() < 1 or b.dim() != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"a must be [..., K] and b [K, N], not {list(a.shape)} and {list(b.shape)}")
    if bias is not None:
        arguments.check_shape("bias", bias, b.shape[1:])
    return _contract(*_read("...k,kn->...n", a, b), a, b, bias, a.dtype, invariant=True)


def contract(
    expr: str, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, *,
    dtype: torch.dtype | None = None, alpha: float = 1.0, beta: float = 1.0, kernels: bool | None = None,
) -> torch.Tensor:  # fmt: skip
    """`alpha · einsum(expr, a, b) + beta · bias`, contiguous, differentiable, and rounded once to `dtype`.

    An element's order of summation depends only on the sizes of the summed indices. With `kernels`
    true, CPU tensors are interpreted also outside `testing.interpret()`.
    """
    labels, sizes = _read(expr, a, b)
    if bias is not None:
        _check_broadcasts("bias", bias, [sizes[label] for label in labels[2]])
    scales = arguments.number("alpha", alpha), arguments.number("beta", beta)
    # As in `addmm`, what is multiplied by zero is not read, so its NaNs do not spread.
    bias = bias if beta != 0 else None
    if alpha == 0:
        a, b = (t.masked_fill(t.new_ones((), dtype=torch.bool), 0) for t in (a, b))
    return _contract(labels, sizes, a, b, bias, dtype or _promoted(a, b), True, scales, kernels=kernels)


def _read(
    expr: str, a: torch.Tensor, b: torch.Tensor
) -> tuple[tuple[Labels, Labels, Labels], dict[str, Any]]:
    if not isinstance(expr, str):
        raise TypeError(f"expr must be a string, not {type(expr).__name__}")
    labels = notation.parse(expr, a.dim(), b.dim())
    if isinstance(labels, str):
        raise ValueError(f"the expression {expr!r} is malformed: {labels}")
    return labels, notation.label_sizes(labels[0], a.shape, labels[1], b.shape)


def _check_broadcasts(name: str, tensor: torch.Tensor, shape: list[Any]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(own != 1 and own != size for own, size in pairs):
        raise ValueError(f"{name} has the shape {list(tensor.shape)}, which does not broadcast to {shape}")


def _promoted(a: torch.Tensor, b: torch.Tensor) -> torch.dtype:
    wide = [tensor.dtype for tensor in (a, b) if tensor.dtype not in FLOAT8] or [torch.bfloat16]
    return _wider(wide[0], wide[-1])


def _wider(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """Of two of `arguments.FLOATS`. `torch.export` would record `promote_types`, as a call that Dynamo cannot trace."""
    return a if a == b else torch.float32


def _contract(
    labels: tuple[Labels, Labels, Labels], sizes: Mapping[str, Any],
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None, dtype: torch.dtype,
    invariant: bool, scales: tuple[float, float] = (1.0, 1.0),
    out: torch.Tensor | None = None, kernels: bool | None = None,
) -> torch.Tensor:  # fmt: skip
    if sharding.is_sharded(a, b, c):
        return _on_shards(labels, a, b, c, dtype, invariant, scales)
    if not (kernels or arguments.runs_kernels(a)) or a.numel() == 0 or b.numel() == 0:
        return _reference(labels, a, b, c, scales).to(dtype).contiguous()
    if arguments.is_exported():
        if invariant:
            return torch.ops.fusion2.matmul_persistent.default(a, b, c)
        return torch.ops.fusion2.einsum.default(notation.written(labels), a, b, c, dtype)
    tensors = [_readable(a), _readable(b)] + ([] if c is None else [c])
    own = [labels[0], labels[1], labels[2][len(labels[2]) - tensors[-1].dim() :]]
    described = tuple(
        (tuple(label if size != 1 else "" for label, size in zip(names, t.shape, strict=True)), t.dtype)
        for names, t in zip(own, tensors, strict=False)
    )
    # Kernels count rows and columns in 32 bits unless they know that there are more.
    huge = any(math.prod([sizes[i] for i in sizes if i not in own]) >= LONGEST_AXIS for own in labels[:2])
    fixed = tuple((i, arguments.static(n) if huge else _fixed(i, n, labels)) for i, n in sizes.items())
    precision = _wider(_promoted(a, b), dtype)
    aligned = _aligned(tensors[:2], list(labels))
    op = _op(
        described,
        fixed,
        aligned,
        labels[2],
        precision,
        dtype,
        tuple(map(arguments.static, scales)),
        allows_tf32(),
        invariant,
        out is not None,
    )
    if out is None:
        return op(*tensors)[0]
    op(*tensors, out)
    torch.autograd.graph.increment_version(out)
    return out


def _on_shards(
    labels: tuple[Labels, Labels, Labels], a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None,
    dtype: torch.dtype, invariant: bool, scales: tuple[float, float],
) -> torch.Tensor:  # fmt: skip
    """A summed index may be split too, which gives a partial sum, unless that must be invariant or have `c`."""
    free = labels[2] if invariant or c is not None else labels[0] + labels[1]
    free = tuple(i for i in free if labels[0].count(i) < 2 and labels[1].count(i) < 2)
    given = {"a": (a, labels[0]), "b": (b, labels[1])}
    if c is not None:
        given["bias" if invariant else "c"] = (c, labels[2][len(labels[2]) - c.dim() :])
    operands = {
        name: (tensor, [i if i in free and n != 1 else None for i, n in zip(own, tensor.shape, strict=True)])
        for name, (tensor, own) in given.items()
    }
    named = [*operands["a"][1], *operands["b"][1]]

    def local(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None = None) -> torch.Tensor:
        sizes = notation.label_sizes(labels[0], a.shape, labels[1], b.shape)
        return _contract(labels, sizes, a, b, c, dtype, invariant, scales)

    return sharding.on_shards(local, operands, [[i if i in named else None for i in labels[2]]])[0]


def _readable(operand: torch.Tensor) -> torch.Tensor:
    """Before sm_89 a kernel cannot load e4m3."""
    old = (
        operand.dtype in FLOAT8
        and operand.is_cuda
        and torch.cuda.get_device_capability(operand.device) < (8, 9)
    )
    return operand.to(torch.bfloat16) if old else operand


def _aligned(tensors: list[torch.Tensor], labels: list[Labels]) -> tuple[str, ...]:
    """The contiguous indices whose size is a multiple of 16. In eager calls Triton sees that itself."""
    if not torch.compiler.is_compiling() and all(isinstance(n, int) for t in tensors for n in t.shape):
        return ()
    return tuple(
        label
        for tensor, own in zip(tensors, labels, strict=False)
        for label, size, stride in zip(own, tensor.shape, tensor.stride(), strict=True)
        if (stride == 1 or (label,) == labels[-1][-1:])
        and not has_static_value(size)
        and size % ALIGNMENT == 0
    )


def _fixed(label: str, size: Any, labels: tuple[Labels, Labels, Labels]) -> int | None:
    """The size that the kernels are specialised on, or None for one that they take as an argument.

    Eager calls share kernels between token counts and odd lengths, and specialise on a weight's widths.
    """
    if torch.compiler.is_compiling() or not isinstance(size, int):
        return arguments.static(size) if has_static_value(size) else None
    is_width = size % 64 == 0 and label in labels[1] and (label,) != labels[0][:1]
    return size if is_width or size == 1 else None


@arguments.op_factory
def _op(
    tensors: tuple[tuple[Labels, torch.dtype], ...], sizes: tuple[tuple[str, int | None], ...],
    aligned: Labels, result: Labels, precision: torch.dtype, dtype: torch.dtype, scales: tuple[float, float],
    tf32: bool, invariant: bool, in_place: bool,
) -> ContractionOp:  # fmt: skip
    axes = {
        label: ix.ZERO if size == 1 else Axis(label, size or ix.size_symbol(f"size_{label}"))
        for label, size in (*sizes, ("", 1))
    }
    indices = [tuple(axes[label] for label in labels) for labels, _ in tensors]
    buffers = tuple(
        Buffer(name, shape_of(at), t[1]) for name, at, t in zip("abc", indices, tensors, strict=False)
    )
    left, right, *addend = (buffer[at] for buffer, at in zip(buffers, indices, strict=True))
    summed = tuple(axis for label, axis in axes.items() if label not in result and axis != 0)
    kept = tuple(axes[label] for label in result)
    multiples = tuple(axes[label].size for label in dict.fromkeys(aligned))
    alpha, beta = scales
    product = Product(left, right, kept, summed, precision, alpha, tf32, invariant, multiples)
    value = sum((term if beta == 1 else term * beta for term in addend), product.total)
    return ContractionOp(buffers, product, tm.cast(value, dtype), in_place)


def _reference(
    labels: tuple[Labels, Labels, Labels], a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None,
    scales: tuple[float, float],
) -> torch.Tensor:  # fmt: skip
    """In float64, whose rounding hides the order in which the library sums."""
    total = torch.einsum(notation.written(labels), a.double(), b.double()) * scales[0]
    return total if c is None else total + c.double() * scales[1]
