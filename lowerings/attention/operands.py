"""How keys and values reach the tensor cores, and how precise the other side of each product must be.

In the split kernel, codes become float16, which holds them exactly. Queries and weights are scaled into float16's
range, so very large and very small scales lose nothing. Beside float16, a float32 query or weight is rounded, and so is
its remainder: 22 bits, and never TF32. Where at most four queries share an int8 head, the keys are not converted: each
query becomes an integer whose four bytes meet the codes on the integer tensor cores. Any other float32 goes to
`fast_dot`.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from fusion_backend.codegen import decoding, tables
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import CacheProduct, Segment, codes_of

# Inside the loop the tokens end at `last`, and so every load stops there. These run down a tile of the cache.
CACHED = Axis("cached", ix.size_symbol("last"))
NARROW = 256  # elements of a key or value, up to which one warp can hold a tile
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
    planes: tuple[str, ...] = ("",)  # suffixes of the values' variables; each has a product of its own
    joined: str = ""  # the code for the planes' accumulators as one
    repeats_last: bool = False  # rows past the end must repeat the last token, because nothing masks them

    @property
    def cuts(self) -> bool:
        """Whether `fast_dot` multiplies it, which cuts whichever side is float32."""
        return self.dtype == torch.float32 or (self.dtype == torch.bfloat16 and self.pieces > 1)

    @property
    def needs_mending(self) -> bool:
        """Whether it may hold an infinity in float16. Times the other side's remainder, that may give NaN."""
        may_be_infinite = self.stored in (torch.float16, torch.float8_e5m2)
        return may_be_infinite and self.pieces > 1


def fit_one_warp(segment: Segment) -> bool:
    """Whether keys and values need no arithmetic or are packed, and are narrow enough for one warp's registers."""
    widths = [sum(block(product) for product in segment.keys), block(segment.values)]
    products = (*segment.keys, segment.values)
    return max(widths) <= NARROW and all(_element(p) or are_packed(p, segment.token) for p in products)


def in_words(product: CacheProduct, planner: Planner) -> CacheProduct:
    """`product` with the widest loads."""
    if _element(product):
        return product
    return dataclasses.replace(product, cached=decoding.in_words(product.cached, product.axis, planner))


def in_stored_order(product: CacheProduct) -> CacheProduct:
    """`product` with its elements sorted by plane.

    A sum over the elements may take them in any order. In this one, decoded codes stay in their registers.
    """
    found = codes.packing(product.cached, product.axis)
    if block(product) != product.axis.size or not found.within:
        return product
    return product.map(lambda term: tm.substitute(term, {product.axis: found.planes_first(product.axis)}))


def is_gathered(segment: Segment) -> bool:
    """Whether a table in memory says where keys or values are."""
    reads = tm.reads(*(product.cached for product in (*segment.keys, segment.values)))
    return any(tm.reads(*read.args) for read in reads if not tables.is_an_entry(read))


