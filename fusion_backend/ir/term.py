"""Terms: one element of a tensor, as an expression of its indices.

Terms are interned, so equal terms are the same object and a chain of any length stays a graph
of that length. Nothing here recurses on a term's depth.

A tensor may bring a dict `terms`, as the values of a user's graph do. Every term that reads it is interned
there and not globally, so that nothing keeps the graph alive once it has been compiled.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import sympy
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr

Operand: TypeAlias = "Term | float"
Result = TypeVar("Result")

# `amax` shares its gradient among ties and `max` gives it to the first. `peak` is the maximum
# that a softmax subtracts: it has no gradient, and may ignore NaN.
# `whole` stands for a tensor passed to an opaque `call`.
REDUCTIONS = frozenset({"sum", "amax", "amin", "max", "min", "peak", "whole"})
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})

_INTERNED: MutableMapping[Any, Term] = weakref.WeakValueDictionary()
_SERIALS = itertools.count()


class Tensor(Protocol):
    """What a term can read: a value of the user's graph, or a buffer of a kernel."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[Expr, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...


class Term:
    """`op` applied to `args`. Build terms with the functions of this module and with operators.

    | op | detail |
    |---|---|
    | `const` | the number |
    | `index` | an index expression, used as an integer |
    | `read` | (tensor, indices) |
    | a reduction | the axes that it runs over |
    | `bitcast` | None. Its arguments are integers, lowest bits first |
    | `maximum`, `minimum` | the first argument's share of the gradient at a tie |
    """

    op: str
    args: tuple[Term, ...]
    dtype: torch.dtype
    detail: Any
    free: frozenset[Axis]  # the axes that the value depends on
    _table: MutableMapping[Any, Term]  # where it is interned
    _serial: int  # unlike an `id`, never used again

    def __new__(cls, op: str, args: tuple[Term, ...], dtype: torch.dtype, detail: Any = None) -> Term:
        key = (op, args, dtype, repr(detail) if op == "const" else detail)
        table = getattr(detail[0], "terms", _INTERNED) if op == "read" else _INTERNED
        for arg in args:
            table = arg._table if table is _INTERNED else table
        if (term := table.get(key)) is None:
            term = super().__new__(cls)
            term.op, term.args, term.dtype, term.detail = op, args, dtype, detail
            free = ix.axes_of(*term.indices).union(*(arg.free for arg in args))
            term.free = free.difference(detail if op in REDUCTIONS else lookups(term.indices))
            term._table, term._serial = table, next(_SERIALS)
            table[key] = term
        return term

    @property
    def tensor(self) -> Any:
        """The tensor that a `read` reads, else None."""
        return self.detail[0] if self.op == "read" else None

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.detail[1] if self.op == "read" else (self.detail,) if self.op == "index" else ()

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the term's structure that is the same in every process."""
        for term in walk([self], lambda t: [arg for arg in t.args if "digest" not in vars(arg)]):
            axes = term.detail if term.op in REDUCTIONS else ix.by_name(ix.axes_of(*term.indices))
            parts = (term.op, term.dtype, term.detail, [a.size for a in axes], [a.digest for a in term.args])
            vars(term)["digest"] = hashlib.sha256(repr(parts).encode()).hexdigest()
        return vars(self)["digest"]

    def __repr__(self) -> str:
        if self.op == "read":
            return f"{self.tensor.name}{list(self.indices)}"
        return str(self.detail) if self.op in ("const", "index") else f"<{self.op} {self.digest[:24]}>"

    def __add__(self, other: Operand) -> Term:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Term:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Term:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return apply("div", other, self)

    def __neg__(self) -> Term:
        return apply("neg", self)


class Lookup(Axis):
    """An index whose value is data, as in `table[position]`. Code that uses it asserts that it is in `range(size)`."""

    _term: Callable[[], Term]
    _serial: int

    def __new__(cls, term: Term, size: Expr) -> Lookup:
        lookup: Any = super().__new__(cls, f"at_{term.digest[:16]}", size)
        # Global caches of expressions, sympy's among them, hold on to an index. It must not hold on to a graph.
        lookup._term = (lambda: term) if term._table is _INTERNED else weakref.ref(term)
        lookup._serial = term._serial
        return lookup

    @property
    def term(self) -> Term:
        return self._term()

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), self._serial)


