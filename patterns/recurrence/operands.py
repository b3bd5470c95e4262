"""The op's inputs as terms, with the casts, norms, scales and shared heads that its kernels absorb."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch import eager
from fusion_backend._torch.fx_nodes import example
from fusion_backend.arguments import FLOATS
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.recurrence.layer import Layer
from fusion_backend.lowerings.recurrence.op import Recurrence
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value


@dataclass(frozen=True)
class NormedOperand:
    """`scale * element / sqrt(|element|² + epsilon)`, with no norm if `epsilon` is None."""

    element: Term
    axes: tuple[Expr, ...]  # in the order of the op's dimensions
    scale: float = 1.0
    epsilon: float | None = None


def call(
    builder: Builder,
    given: Mapping[str, NormedOperand],
    *,
    delta_rule: bool,
    scale: float,
    out_dtype: torch.dtype,
    in_bfloat16: Collection[str] = (),
) -> Sequence[Any]:
    """Adds the op to the graph, and returns its result and its last state."""
    at = builder.at
    operands = {name: NormedOperand(_peeled(own.element, at), own.axes) for name, own in given.items()}
    q, k = _shared(_normalised(_scaled(operands["q"], at), at), _normalised(operands["k"], at))
    operands |= {"q": q, "k": k}
    sources = {read.tensor for own in operands.values() for read in tm.reads(own.element)}
    trains = builder.modes.grad and any(isinstance(x, Value) and x.fake.requires_grad for x in sources)
    tensors = {
        name: _tensor(
            builder, name, own, torch.bfloat16 if name in in_bfloat16 else own.element.dtype, trains
        )
        for name, own in operands.items()
    }
    fakes = {name: example(tensor.node) for name, tensor in tensors.items()}
    layer = layer_of(
        fakes,
        out_dtype,
        delta_rule=delta_rule,
        scale=scale * q.scale,
        query_epsilon=q.epsilon,
        key_epsilon=k.epsilon,
    )
    return Recurrence(layer)(*tensors.values())


def layer_of(tensors: Mapping[str, torch.Tensor], out_dtype: torch.dtype, **fields: Any) -> Layer:
    (key_heads, key_size), (heads, value_size) = (map(int, tensors[name].shape[2:]) for name in ("k", "v"))
    dtypes = tuple((name, tensor.dtype) for name, tensor in tensors.items())
    has_channels = "decay" in tensors and tensors["decay"].dim() == 4
    return Layer(heads, key_heads, key_size, value_size, dtypes, out_dtype, has_channels, **fields)


def formula(element: Term) -> Term:
    """How `element` is computed, past views, copies and roundings."""
    peeled = algebra.peel(element, algebra.is_skippable)
    body = algebra.opened(peeled) or peeled
    return body.args[0] if body.op == "cast" and algebra.is_skippable(body) else body


def _tensor(builder: Builder, name: str, operand: NormedOperand, dtype: torch.dtype, trains: bool) -> Any:
    """The kernels read channels fastest where they lie side by side. Inductor can write its own results so for free."""
    source = operand.element.tensor
    is_input = isinstance(source, Value) and source.graph.trace.is_input(source.node)
    saved = {source: builder.saveable(source)} if is_input and trains else {}
    tensor = builder.tensor(operand.element, operand.axes, saved).to(dtype)
    is_strided = name in ("q", "k", "v") and eager.typical(example(tensor.node).stride(3)) != 1
    return tensor.contiguous() if is_strided and not is_input else tensor


def _is_usable(term: Term, at: Value) -> bool:
    return isinstance(term.tensor, Value) and term.dtype in FLOATS and term.tensor.is_available(at)


def _peeled(element: Term, at: Value) -> Term:
    """Without the views, copies and widening casts on the way from the value that computes it."""
    peeled = algebra.peel(element)
    return peeled if not peeled.args and _is_usable(peeled, at) else element


def _orders(term: Term) -> list[tuple[Term, ...]]:
    """The arguments of `term`, and the other way round if it commutes."""
    return [term.args, term.args[::-1]] if term.op in ("add", "mul") else [term.args]


def _scaled(query: NormedOperand, at: Value) -> NormedOperand:
    """Absorbs constant factors and divisors."""
    body = formula(query.element)
    for other, number in _orders(body) if body.op in ("mul", "div") else ():
        is_modest = number.op == "const" and 2**-16 <= abs(number.detail) <= 2**16
        if is_modest and _is_usable(element := _peeled(other, at), at):
            scale = number.detail if body.op == "mul" else 1 / number.detail
            return _scaled(NormedOperand(element, query.axes, query.scale * scale), at)
    return query


def _normalised(given: NormedOperand, at: Value) -> NormedOperand:
    """Absorbs `x * rsqrt(sum(x * x) + epsilon)`, or the same with a division."""
    body, channel = formula(given.element), given.axes[3]
    root = {"mul": "rsqrt", "div": "sqrt"}.get(body.op)
    for x, norm in _orders(body) if root else ():
        element, norm = _peeled(x, at), formula(norm)
        if norm.op == root and (total := formula(norm.args[0])).op == "add" and _is_usable(element, at):
            for squares, epsilon in _orders(total):
                if epsilon.op == "const" and epsilon.detail > 0 and _sums_squares(squares, element, channel):
                    return NormedOperand(element, given.axes, given.scale, epsilon.detail)
    return given


def _sums_squares(total: Term, element: Term, channel: Expr) -> bool:
    total = formula(total)
    if total.op != "sum" or len(total.detail) != 1 or not isinstance(channel, Axis) or channel in total.free:
        return False
    [axis], square = total.detail, formula(total.args[0])
    if axis.size != channel.size or square.op not in ("square", "mul"):
        return False
    wanted = tm.substitute(element, {channel: axis})
    return all(algebra.same_element(algebra.peel(factor), wanted) for factor in square.args)


def _shared(q: NormedOperand, k: NormedOperand) -> tuple[NormedOperand, NormedOperand]:
    """With one head for each run of neighbours that read the same elements, as after `repeat_interleave`."""
    head = q.axes[2]
    heads = int(head.size) if isinstance(head, Axis) else 1
    for run in (n for n in range(heads, 1, -1) if heads % n == 0):
        group, within = Axis("group", heads // run) if run < heads else ix.ZERO, Axis("within", run)
        elements = [tm.substitute(own.element, {own.axes[2]: group * run + within}) for own in (q, k)]
        if not any(within in element.free for element in elements):
            q, k = (
                dataclasses.replace(own, element=element, axes=(*own.axes[:2], group, own.axes[3]))
                for own, element in zip((q, k), elements, strict=True)
            )
            break
    return q, k
