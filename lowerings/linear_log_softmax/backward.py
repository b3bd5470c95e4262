"""The gradients of a head's inputs. One term gives a logit's gradient from the logit and its token's statistics.

Over stored logits that term is pointwise code for Inductor. Otherwise it is the epilogue of a contraction that
computes the logits again, one slab of words at a time. No two programs add to one element.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.contraction import ContractionOp
from fusion_backend.codegen.products.product import Product
from fusion_backend.ir import gradient
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.linear_log_softmax import tiles
from fusion_backend.lowerings.linear_log_softmax.head import Head, Tensors, element, shift_for

FACTORS = {"weight": "hidden", "up": "low"}  # each weight, and what it multiplies


class Normaliser(enum.IntEnum):
    """What the user's code normalises a token's logits with. That decides which of their gradients are NaN."""

    NONE = 0  # None is: the token is sliced off before.
    LOGSUMEXP = 1  # All are if a logit is NaN. Otherwise those of the logits that are +inf.
    SOFTMAX = 2  # All are if a logit is NaN or +inf.


@dataclass(frozen=True)
class Flow:
    """Where gradients come from. Elsewhere they are zero, and must not meet a logit that is not finite."""

    statistics: frozenset[str]
    skips_tokens: bool  # whether the user may have sliced some tokens off


def gradients(
    head: Head, flow: Flow, tensors: Tensors, statistics: Tensor, grad: Tensor, wanted: Collection[str]
) -> dict[str, Tensor]:
    """By the names in `wanted`."""
    upstream = dataclasses.replace(head.table, name="grad")
    grads = {name: upstream[at, head.token] for at, name in enumerate(head.statistics)}
    evaluate = on_tensors(
        [head.table, upstream, normalisers(head)], [statistics, grad, tensors["normalisers"]]
    )
    vectors = {name: evaluate(term, [head.token]) for name, term in _per_token(head, flow, grads).items()}
    tensors = {**tensors, **vectors}
    through_product = not {"hidden", "weight", "up"}.isdisjoint(wanted)
    sought = {*wanted, head.source.tensor.name} if through_product else wanted
    if head.depth is not None:
        return _by_slabs(head, flow, tensors, sought)
    terms, tensors = _of_reads(head, flow, sought), _with_labels(head, tensors)
    buffers = [read.tensor for read in tm.reads(head.source, *terms.values())]
    evaluate = on_tensors(buffers, [tensors[buffer.name] for buffer in buffers])
    found = {
        read.tensor.name: _summed(head, evaluate(term, [head.token, head.word]), read).to(read.dtype)
        for read, term in terms.items()
    }
    if "up" in wanted and "logits" in found:
        found["up"] = found["logits"].T @ tensors["low"]
    return {name: own for name, own in found.items() if name in wanted}


def normalisers(head: Head) -> Buffer:
    return Buffer("normalisers", (head.token.size,), torch.int8)


def of_stored_logit(head: Head, flow: Flow, grads: Mapping[str, Term]) -> Term:
    """A stored logit's gradient, from those of its token's statistics."""
    vectors = _per_token(head, flow, grads)
    vectors |= {
        f"label{at}": tm.cast(head.label_table[at, head.token], torch.int32) for at in range(head.labels)
    }
    term = _of_reads(head, flow, {"logits"})[head.source]
    return tm.rewrite([term], lambda part: part.tensor and vectors.get(part.tensor.name))[0]


def _per_token(head: Head, flow: Flow, grads: Mapping[str, Term]) -> dict[str, Term]:
    """The vectors that `_of_reads` reads, by name."""
    values = {name: head.table[at, head.token] for at, name in enumerate(head.statistics)}
    share, normaliser = grads["log_total"], normalisers(head)[head.token]
    for name in head.means:
        share = share + grads[name] * (1 - values[name]) if name in flow.statistics else share
    is_infinite = tm.apply("eq", tm.apply("abs", values["max"]), math.inf)
    is_spoilt = tm.apply("logical_and", tm.apply("eq", normaliser, int(Normaliser.SOFTMAX)), is_infinite)
    return {
        "row_max": values["max"],
        "log_total": values["log_total"],
        "share": tm.where(is_spoilt, math.nan, share),
        "used": tm.apply("ne", normaliser, int(Normaliser.NONE)),
    } | {f"grad_{name}": own for name, own in grads.items()}


def _with_labels(head: Head, tensors: Tensors) -> Tensors:
    return {**tensors, **{f"label{at}": tensors["labels"][at].int() for at in range(head.labels)}}


def _of_reads(head: Head, flow: Flow, wanted: Collection[str]) -> dict[Term, Term]:
    """For each wanted read of the logit's, what one token and one word add to its gradient."""

    def vector(name: str, dtype: torch.dtype = torch.float32) -> Term:
        return element(name, dtype, head.token)

    logit = head.logit_from(head.source)
    shifted, share = logit - shift_for(vector("row_max")), vector("share")
    if "mean" in flow.statistics:
        share = share + vector("grad_mean") * shifted
    if "safe_mean" in flow.statistics:
        share = share + vector("grad_safe_mean") * tm.where(tm.apply("eq", shifted, -math.inf), 0.0, shifted)
    seed = tm.apply("exp", shifted - vector("log_total")) * share
    seed = tm.where(vector("used", torch.bool), seed, 0.0) if flow.skips_tokens else seed
    for at in range(head.labels):
        is_label = tm.apply("eq", tm.index(head.word), vector(f"label{at}", torch.int32))
        seed = seed + tm.where(is_label, vector(f"grad_chosen{at}"), 0.0)
    for at, weight in enumerate(head.weights):
        seed = seed + vector(f"grad_sum{at}") * weight if f"sum{at}" in flow.statistics else seed
    return gradient.of_reads([(logit, seed, ())], lambda read: read.tensor.name in wanted, None)


