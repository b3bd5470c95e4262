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

from fusion_backend.codegen import decoding
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import CacheProduct, Segment, codes_of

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
    return max(widths) <= 256 and all(_element(p) or are_fields(p) for p in (*segment.keys, segment.values))


def in_stored_order(product: CacheProduct, planner: Planner) -> tuple[CacheProduct, Expr]:
    """`product` with the widest loads and its elements sorted by plane, and the position that each then has.

    A sum over the elements may take them in any order. In this one, decoded codes stay in their registers.
    """
    if _element(product):
        return product, product.axis
    cached, position = decoding.in_words(product.cached, product.axis, planner), product.axis
    if block(product) == product.axis.size and (found := codes.packing(cached, product.axis)).within:
        position = found.planes_first(product.axis)
    product = dataclasses.replace(product, cached=cached)
    return product.map(lambda term: tm.substitute(term, {product.axis: position})), position


def is_gathered(segment: Segment) -> bool:
    """Whether a table in memory says where keys or values are."""
    reads = tm.reads(*(product.cached for product in (*segment.keys, segment.values)))
    return any(tm.reads(*read.args) for read in reads)


def width(segment: Segment) -> int:
    """The elements of one key or value. Packed codes count half, and what is not stored as bytes twice."""

    def own(product: CacheProduct) -> int:
        if are_fields(product):
            # Beside a zero point the other side has two pieces, which take the registers.
            return block(product) // (1 if product.cancels else 2)
        return block(product) * (1 if codes_of(product.cached) else 2)

    return block_for(max(sum(map(own, segment.keys)), own(segment.values)))


def are_integers(product: CacheProduct) -> bool:
    """Whether the keys can go to the integer tensor cores as they are."""
    read = codes_of(product.cached)
    return read is not None and read.dtype == torch.int8 and not product.cancels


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
        if (
            query.op == "read"
            and query.dtype in _HALVES
            and keys
            and keys.dtype in (query.dtype, *codes.CODES)
        ):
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


def are_fields(product: CacheProduct) -> bool:
    """Whether it multiplies bare packed codes, which float16 holds."""
    return codes.packing(product.cached, product.axis).are_fields


def padded(term: Term, product: CacheProduct) -> Term:
    """`term` with zeros in the lanes past the end of the product's axis."""
    axis = product.axis
    if block(product) == axis.size or (term.op == "read" and axis in term.free):
        return term
    return tm.where(tm.apply("lt", tm.index(axis), tm.index(axis.size)), term, 0.0)


def _operand(product: CacheProduct, source: Tile, step: int, variable: str, bits: int) -> CachedOperand:
    """The other side of the product keeps `bits` bits."""
    element = _element(product)
    if element is None:
        dtype = torch.float16 if are_fields(product) else product.dtype
    else:
        dtype = element.dtype if element.dtype in _HALVES else torch.float16
    count = -(-bits // _BITS[dtype])
    if element is not None:
        positions = {f"{variable}_position{at or ''}": position for at, position in enumerate(element.args)}
        statements = source.assign(**positions)
        for name, position in positions.items():
            source.define(position, name)
        return CachedOperand(statements, source.load(element), element.dtype, dtype, count, block(product))
    blocks = {CACHED: step, product.axis: block(product)}  # The scores of keys past the end are masked.
    statements = decoding.decoded(source, variable, product.cached, blocks, dtype, pads_down=variable == "v")
    return CachedOperand(statements, "", None, dtype, count, block(product))


def _paired(values: CacheProduct, source: Tile, planner: Planner, plain: CachedOperand) -> CachedOperand:
    """Bytes as pairs, where the layout allows: shared memory can transpose only 16-bit elements."""
    read, channel = codes_of(values.cached), values.axis
    if read is None or read.tensor not in planner.aligned or channel.size % 2:
        return plain
    start = tm.substitute(read, {channel: ix.ZERO})
    for index, origin, stride in zip(read.indices, start.indices, planner.strides(read.tensor), strict=True):
        if stride == 1 and index != 0:
            if ix.simplify(index - origin) != channel or ix.exact_quotient(origin, 2) is None:
                return plain
        elif index != origin:
            return plain
    tests = [source.mask(start.free), f"pair < {channel.size // 2}" * (block(values) != channel.size)]
    mask = " & ".join(f"({test})" for test in tests) if all(tests) else tests[0]
    load = f"tl.load(({source.pointer(start)}).to(tl.pointer_type(tl.int16)) + pair, mask={mask}, other=0)"
    return dataclasses.replace(plain, load=load, paired=True)