class SafeLookup(Lookup):
    """A lookup that is in range by construction, and needs no assert."""


def lookups(indices: Iterable[Expr]) -> list[Lookup]:
    """The data-dependent indices, in the order of the `args` of the term that has them."""
    found = [axis for axis in ix.axes_of(*indices) if isinstance(axis, Lookup)]
    return found and list(ix.by_name(found))


def const(value: float, dtype: torch.dtype) -> Term:
    """An integer wraps around into `dtype`, as `0xF0` does beside an int8 tensor."""
    if dtype.is_floating_point or dtype == torch.bool:
        return Term("const", (), dtype, float(value) if dtype.is_floating_point else bool(value))
    return Term("const", (), dtype, wrapped(int(value), dtype))


def wrapped(value: int, dtype: torch.dtype) -> int:
    least = torch.iinfo(dtype).min
    return (value - least) % 256**dtype.itemsize + least


def index(expr: Expr) -> Term:
    expr = sympy.sympify(expr)
    if expr.is_Integer:
        return const(int(expr), torch.int64)
    return Term("index", tuple(at.term for at in lookups([expr])), torch.int64, expr)


def read(tensor: Tensor, indices: Sequence[Expr]) -> Term:
    at, found = _normalised(tuple(indices), tuple(tensor.shape))
    return Term("read", tuple(lookup.term for lookup in found), tensor.dtype, (tensor, at))


@functools.lru_cache(maxsize=8192)
def _normalised(indices: tuple[Expr, ...], shape: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], list[Lookup]]:
    """In a dimension of size 1 the index is 0, but an axis of that very size stays: kernels mask or check it."""
    pairs = zip(map(sympy.sympify, indices), shape, strict=True)
    at = tuple(ix.ZERO if n == 1 and not (type(i) in (Axis, Lookup) and i.size == 1) else i for i, n in pairs)
    return at, lookups(at)


def cast(term: Term, dtype: torch.dtype) -> Term:
    return term if term.dtype == dtype else Term("cast", (term,), dtype)


def apply(op: str, *operands: Operand, dtype: torch.dtype | None = None, detail: Any = None) -> Term:
    """A pointwise operation. Numbers take the type of the terms beside them."""
    values = operands[1:] if op == "where" else operands
    dtypes = [operand.dtype for operand in values if isinstance(operand, Term)]
    if len(set(dtypes)) > 1:  # PyTorch promotes no float8.
        dtypes = [torch.float16 if own.is_floating_point and own.itemsize == 1 else own for own in dtypes]
    common = functools.reduce(torch.promote_types, dtypes) if dtypes else dtype or torch.float32
    args = tuple(operand if isinstance(operand, Term) else const(operand, common) for operand in operands)
    if op == "mul" and args[0] is args[1]:
        op, args = "square", args[:1]
    return Term(op, args, dtype or (torch.bool if op in COMPARISONS else common), detail)


def where(condition: Term, then: Operand, otherwise: Operand) -> Term:
    return apply("where", condition, then, otherwise)


def reduce(op: str, axes: Iterable[Expr], body: Term) -> Term:
    """`body` reduced over `axes`. The index 0, of a dimension of size 1, may stand among them."""
    axes = [axis for axis in axes if isinstance(axis, Axis)]
    present = tuple(axis for axis in axes if axis in body.free)
    term = Term(op, (body,), body.dtype, present) if present else body
    repeats = ix.numel(axis.size for axis in axes if axis not in body.free)
    return term * as_number(repeats, term.dtype) if op == "sum" and repeats != 1 else term


def as_number(size: Expr, dtype: torch.dtype) -> Term:
    return const(int(size), dtype) if ix.is_static(size) else cast(index(size), dtype)


def softmax(logit: Term, axis: Expr) -> Term:
    weight = apply("exp", logit - reduce("peak", [axis], logit))
    return weight / reduce("sum", [axis], weight)