def _summed(head: Head, grad: Tensor, read: Term) -> Tensor:
    """`grad[token, word]`, summed over the axes that `read` lacks."""
    dims = [dim for dim, axis in enumerate([head.token, head.word]) if axis not in read.free]
    return grad.sum(dims, dtype=torch.float32) if dims else grad


def _by_slabs(head: Head, flow: Flow, tensors: Tensors, wanted: Collection[str]) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = {}
    pieces: dict[str, list[Tensor]] = {}
    for start in range(0, int(head.word.size), tiles.SLAB):
        slab, own = head.slab(tensors, start, tiles.SLAB)
        terms, own = _of_reads(slab, flow, wanted), _with_labels(slab, own)
        # A bias has the term of the product itself, so the two share one contraction.
        computed = functools.cache(functools.partial(recomputed, slab, own))
        for read, term in terms.items():
            is_of_product = read.tensor.name == "bias" or term is terms.get(slab.source)
            grad, name = computed(term, head.dtype if is_of_product else torch.float32), read.tensor.name
            if read is slab.source:
                for weight in filter(wanted.__contains__, FACTORS):
                    pieces.setdefault(weight, []).append(grad.T @ own[FACTORS[weight]])
                if "hidden" in wanted:
                    totals["hidden"] = _plus_product(slab, totals.get("hidden"), grad, own["weight"])
            elif slab.word in read.free:
                pieces.setdefault(name, []).append(_summed(slab, grad, read))
            else:
                totals[name] = totals.get(name, 0) + _summed(slab, grad, read)
    found = totals | {name: torch.cat(own) for name, own in pieces.items()}
    return {name: grad.to(tensors[name].dtype) for name, grad in found.items()}


def recomputed(head: Head, tensors: Tensors, term: Term, dtype: torch.dtype) -> Tensor:
    """`term` for every token and word, with the sums of the forward pass."""
    assert head.depth is not None
    hidden, weight = head.operands
    product = _product(head, hidden, weight, (head.token, head.word), head.depth)
    [result] = tm.rewrite([term], {head.source: product.total}.get)
    return _contracted(product, tm.cast(result, dtype), tensors)


def _plus_product(head: Head, earlier: Tensor | None, grad: Tensor, weight: Tensor) -> Tensor:
    """`earlier + grad @ weight`, in float32."""
    assert head.depth is not None
    axes, left = (head.token, head.depth), element("grad", head.dtype, head.token, head.word)
    product = _product(head, left, head.operands[1], axes, head.word)
    result = product.total if earlier is None else product.total + element("earlier", torch.float32, *axes)
    return _contracted(product, result, {"grad": grad, "weight": weight, "earlier": earlier})


def _product(head: Head, left: Term, right: Term, axes: tuple[Axis, Axis], summed: Axis) -> Product:
    return Product(left, right, axes, (summed,), head.dtype, tf32=head.tf32, invariant=head.invariant)


def _contracted(product: Product, result: Term, tensors: Tensors) -> Tensor:
    buffers = tuple(read.tensor for read in tm.reads(*product.factors, result) if read is not product.total)
    return ContractionOp(buffers, product, result)(*(tensors[buffer.name] for buffer in buffers))[0]
