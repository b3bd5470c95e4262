"""Grows the holes of one attention over the graph, and writes each of its results out as one term."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator

from torch import fx

from fusion_backend._torch import fx_nodes
from fusion_backend.ir import algebra, codes
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, prefilter, quantisation
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.regions import descendants, escaping
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.attention.candidates import GATHERS, Candidate, NotAttention
from fusion_backend.patterns.attention.segments import MOST_SEGMENTS

_MOST_FOLLOWED = 16  # values between the scores and a result of theirs such as a logsumexp
_SUMMING = prefilter.PRODUCTS | {"sum"}
_SCALINGS = frozenset({"read", "cast", "mul", "div", "where"})


def grown(candidate: Candidate, end: Value) -> tuple[dict[Value, Term], set[Value]]:
    """The terms of `end` and of further results such as a logsumexp, and the values that those terms replace."""
    mix, products = end.graph.value(candidate.mix.node), [*map(end.graph.value, candidate.products)]
    if quantised := [own for own in products if candidate.decoded_operands(own.node)]:
        # A plain product is a further segment if it is smaller than the cache's. Otherwise it stays a bias.
        products = [own for own in products if own in quantised or own.count != quantised[0].count]
    terms, inside = _written_out(candidate, [mix, *products], [end])
    others = _row_results(inside, mix, products, end)
    return _written_out(candidate, [mix, *products], [end, *others]) if others else (terms, inside)


def used_elsewhere(value: Value, user: fx.Node) -> Unfusable:
    return Unfusable(
        f"`{value.name}` ({value.source}), which follows from the scores, is also returned or "
        f"used by `{user.name}`, so it must be written out. Drop that use to fuse."
    )


def _written_out(
    candidate: Candidate, sums: list[Value], results: list[Value]
) -> tuple[dict[Value, Term], set[Value]]:
    """Each result as a term that computes `sums` (the mix, then the products), and the cheap code before them."""
    at, *_ = in_order = sorted(results, key=lambda value: value.position)
    scored, decoded = descendants(sums, in_order[-1]), candidate.decoded
    multiplied, operands = (set(), {}) if decoded else _operands(sums[0], scored)
    along_tokens = _along_tokens(sums[0], scored, decoded) if decoded else set()
    trains = any(value.fake.requires_grad for value in results)

    def must(value: Value) -> bool:
        decodes = value.node in decoded and inlining.is_pointwise(value) and quantisation.decodes(value)
        return value.node in scored or value in multiplied or decodes

    def may(value: Value) -> bool:
        if decoded:
            return value.node not in decoded and (value in along_tokens or inlining.is_free(value))
        if value in operands:
            return operands[value]
        # The gradient of a gather is a scatter, which is PyTorch's to do.
        scatters = value.fake.requires_grad and value.operations & GATHERS
        return not scatters and (inlining.is_free(value) or _is_broadcast(value))

    terms, inside = {}, set[Value]()
    for value in results:
        # A result with no gradient is detached as a whole, so it has the same scores as the results that train.
        is_detached = trains and not value.fake.requires_grad
        keeps_detach = (lambda own: own.node not in scored) if is_detached else lambda own: trains
        term, opened = inlining.inlined(value[value.axes], at, must, may, keeps_detach)
        terms[value] = tm.apply("detach", term) if is_detached else term
        inside |= {own for own in opened if own.node in scored}
    _check([*terms.values()], at, scored, decoded)
    return terms, inside


def _check(terms: list[Term], at: Value, scored: Collection[fx.Node], decoded: Collection[fx.Node]) -> None:
    """Raises if `terms` still read a score or a decoded cache, or a tensor that is overwritten before `at`."""
    cache_size = max((read.tensor.count for read in codes.stored(*terms)), default=0)
    leaves: list[Value] = [read.tensor for read in tm.reads(*terms)]
    if any("dropout" in name for value in leaves if value.node in scored for name in value.operations):
        raise Unfusable("it has dropout. Set its probability to 0 to fuse.")
    for value in leaves:
        is_float = value.dtype.is_floating_point and value.dtype not in codes.CODES
        is_decoded = is_float and value.node in decoded
        if value.node in scored or (is_decoded and value.body is None and value.count >= cache_size):
            raise Unfusable(
                f"`{value.name}` ({value.source}) is an operation that the kernels lack, or is modified in "
                "place. Write it with elementwise operations that return new tensors to fuse."
            )
        if not value.is_available(at):
            raise Unfusable(
                f"`{value.name}` ({value.source}) is modified in place inside the block. Modify it before "
                "or after the attention to fuse."
            )
    if reason := inlining.why_unsupported(*terms):
        raise Unfusable(reason)
    if decoded and not cache_size:
        raise NotAttention


def _along_tokens(mix: Value, scored: Collection[fx.Node], decoded: Collection[fx.Node]) -> set[Value]:
    """The values to compute for each token: elementwise code in the scores, and the scales of keys and values."""

    def earlier(step: tuple[Term, Axis, bool]) -> Iterator[tuple[Term, Axis, bool]]:
        term, token, in_score = step
        if term.op == "peak":  # The softmax may span more tokens than `mix` does.
            yield term.args[0], term.detail[0], True
        if token not in term.free or term.dtype in codes.CODES:
            return
        if (body := algebra.opened(term)) is None:
            in_score = term.op == "exp" or (in_score and term.op != "sum")
            yield from ((arg, token, in_score) for arg in term.args)
        elif (value := term.tensor).node in scored or (
            inlining.is_pointwise(value) and (in_score or value.node in decoded or body.op in _SCALINGS)
        ):
            found.add(value)
            yield body, token, in_score

    found: set[Value] = set()
    sums = [total for total in algebra.reductions(mix.body) if total.op == "sum"]
    prefilter.nearby([(total.args[0], total.detail[0], False) for total in sums], earlier, math.inf)
    return found


def _operands(mix: Value, scored: Collection[fx.Node]) -> tuple[set[Value], dict[Value, bool]]:
    """Finds the multiplications that the attention's sums add up, and its operands.

    The operands are the queries, keys and values, and the tensors that those are views of. Each maps to whether
    the kernels compute it from its sources in place of reading it.
    """
    sums = [value for value in mix.graph.values(scored) if value.operations & _SUMMING]
    factors = [(total.args[0], True) for total in tm.sums(*(value.body for value in sums if value.body))]
    multiplied, pending = set[Value](), list[Value]()
    for factor, is_summand in factors:
        if factor.op in ("mul", "cast", "detach"):
            factors += [(arg, is_summand and factor.op != "mul") for arg in factor.args]
        elif factor.op == "read" and (value := factor.tensor).body and (value.node in scored or is_summand):
            multiplied |= set() if value.node in scored else {value}
            factors += [] if algebra.reductions(value.body) else [(value.body, is_summand)]
        elif factor.op == "read":
            pending.append(factor.tensor)
    operands: dict[Value, bool] = {}
    for value in pending:
        if value not in operands:
            operands[value] = _is_read_through(value, mix)
            pending += value.sources if operands[value] else []
    return multiplied, operands


def _is_read_through(value: Value, mix: Value) -> bool:
    if (body := value.body) is None:
        return False
    if body.op == "cast":
        return algebra.is_exact(body) and inlining.is_free(value)
    if not inlining.selects(value):
        return False
    if len(value.sources) == 1 and not any(read.args for read in tm.reads(body)):
        return True
    # A gather or a `cat` is worth reading in place only where the copy would be the main cost, as in decoding.
    is_returned = any(user.op == "output" for user in value.outside_uses([]))
    if value.count < 4 * mix.count or is_returned:
        return False
    if tm.undetached(body).op == "read":  # A `cat` is a choice among reads.
        return True
    joins_tokens = all(source.shape[-1:] == value.shape[-1:] for source in value.sources)
    # Batch invariance counts tiles from the first token, wherever the pieces meet.
    return joins_tokens and len(value.sources) <= MOST_SEGMENTS and not value.graph.options.batch_invariant


def _is_broadcast(value: Value, depth: int = 8) -> bool:
    """Whether `value` is elementwise code over masks and smaller tensors, which are cheaper to read than it is."""

    def is_cheaper(source: Value) -> bool:
        is_small = source.count < value.count or source.dtype.itemsize == 1
        return is_small or inlining.is_free(source) or _is_broadcast(source, depth - 1)

    return depth > 0 and inlining.is_pointwise(value) and all(map(is_cheaper, value.sources))


def _row_results(replaced: set[Value], mix: Value, products: Collection[Value], end: Value) -> list[Value]:
    """The further results: values that follow from the scores and are smaller, such as a logsumexp."""
    if not products:
        return []
    size = min(product.count for product in products)
    inside, after_mix = set(replaced), descendants([mix], end)
    pending = sorted((v for v in inside if v.node not in after_mix), key=lambda value: value.position)
    scored_until = functools.cache(functools.partial(descendants, products))
    for value in pending:
        users = [_as_value(value.graph, node) for node in value.outside_uses(inside)]
        known = [user for user in users if user and user.body and not user.operations & prefilter.PRODUCTS]
        if value.count < size:  # Go on to the end of `max + log(sum)`.
            scored = scored_until(max([end, *known], key=lambda v: v.position))
            known = [u for u in known if inlining.is_pointwise(u) and u.count == value.count]
            known = [u for u in known if all(source.node in scored for source in u.sources)]
        if len(known) == len(users) and len(inside) < len(replaced) + _MOST_FOLLOWED:
            pending += [user for user in dict.fromkeys(known) if user not in inside]
            inside |= set(known)
    return escaping((value for value in pending if value.count < size), inside)


def _as_value(graph: Graph, node: fx.Node) -> Value | None:
    """The tensor that `node` computes, or the one of several that is used, as of `max(dim)`."""
    if isinstance(fx_nodes.example(node), tuple) and len(used := graph.trace.consumers(node)) == 1:
        node = used[0]
    return next(iter(graph.values([node])), None)