def width(segment: Segment) -> int:
    """The elements of one key or value, weighted by their room: bare packed codes count half, and floats twice."""

    def own(product: CacheProduct) -> int:
        if are_fields(product):
            # Where sums cancel, weights and computed queries are cut in two pieces, which need as much room again.
            is_cut = product is segment.values or _query_bits(product) > _BITS[torch.float16]
            return block(product) // (1 if product.cancels and is_cut else 2)
        if codes_of(product.cached) or are_packed(product, segment.token):
            return block(product)
        return block(product) * max(2, _bytes_beside_codes(product, segment.token) // 2)

    return block_for(max(sum(map(own, segment.keys)), own(segment.values)))


def are_integers(product: CacheProduct) -> bool:
    """Whether the keys can go to the integer tensor cores as they are."""
    read = codes_of(product.cached)
    return read is not None and read.dtype == torch.int8 and not product.cancels


def keys(
    product: CacheProduct, beside: Tile, step: int, variable: str, integers: bool, are_values: bool
) -> CachedOperand:
    """With `integers` the query is cut into bytes, which keep 29 bits below its largest element."""
    source = beside.sibling({CACHED: step, product.axis: block(product)})
    operand = _operand(product, source, step, variable, _query_bits(product), pads=are_values)
    return dataclasses.replace(operand, dtype=torch.int8, pieces=4) if integers else operand


def _query_bits(product: CacheProduct) -> int:
    """The query is rounded no further than the user rounds it, or than it is stored."""
    stored = _BITS.get(product.left.dtype, 8) if product.left.op == "read" else _BITS[torch.float32]
    return stored if product.cancels else min(stored, _BITS[product.dtype])


def values(
    product: CacheProduct, beside: Tile, step: int, rows: int, result: torch.dtype, held_in: str | None
) -> CachedOperand:
    """The weights keep the result's precision. Beside codes that is at least float16's, or short lengths fail.

    `held_in` names the variable of the keys, if their block is also the block of values.
    """
    bits = _BITS[torch.float32 if product.cancels or result == torch.float32 else torch.float16]
    source = beside.sibling({CACHED: step, product.axis: block(product)})
    are_bare_codes = (_element(product) and codes_of(product.cached)) or are_fields(product)
    if _dtype(product) == product.dtype and not are_bare_codes:
        bits = _BITS[product.dtype]  # The user rounds them so.
    if held_in:
        pieces = -(-bits // _BITS[_dtype(product)])
        return CachedOperand(f"v = {held_in}", "", None, _dtype(product), pieces, block(product))
    if _element(product):
        return _paired(product, source, _operand(product, source, step, "v", bits))
    # A masked load's zeros may decode to NaN. A mask for that would cost packed codes more than their decoding.
    repeats_last = are_packed(product, CACHED) and not are_fields(product)
    # The planes stay apart: joined, they would be a block that Triton cannot load through its pipeline.
    found = decoding.in_planes(source, "v", *_block(product, step), pads_down=not repeats_last)
    planes = tuple(plane.removeprefix("v") for plane in found.planes)
    joined = found.joined(rows, [f"accumulator{plane}" for plane in planes])
    dtype, pieces = _dtype(product), -(-bits // _BITS[_dtype(product)])
    return CachedOperand(
        found.statements,
        "",
        None,
        dtype,
        pieces,
        block(product),
        planes=planes,
        joined=joined,
        repeats_last=repeats_last,
    )


def with_latent_marked(segment: Segment) -> Segment:
    keys = {read.tensor for product in segment.keys if (read := codes_of(product.cached))}
    if (values := codes_of(segment.values.cached)) is None or values.tensor not in keys:
        return segment
    *marked, last = (dataclasses.replace(p, is_latent=True) for p in (*segment.keys, segment.values))
    return dataclasses.replace(segment, keys=tuple(marked), values=last)


def keys_that_are_values(segment: Segment) -> int | None:
    """The position of the keys whose 16-bit block is also the block of values, as a latent's is."""
    if fit_one_warp(segment):
        return None
    values, token = segment.values, segment.token
    return next((at for at, keys in enumerate(segment.keys) if _are_same(keys, values, token)), None)


def _are_same(keys: CacheProduct, values: CacheProduct, token: Axis) -> bool:
    if keys.axis.size != values.axis.size:
        return False
    keys = keys.map(lambda term: tm.substitute(term, {keys.axis: values.axis}))
    if _element(values):  # A query in two pieces would leave the block no room in shared memory.
        return _element(keys) is _element(values) and _query_bits(keys) <= _BITS[_dtype(keys)]
    if keys.dtype != values.dtype or values.dtype not in _HALVES:
        return False
    is_plain = not codes.packing(values.cached, values.axis).within and not _bytes_beside_codes(values, token)
    return is_plain and tm.cast(keys.cached, keys.dtype) is tm.cast(values.cached, values.dtype)


def tiled_dtypes(segment: Segment) -> list[torch.dtype]:
    """What the tiled kernel multiplies in, for each product with keys and then for the values.

    That is the user's dtype, or a narrower one that holds both sides exactly.
    """

    def of_keys(product: CacheProduct) -> torch.dtype:
        query, keys = product.left, codes_of(product.cached) or _element(product)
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
    """The stored element, if the tensor cores can take it with no arithmetic but an exact conversion.

    A wide latent's codes are decoded to the user's 16 bits instead. Beside float16 the query must be scaled, and
    Triton keeps a computed query in registers, where the latent's many rows do not fit.
    """
    cached = product.cached
    if read := codes_of(cached):
        is_wide = product.axis.size > NARROW and product.dtype in _HALVES and not product.cancels
        return None if is_wide and product.is_latent else read
    return cached if cached.op == "read" and cached.dtype in _HALVES else None


def are_fields(product: CacheProduct) -> bool:
    """Whether it multiplies bare packed codes, which float16 holds."""
    return codes.packing(product.cached, product.axis).are_fields


def are_packed(product: CacheProduct, token: Axis) -> bool:
    """Whether several of its codes share a word and their scales, and are multiplied in 16 bits."""
    share_words = bool(codes.packing(product.cached, product.axis).within)
    return share_words and _dtype(product) in _HALVES and not _bytes_beside_codes(product, token)


def _bytes_beside_codes(product: CacheProduct, token: Axis) -> int:
    return decoding.bytes_beside_codes(product.cached, token, product.axis)


def _dtype(product: CacheProduct) -> torch.dtype:
    """What the split kernel multiplies in."""
    if (element := _element(product)) is None:
        return torch.float16 if are_fields(product) else product.dtype
    return element.dtype if element.dtype in _HALVES else torch.float16


def _block(product: CacheProduct, step: int) -> tuple[Term, dict[Axis, int], torch.dtype]:
    return product.cached, {CACHED: step, product.axis: block(product)}, _dtype(product)


def padded(term: Term, product: CacheProduct) -> Term:
    """`term` with zeros in the lanes past the end of the product's axis."""
    axis = product.axis
    if block(product) == axis.size or (term.op == "read" and axis in term.free):
        return term
    return tm.where(tm.apply("lt", tm.index(axis), tm.index(axis.size)), term, 0.0)


def _operand(
    product: CacheProduct, source: Tile, step: int, variable: str, bits: int, pads: bool = False
) -> CachedOperand:
    """The other side of the product keeps `bits` bits. With `pads`, decoded rows past the end are zeros."""
    element, dtype = _element(product), _dtype(product)
    count = -(-bits // _BITS[dtype])
    if element is not None:
        positions = {f"{variable}_position{at or ''}": position for at, position in enumerate(element.args)}
        statements = source.assign(**positions)
        for name, position in positions.items():
            source.define(position, name)
        return CachedOperand(statements, source.load(element), element.dtype, dtype, count, block(product))
    statements = decoding.decoded(source, variable, *_block(product, step), pads_down=pads)
    return CachedOperand(statements, "", None, dtype, count, block(product))


def _paired(values: CacheProduct, source: Tile, plain: CachedOperand) -> CachedOperand:
    """Bytes as pairs, where the layout allows: shared memory can transpose only 16-bit elements."""
    read, channel, planner = codes_of(values.cached), values.axis, source.planner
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
    joined = "tl.interleave(accumulator_even, accumulator_odd)"
    return dataclasses.replace(plain, load=load, paired=True, planes=("_even", "_odd"), joined=joined)
