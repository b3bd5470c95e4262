"""How keys and values reach the tensor cores, and how precise the other side of each product must be.

In the split kernel, codes become float16, which holds them exactly. Queries and weights are scaled into float16's
range, so very large and very small scales lose nothing. A float32 query or result gets two float16 pieces, 22 bits,
and never TF32. Where at most four queries share an int8 head, the keys are not converted: each query becomes an
integer whose four bytes meet the codes on the integer tensor cores.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import CODES, CacheProduct, Segment, codes_of

# Inside the loop the tokens end at `last`, and so every load stops there. These run down a tile of the cache.
CACHED = Axis("cached", ix.size_symbol("last"))
_HALVES = (torch.float16, torch.bfloat16)
_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 22}  # of a number, that products keep


@dataclass(frozen=True)
class CachedOperand:
    """How the cached side of a product reaches the tensor cores, and what that asks of the other side."""

    statements: str  # that compute the operand, or the positions that a stored one is gathered from
    load: str
    stored: torch.dtype | None  # None if it is computed
    dtype: torch.dtype  # in the product
    pieces: int  # the other side is split into this many numbers of that dtype
    block: int
    paired: bool = False  # even and odd channels are loaded together


def are_stored(segment: Segment) -> bool:
    """Whether keys and values need no arithmetic, and fit one warp's registers."""
    widths = [sum(block(product) for product in segment.keys), block(segment.values)]
    return max(widths) <= 256 and all(_element(p) is not None for p in (*segment.keys, segment.values))


def is_gathered(segment: Segment) -> bool:
    """Whether a table in memory says where keys or values are."""
    reads = tm.reads(*(product.cached for product in (*segment.keys, segment.values)))
    return any(tm.reads(*read.args) for read in reads)


def width(segment: Segment) -> int:
    """The elements of one key or value, with those that are not stored as bytes counted twice."""

    def own(product: CacheProduct) -> int:
        return block(product) * (1 if codes_of(product.cached) else 2)

    return block_for(max(sum(map(own, segment.keys)), own(segment.values)))


def are_integers(product: CacheProduct) -> bool:
    """Whether the keys can go to the integer tensor cores as they are."""
    codes = codes_of(product.cached)
    return codes is not None and codes.dtype == torch.int8 and not product.cancels


def keys(product: CacheProduct, beside: Tile, step: int, variable: str, integers: bool) -> CachedOperand:
    """The query is rounded no further than the user rounds it, or than it is stored.

    With `integers` it is cut into bytes instead, which keep 29 bits below its largest element.
    """
    stored = _BITS.get(product.left.dtype, 8) if product.left.op == "read" else _BITS[torch.float32]
    source = beside.sibling({CACHED: step, product.axis: block(product)})
    bits = stored if product.cancels else min(stored, _BITS[product.dtype])
    operand = _operand(product, source, step, variable, bits)
    return dataclasses.replace(operand, dtype=torch.int8, pieces=4) if integers else operand


def values(
    product: CacheProduct, beside: Tile, step: int, planner: Planner, result: torch.dtype
) -> CachedOperand:
    """The weights keep the result's precision. Beside codes that is at least float16's, or short lengths fail."""
    bits = _BITS[torch.float32 if product.cancels or result == torch.float32 else torch.float16]
    if product.cached.op == "read" and product.cached.dtype == product.dtype and product.dtype in _HALVES:
        bits = _BITS[product.dtype]  # The user rounds them so.
    source = beside.sibling({CACHED: step, product.axis: block(product)})
    return _paired(product, source, planner, _operand(product, source, step, "v", bits))


def tiled_dtypes(segment: Segment) -> list[torch.dtype]:
    """What the tiled kernel multiplies in, for each product with keys and then for the values.

    That is the user's dtype, or a narrower one that holds both sides exactly.
    """

    def of_keys(product: CacheProduct) -> torch.dtype:
        query, keys = product.left, _element(product)
        if query.op == "read" and query.dtype in _HALVES and keys and keys.dtype in (query.dtype, *CODES):
            return query.dtype
        # A query that has taken the keys' scales may be too small for float16.
        return torch.float32 if product.dtype == torch.float16 and query.op != "read" else product.dtype

    return [*map(of_keys, segment.keys), segment.values.dtype]


