"""Routed experts, written with a sort and two grouped products, in bfloat16 and in MXFP4."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.lowerings.experts import tiles
from fusion_backend.testing import assert_accurate
from tools.cases import Case, Search


class ExpertsShape(NamedTuple):
    experts: int
    chosen: int
    width: int
    inner: int


SHAPES = {
    "qwen3": ExpertsShape(128, 8, 2048, 768),
    "wide": ExpertsShape(32, 4, 2880, 2880),
    "qwen3-next": ExpertsShape(512, 10, 2048, 512),
    "mixtral": ExpertsShape(8, 2, 4096, 14336),
    "small": ExpertsShape(16, 2, 1024, 512),
}
_FP4 = [sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_GROUP = 32  # codes that share a scale in MXFP4


def mix(x: Tensor, up: Tensor, down: Tensor, weights: Tensor, picks: Tensor) -> Tensor:
    ids, order = picks.flatten().sort()
    ends = torch.searchsorted(ids, torch.arange(1, len(up) + 1, device=x.device)).int()
    gate, value = torch._grouped_mm(x[order // picks.shape[1]], up.mT, ends).chunk(2, -1)
    out = torch._grouped_mm(F.silu(gate) * value, down.mT, ends) * weights.flatten()[order, None]
    return torch.empty_like(out).index_copy(0, order, out).view(*picks.shape, -1).sum(1)


def gathered(x: Tensor, up: Tensor, down: Tensor, weights: Tensor, picks: Tensor) -> Tensor:
    gate, value = torch.einsum("tjnk,tk->tjn", up[picks], x).chunk(2, -1)
    return (torch.einsum("tjnk,tjk->tjn", down[picks], F.silu(gate) * value) * weights[..., None]).sum(1)


def _decoded(blocks: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()]
    return (values * (scales[..., None] - 127.0).exp2()).flatten(-2).to(table.dtype)


def mix_in_mxfp4(x: Tensor, table: Tensor, *others: Tensor) -> Tensor:
    return mix(x, _decoded(*others[:2], table), _decoded(*others[2:4], table), *others[4:])  # type: ignore[call-arg]


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *inputs: torch.autograd.grad(function(*inputs[:5]), inputs[:4], inputs[5])


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def routing(shape: ExpertsShape, tokens: int, skewed: bool) -> list[Tensor]:
    """If it is `skewed`, 19 tokens in 20 have the first expert among their choices."""
    scores = torch.rand(tokens, shape.experts, device="cuda")
    scores[:, 0] += skewed * (torch.rand(tokens, device="cuda") < 0.95)
    weights, picks = scores.topk(shape.chosen)
    return [weights.softmax(-1).bfloat16(), picks]


def _weight_shapes(shape: ExpertsShape) -> list[tuple[int, int, int]]:
    return [(shape.experts, 2 * shape.inner, shape.width), (shape.experts, shape.width, shape.inner)]


def _inputs(shape: ExpertsShape, tokens: int, skewed: bool, trains: bool, dtype: torch.dtype) -> list[Tensor]:
    x, grad = (_normal(tokens, shape.width, dtype=dtype) * 0.02 for _ in range(2))
    up, down = (_normal(*own, dtype=dtype) for own in _weight_shapes(shape))
    weights, picks = routing(shape, tokens, skewed)
    return [*(t.requires_grad_(trains) for t in (x, up, down, weights.to(dtype))), picks, *[grad] * trains]


def _mxfp4_inputs(shape: ExpertsShape, tokens: int) -> list[Tensor]:
    def codes(low: int, high: int, *size: int) -> Tensor:
        return torch.randint(low, high, size, device="cuda", dtype=torch.uint8)

    found = [_normal(tokens, shape.width), torch.tensor(_FP4, device="cuda", dtype=torch.bfloat16)]
    for *outer, depth in _weight_shapes(shape):
        found += [
            codes(0, 256, *outer, depth // _GROUP, _GROUP // 2),
            codes(119, 122, *outer, depth // _GROUP),
        ]
    return found + routing(shape, tokens, skewed=False)


def _one_expert(x: Tensor, up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
    gate, value = (x @ up.T).chunk(2, -1)
    return (F.silu(gate) * value) @ down.T * weights[:, None]


def _check(function: Callable[..., Tensor], result: Tensor, inputs: Sequence[Tensor]) -> None:
    """The oracle takes one expert at a time: all their weights in float64 would not fit."""
    x, up, down, weights, picks = inputs
    exact = torch.zeros_like(x, dtype=torch.float64)
    for expert in picks.unique():
        own = (picks == expert).nonzero(as_tuple=True)
        operands = x[own[0]], up[expert], down[expert], weights[own]
        exact[own[0]] += _one_expert(*(t.double() for t in operands))
    assert_accurate(result, function(*inputs), exact)


def _check_gradients(
    function: Callable[..., Tensor], result: Sequence[Tensor], inputs: Sequence[Tensor]
) -> None:
    (x, up, down, weights, picks, grad), eager = (
        (t.detach() for t in inputs),
        with_gradients(function)(*inputs),
    )
    of_x, of_weights = (torch.zeros_like(t, dtype=torch.float64) for t in (x, weights))
    for expert in range(len(up)):
        own = (picks == expert).nonzero(as_tuple=True)
        leaves = [t.double().requires_grad_() for t in (x[own[0]], up[expert], down[expert], weights[own])]
        of_rows, *exact, of_weights[own] = torch.autograd.grad(
            _one_expert(*leaves), leaves, grad[own[0]].double()
        )
        of_x[own[0]] += of_rows
        assert_accurate([g[expert] for g in result[1:3]], [g[expert] for g in eager[1:3]], exact)
    assert_accurate(result[::3], eager[::3], [of_x, of_weights])


def _check_mxfp4(result: Tensor, inputs: Sequence[Tensor]) -> None:
    x, table, *stored, weights, picks = inputs
    up, down = (
        torch.stack([_decoded(blocks, scales, table) for blocks, scales in zip(*own, strict=True)])
        for own in (stored[:2], stored[2:])
    )
    _check(mix, result, [x, up, down, weights, picks])


def _case(
    name: str, tokens: int, skewed: bool = False, trains: bool = False, function: Callable[..., Tensor] = mix,
    dtype: torch.dtype = torch.bfloat16,
) -> Case:  # fmt: skip
    shape = SHAPES[name]
    each, hit = 3 * shape.width * shape.inner, 1 - (1 - shape.chosen / shape.experts) ** tokens
    marks = {
        "skewed": skewed,
        "gathered": function is gathered,
        "float32": dtype.itemsize == 4,
        "training": trains,
    }
    case = Case(
        "/".join(["experts", name, str(tokens), *filter(marks.get, marks)]),
        function,
        functools.partial(_inputs, shape, tokens, skewed, trains, dtype),
        functools.partial(_check_gradients if trains else _check, function),
        moved_bytes=int(each * hit * shape.experts + 2 * tokens * shape.width)
        * dtype.itemsize
        * (1 + trains),
        flops=2 * tokens * shape.chosen * each * (3 if trains else 1),
    )
    return dataclasses.replace(case, runs=with_gradients) if trains else case


def _mxfp4_case(tokens: int) -> Case:
    case, inputs = _case("wide", tokens), functools.partial(_mxfp4_inputs, SHAPES["wide"], tokens)
    return dataclasses.replace(
        case, name=f"{case.name}/mxfp4", function=mix_in_mxfp4, inputs=inputs, check=_check_mxfp4,
        moved_bytes=case.moved_bytes * (_GROUP // 2 + 1) // (2 * _GROUP),
    )  # fmt: skip


def cases() -> Iterator[Case]:
    for name in "qwen3", "wide", "qwen3-next", "mixtral":
        counts = 1, 32, 256, 8192 if name == "qwen3" else 4096
        yield from (_case(name, tokens) for tokens in counts)
        yield from (_case(name, tokens, skewed=True) for tokens in counts[2:])
    yield from (_case("qwen3", 8192, trains=True), _case("qwen3", 32, function=gathered))
    yield from map(_mxfp4_case, (1, 32, 256))


def searches() -> Iterator[Search]:
    narrow = {"width": (32, 64, 128), "depth": (64, 128, 256), "num_stages": (3, 4, 6)}
    single = {"width": (2, 4, 8), "num_warps": (1, 2, 4)}
    wide = {"width": (128, 256), "num_warps": (4, 8), "num_stages": (3, 4, 5)}
    deep = {"rows": (64, 128), "depth": (32, 64), "num_stages": (2, 3, 4)}
    for regime, tokens in ("one", 1), ("few", 8), ("several", 32), ("some", 256), ("many", 4096):
        choices, both = wide if regime == "many" else narrow, [_case("qwen3", tokens), _case("wide", tokens)]
        for kernel in "up", "down":
            yield Search(tiles.weight_row(kernel, regime, 2, decodes=False), choices, both)
            if regime != "several":
                row = tiles.weight_row(kernel, regime, 2, decodes=True)
                yield Search(row, single if tokens == 1 else choices, [_mxfp4_case(min(tokens, 512))])
        for kernel in ("hidden_grad", "x_grad") if tokens > 32 else ():
            row = tiles.weight_row(kernel, regime, 2, decodes=False)
            yield Search(row, choices, [_case("qwen3", tokens, trains=True)])
    yield Search(tiles.gradient_row(2), deep, [_case("qwen3", 8192, trains=True)])
    in_float32 = functools.partial(_case, "small", function=gathered, dtype=torch.float32)
    for regime, tokens in ("few", 8), ("many", 256):
        yield Search(
            tiles.weight_row("up", regime, 4, decodes=False), {"width": (32, 64, 128)}, [in_float32(tokens)]
        )
    yield Search(tiles.gradient_row(4), deep, [in_float32(256, trains=True)])