def walk(
    roots: Iterable[Term], children: Callable[[Term], Iterable[Term]] = lambda t: t.args
) -> Iterator[Term]:
    """Every term under `roots` once, each after its children."""
    seen: set[Term] = set()
    stack: list[tuple[Term | None, Iterator[Term]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for child in pending:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            stack.pop()
            if parent is not None:
                yield parent


def fold(
    roots: Sequence[Term],
    combine: Callable[[Term, list[Result]], Result],
    children: Callable[[Term], Iterable[Term]] = lambda t: t.args,
) -> list[Result]:
    """A result for each root, bottom up: `combine` gets each term once, with the results of its children."""
    done: dict[Term, Result] = {}
    for term in walk(roots, children):
        done[term] = combine(term, [done[child] for child in children(term)])
    return [done[root] for root in roots]


def reads(*roots: Term) -> list[Term]:
    return [term for term in walk(roots) if term.op == "read"]


def sums(*roots: Term) -> list[Term]:
    """Each after the sums inside it."""
    return [term for term in walk(roots) if term.op == "sum"]


def free_axes(*terms: Term) -> frozenset[Axis]:
    return frozenset().union(*(term.free for term in terms))


def undetached(term: Term) -> Term:
    return term.args[0] if term.op == "detach" else term


def rebuild(term: Term, args: Sequence[Term], mapping: Mapping[Expr, Expr] | None = None) -> Term:
    """`term` with other arguments, and with `mapping` applied to its own indices."""
    if term.op in ("read", "index"):
        changes = dict(mapping or {})
        for old, new in zip(lookups(term.indices), args, strict=True):
            is_plain = new.op == "const" and (
                isinstance(old, SafeLookup) or ix.within(new.detail, 0, old.size)
            )
            changes[old] = sympy.Integer(new.detail) if is_plain else type(old)(new, old.size)
        indices = [ix.substitute(i, changes) for i in term.indices]
        return read(term.tensor, indices) if term.op == "read" else index(indices[0])
    if term.op in REDUCTIONS:
        return reduce(term.op, term.detail, args[0])
    if term.op in ("const", "cast"):
        return cast(args[0], term.dtype) if args else term
    return apply(term.op, *args, dtype=term.dtype, detail=term.detail)


def rewrite(roots: Sequence[Term], rule: Callable[[Term], Term | None]) -> list[Term]:
    """Replaces, bottom up, each term for which `rule` gives another."""

    def rewritten(term: Term, args: list[Term]) -> Term:
        current = term if tuple(args) == term.args else rebuild(term, args)
        return rule(current) or current

    return fold(roots, rewritten)


def substitute(root: Term, mapping: Mapping[Axis, Expr]) -> Term:
    """`root` at other indices. Reductions are renamed as needed, so none captures an index."""
    # A job is a term with the part of the mapping that reaches it.
    Job = tuple[Term, frozenset[tuple[Axis, Expr]]]
    done: dict[Job, Term] = {}

    def job(term: Term, scope: Mapping[Axis, Expr]) -> Job:
        return term, frozenset((a, sympy.sympify(scope[a])) for a in term.free if scope.get(a, a) != a)

    stack = [job(root, mapping)]
    while stack:
        term, changes = current = stack[-1]
        scope = dict(changes)
        if changes and term.op in REDUCTIONS:
            taken = frozenset().union(*(index(scope.get(a, a)).free for a in term.free))
            scope |= dict(zip(term.detail, ix.fresh_axes([a.size for a in term.detail], taken), strict=True))
        jobs = [job(arg, scope) for arg in term.args] if changes else []
        if waiting := [j for j in jobs if j not in done]:
            stack += waiting
            continue
        args = [done[j] for j in jobs]
        if changes and term.op in REDUCTIONS:
            done[current] = reduce(term.op, [scope[axis] for axis in term.detail], args[0])
        else:
            done[current] = rebuild(term, args, scope) if changes else term
        stack.pop()
    return done[job(root, mapping)]