def block(product: CacheProduct) -> int:
    return max(32, block_for(product.axis.size))


def _element(product: CacheProduct) -> Term | None:
    """The stored element, if the tensor cores can take it with no arithmetic but an exact conversion."""
    cached = product.cached
    return codes_of(cached) or (cached if cached.op == "read" and cached.dtype in _HALVES else None)


def padded(term: Term, product: CacheProduct, *axes: Axis) -> Term:
    """`term` with zeros in the lanes past the end of the product's axis, and of `axes`."""
    if term.op == "read" and term.free >= {product.axis, *axes}:
        return term
    for axis in [product.axis] * (block(product) != product.axis.size) + list(axes):
        term = _within(term, axis)
    return term


def _operand(product: CacheProduct, source: Tile, step: int, variable: str, bits: int) -> CachedOperand:
    """The other side of the product keeps `bits` bits."""
    element = _element(product)
    dtype = product.dtype if element is None else element.dtype if element.dtype in _HALVES else torch.float16
    count = -(-bits // _BITS[dtype])
    if element is not None:
        positions = {f"{variable}_position{at or ''}": position for at, position in enumerate(element.args)}
        statements = source.assign(**positions)
        for name, position in positions.items():
            source.define(position, name)
        return CachedOperand(statements, source.load(element), element.dtype, dtype, count, block(product))
    return CachedOperand(_computed(product, source, step, variable), "", None, dtype, count, block(product))


def _computed(product: CacheProduct, source: Tile, step: int, variable: str) -> str:
    """Elements that share a scale get a dimension of their own, so that the scale is loaded once."""
    axis = product.axis
    digits = pieces.digits([product.cached], [axis])[axis]
    if len(digits) == 1 or any(block_for(digit.size) != digit.size for digit in digits[1:]):
        return source.assign(**{variable: padded(product.cached, product, CACHED)})
    names = [
        Axis(f"{variable}_token", CACHED.size),
        *(Axis(f"{variable}_at{n}", d.size) for n, d in enumerate(digits)),
    ]
    extents = [
        step,
        block(product) // int(ix.numel(d.size for d in digits[1:])),
        *(int(d.size) for d in digits[1:]),
    ]
    tile = source.sibling(dict(zip(names, extents, strict=True)))
    term = tm.substitute(
        product.cached, {CACHED: names[0], axis: ix.flatten(names[1:], [d.size for d in digits])}
    )
    for own, extent in zip(names, extents, strict=True):
        term = term if own.size == extent else _within(term, own)
    lines = [f"{own} = {'start + ' * (own is names[0])}{tile.lanes(own)}" for own in names]
    shaped = f"{variable} = tl.reshape({variable}, [{step}, {block(product)}])"
    return "\n".join([*lines, tile.assign(**{variable: term}), shaped])


def _within(term: Term, axis: Axis) -> Term:
    return tm.where(tm.apply("lt", tm.index(axis), tm.index(axis.size)), term, 0.0)


def _paired(values: CacheProduct, source: Tile, planner: Planner, plain: CachedOperand) -> CachedOperand:
    """Bytes as pairs, where the layout allows: shared memory can transpose only 16-bit elements."""
    codes, channel = codes_of(values.cached), values.axis
    if codes is None or codes.tensor not in planner.aligned or channel.size % 2:
        return plain
    start = tm.substitute(codes, {channel: ix.ZERO})
    for index, origin, stride in zip(
        codes.indices, start.indices, planner.strides(codes.tensor), strict=True
    ):
        if stride == 1 and index != 0:
            if ix.simplify(index - origin) != channel or ix.exact_quotient(origin, 2) is None:
                return plain
        elif index != origin:
            return plain
    tests = [source.mask(start.free), f"pair < {channel.size // 2}" * (block(values) != channel.size)]
    mask = " & ".join(f"({test})" for test in tests) if all(tests) else tests[0]
    load = f"tl.load(({source.pointer(start)}).to(tl.pointer_type(tl.int16)) + pair, mask={mask}, other=0)"
    return dataclasses.replace(plain, load=load, paired=True)
