"""Which of the values that have the post step's skeleton are hyper-connections, and the op for each."""

from __future__ import annotations

from collections.abc import Iterator

from fusion_backend._torch import eager
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.mhc.post import MhcPost
from fusion_backend.matching import prefilter
from fusion_backend.matching.skeleton import derived_prefilter
from fusion_backend.matching.skeleton.layouts import Layout
from fusion_backend.matching.skeleton.rows import summed_squares
from fusion_backend.matching.surgery import memory_order
from fusion_backend.skeleton import Bound, Match, Miss

_FEWEST_ELEMENTS = 2**20  # of a residual, from which our kernel beats Inductor's
_FEWEST_LOOPED_STREAMS = 8  # Inductor unrolls a shorter sum.


def is_step(m: Bound) -> bool:
    [(layout, _)], (_, [stream], [column], *_) = m.results, m.axes.values()
    if "comb" not in m.terms and not (layout.is_in_order and _gates_its_own_streams(m, stream)):
        return False
    is_invariant = m.at.graph.options.batch_invariant
    return not (is_invariant and _may_spread_over_the_batch(m, stream.size * column.size))


def _gates_its_own_streams(m: Bound, stream: Axis) -> bool:
    """Without `comb`, a step differs from any gated addition in that `post` is computed from the streams."""
    post, source = m.terms["post"], algebra.peel(m.terms["streams"])
    # After a graph break both are inputs, and where the gate came from cannot be seen.
    if all(term.op == "read" and term.tensor.node.op == "placeholder" for term in (post, source)):
        sizes = zip(source.indices, source.tensor.fake.shape, strict=True)
        # A symbolic size may be a sequence's length, so it is not taken for streams.
        return all(isinstance(size, int) for index, size in sizes if index.has(stream))
    starts, position = [read.tensor for read in tm.reads(post)], source.tensor.position
    earlier = prefilter.nearby(starts, lambda value: value.operands if value.position > position else ())
    return any(value.node is source.tensor.node for value in earlier)


def _may_spread_over_the_batch(m: Bound, width: int) -> bool:
    """Whether the streams might be samples, as in `h + g[:, None] * v`, which is a step only in a small batch.

    They are not if `comb` mixes them and they follow the first dimension, or if a norm runs over all of them.
    """
    [(layout, _)], sources = m.results, tm.reads(algebra.peel(m.terms["streams"]))
    first = ix.axes_of(*(index for read in sources for index in read.indices[:1]))
    leads = ix.numel(layout.sizes[: layout.order[-2] + 1]) <= m.at.shape[0]
    if "comb" in m.terms and not (leads or first.difference(layout.leading[:-1])):
        return False
    residual = sources[-1].tensor
    norms = (rows for own in prefilter.nearby([residual], lambda v: v.users) for rows in summed_squares(own))
    return not any(r.source.node is residual.node and r.column.size == width for r in norms)


def lower(m: Bound) -> Iterator[Match | Miss]:
    [(layout, _)] = m.results
    is_innermost = layout.order[-2] == len(layout.order) - 1 and eager.typical(m.at.fake.stride(-1)) == 1
    if is_innermost and _is_one_kernel_for_inductor(m):
        yield Miss(
            m.at,
            "its streams are innermost in memory, where Inductor's one kernel is faster than ours and the "
            "copy after it. Store the residual as [..., n, H] to fuse.",
        )
    elif _is_small_and_alone(m) and _is_one_kernel_for_inductor(m):
        yield Miss(
            m.at, "Inductor makes one kernel of it too, and at this size as fast. Nothing needs to change."
        )
    else:
        tokens, n, hidden = m.buffers["streams"].shape
        dtypes = {name: buffer.dtype for name, buffer in m.buffers.items()}
        parts = dtypes["streams"], dtypes["layer"], dtypes["post"], dtypes.get("comb")
        around = _around(m, layout)
        op = MhcPost((tokens, int(n), int(hidden)), *parts, m.result.dtype, dtypes.get("bias"), around)
        yield m.replace(op, around and [Layout(m.result, m.result.shape, tuple(memory_order(m.result.fake)))])


def _is_one_kernel_for_inductor(m: Bound) -> bool:
    return not any(addend.operations & prefilter.PRODUCTS for addend in derived_prefilter.addends(m.at))


def _is_small_and_alone(m: Bound) -> bool:
    """Whether a launch is all that the step costs, and the graph has no pre step to join it to."""
    options, (tokens, n, hidden) = m.at.graph.options, m.buffers["streams"].shape
    if options.batch_invariant or options.interpret or not ix.is_static(tokens):
        return False
    is_small = n < _FEWEST_LOOPED_STREAMS and tokens * n * hidden < _FEWEST_ELEMENTS
    return is_small and not any(any(summed_squares(v)) for v in m.at.graph)


def _around(m: Bound, layout: Layout) -> tuple[Expr, Expr] | None:
    """The sizes `outer` and `inner`, if the result lies in memory as `[outer, n, inner, H]`. The op writes it so."""
    *tokens, stream, column = layout.order
    dims, shape = memory_order(m.result.fake), m.result.shape
    if dims == sorted(dims):
        dims = sorted(layout.order)
    else:
        long = [dim for dim, size in enumerate(shape) if size != 1]
        is_unsplit = tuple(shape[dim] for dim in long) == layout.sizes
        dims = [long.index(dim) for dim in dims if dim in long and is_unsplit]
    if stream in dims[-2:] or [dim for dim in dims if dim != stream] != [*tokens, column]:
        return None
    *_, [summed] = m.axes.values() if "comb" in m.terms else [layout.leading[-2:-1]]
    token = Axis("token", ix.extent(layout.leading[:-2]))
    streams = tm.substitute(algebra.peel(m.terms["streams"]), ix.flattened(layout.leading[:-2], token))
    inner = ix.numel(layout.sizes[dim] for dim in dims[dims.index(stream) + 1 : -1])
    view = m.inputs.view_around("streams", streams, [token, summed, layout.leading[-1]], inner)
    return view.shape[0], view.shape[2]
