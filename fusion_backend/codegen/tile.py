"""Writes terms as Triton statements: this is how the user's arithmetic fills a template's holes."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import sympy
import torch

from fusion_backend.codegen import naming, printer, short_integers
from fusion_backend.codegen.asserts import checked_index
from fusion_backend.codegen.plan import Buffer, Planner, Reinterpreted
from fusion_backend.codegen.rolling import Loop, roll
from fusion_backend.ir import index as ix
from fusion_backend.ir import intervals
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.pointwise import POINTWISE
from fusion_backend.ir.term import Term

_INLINE_WIDTH = 56
_INT32_END = 2**31


def block_for(size: Expr) -> int:
    """The power of two that holds `size` elements."""
    return 1 << (int(size) - 1).bit_length()


def unsupported(*terms: Term, deep: bool = True) -> str | None:
    """Why a kernel cannot compute `terms`, or None. Without `deep`, their arguments are not looked at."""
    for term in tm.walk(terms) if deep else terms:
        if term.dtype not in printer.TRITON_TYPES:
            return f"it computes in {term.dtype}, and the kernels compute in float32"
    return None


class Tile:
    """A block of elements that one program works on, and the code that computes terms over it.

    `blocks` maps each dimension's axis to its extent. The template defines a variable for each
    of these, named after the axis: `start + {{ tile.lanes(axis) }}`. Any other axis of `terms` is a
    scalar variable of the template's, unless it is named by `fresh_axes`: then the tile
    gains a dimension for it, before the others. Lanes past an axis's size are masked.

    Floating-point values are float32. Only explicit casts round. A `Lookup` that may be out of range is asserted.
    """

    def __init__(self, planner: Planner, blocks: Mapping[Axis, int], terms: Iterable[Term] = ()) -> None:
        self.planner = planner
        self._blocks = dict(blocks)
        inner = {a for t in tm.walk(terms) for a in t.free if ix.is_fresh(a) and a not in blocks}
        self._inner = sorted(inner, key=lambda axis: (int(axis.name[1:]), int(axis.size)))
        # Triton spreads threads over the first dimensions first, so inner reductions stay within a warp.
        self._dims = list(dict.fromkeys(axis.name for axis in (*self._inner, *blocks)))
        self._counts: collections.Counter[str] = collections.Counter()
        self._known: dict[Term, str] = {}
        self._magnitudes: dict[Term, float] = {}
        self.ragged: set[Axis] = set()  # masked whatever their size: their blocks start anywhere
        self.contracts = True  # whether the compiler may fuse a product into a sum, and so skip its rounding
        self.adds_in_order = False  # whether a sum has one order in every layout, as batch invariance needs
        self._declared: set[Axis] = set()

    def sibling(self, blocks: Mapping[Axis, int], terms: Iterable[Term] = ()) -> Tile:
        """Another tile of the same kernel. The two never name a variable alike."""
        tile = Tile(self.planner, blocks, terms)
        tile._counts, tile.contracts, tile.adds_in_order = self._counts, self.contracts, self.adds_in_order
        return tile

    def lanes(self, axis: Axis | str) -> str:
        """`tl.arange` over the block of `axis`, along its dimension."""
        if isinstance(axis, str):
            axis = next(a for a in self._blocks if a.name == axis)
        spread = ", ".join(":" if name == axis.name else "None" for name in self._dims)
        return f"tl.arange(0, {self._block(axis)})" + (f"[{spread}]" if len(self._dims) > 1 else "")

    def inner_lanes(self) -> list[str]:
        """Statements that define the axes named by `fresh_axes`. Later statements then leave those out."""
        self._declared.update(self._inner)
        return [f"{self._name(axis)} = {self.lanes(axis)}" for axis in self._inner]

    def shape(self, axes: Iterable[Axis]) -> list[int]:
        """That of a variable which varies with `axes`."""
        blocks = {axis.name: self._block(axis) for axis in axes if axis.name in self._dims}
        return [blocks.get(name, 1) for name in self._dims]

    def mask(self, axes: Iterable[Axis]) -> str:
        """The condition under which lanes are real, or "" if all are."""
        tests = [
            f"{self._name(axis)} < {printer.expression(axis.size)}"
            for axis in sorted(
                set(axes), key=lambda a: self._dims.index(a.name) if a.name in self._dims else -1
            )
            if axis.name in self._dims
            and (axis in self.ragged or ix.exact_quotient(axis.size, self._block(axis)) is None)
        ]
        return " & ".join(f"({test})" for test in tests) if len(tests) > 1 else "".join(tests)

    def pointer(self, element: Term) -> str:
        """The address of a buffer's element, in 64 bits unless 32 are certain to do."""
        offset, parts = self._offset(element), [element.tensor.name]
        if isinstance(element.tensor, Reinterpreted):
            parts[0] += f".to(tl.pointer_type({printer.TRITON_TYPES[element.dtype]}))"
        for addend in printer.ordered(offset) if offset != 0 else ():
            # Each addend is added to the pointer, so only a product can overflow. Its stride must fit too.
            wide = addend.is_Mul and not (ix.within(addend, 0, 2**31) and addend.as_coeff_Mul()[0] < 2**31)
            text = printer.expression(addend, self._wide_name if wide else self._name)
            parts.append(text)
        return " + ".join(parts)

    def load(self, element: Term, once: bool = False) -> str:
        """Loads a buffer's elements in their own dtype. Masked lanes are 0.

        `once` tells the L2 cache that they will not be read again.
        """
        mask = self.mask(element.free)
        other = "0.0" if element.dtype.is_floating_point else "0"
        pointer, moves = self.pointer(element), tm.index(self._offset(element)).free
        if any(axis.name in self._dims for axis in element.free - moves):  # A stride is 0.
            pointer += f" + tl.zeros({self.shape(element.free)}, tl.int32)"
        options = f", mask={mask}, other={other}" if mask else ""
        return f"tl.load({pointer}{options}" + (', eviction_policy="evict_first")' if once else ")")

    def variable(self, stem: str) -> str:
        """A name that nothing else in the kernel has."""
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def define(self, term: Term, variable: str) -> None:
        """Tells the tile that the template holds `term` in `variable`."""
        self._known[term] = variable

    def assign(self, **results: Term) -> str:
        """Statements that leave each term in the variable named for it."""
        before = dict(self._known)
        # A variable that other terms are still read from is assigned last.
        in_use = {*re.findall(r"\w+", " ".join(before.values())), *_names(results.values())}
        targets = {term: name for name, term in reversed(results.items()) if name not in in_use}
        lines = self._statements(list(results.values()), targets=targets)
        lines += [
            f"{name} = {self._value(term)}" for name, term in results.items() if self._value(term) != name
        ]
        self._known = before  # The template may change these variables.
        return "\n".join(lines)

    def store(self, values: Mapping[Term, Term]) -> str:
        """Statements that write each value to its element of a buffer."""
        values = {
            at: v.args[0] if v.op == "cast" and v.dtype == at.dtype != torch.bool else v
            for at, v in values.items()
        }
        lines = self._statements(list(values.values()), (axis for element in values for axis in element.free))
        return "\n".join(
            lines + [self.write(element, self._value(value)) for element, value in values.items()]
        )

    def write(self, element: Term, code: str) -> str:
        """Stores the value of `code`, converted to the buffer's dtype."""
        pointer, mask = self.pointer(element), self.mask(element.free)
        if self._dims and not self._is_block(element):
            pointer += f" + tl.zeros({[1] * len(self._dims)}, tl.int32)"
        return f"tl.store({pointer}, {code}" + (f", mask={mask})" if mask else ")")

    def _offset(self, element: Term) -> Expr:
        strides = self.planner.strides(element.tensor)
        return ix.simplify(sum((i * s for i, s in zip(element.indices, strides, strict=True)), ix.ZERO))

    def _block(self, axis: Axis) -> int:
        return self._blocks.get(axis) or block_for(axis.size)

    def _is_block(self, term: Term) -> bool:
        return any(axis.name in self._dims for axis in term.free)

    def _name(self, symbol: Expr) -> str:
        if isinstance(symbol, tm.Lookup):
            return self._looked_up(symbol)
        twins = [axis for axis in self._inner if axis.name == symbol.name]
        return f"{symbol.name}_of_{symbol.size}" if len(twins) > 1 else symbol.name

    def _looked_up(self, lookup: tm.Lookup) -> str:
        position = self._value(lookup.term)
        if not isinstance(lookup, tm.SafeLookup) and not intervals.is_inside(lookup.term, lookup.size):
            return checked_index(self.planner, position, lookup.size, self.mask(lookup.term.free))
        return _operand(position) + ".to(tl.int32)" * (lookup.term.dtype.itemsize < 4)

    def _wide_name(self, symbol: Expr) -> str:
        return self._in_64_bits(symbol) if isinstance(symbol, Axis) else symbol.name

    def _in_64_bits(self, symbol: Expr) -> str:
        return f"tl.cast({self._name(symbol)}, tl.int64)"

    def _magnitude(self, root: Term) -> float:
        """A bound on a position, or on arithmetic with positions. Kernels hold those in 32 bits while they fit.

        It is infinite for any other term, whose variable has the term's own dtype.
        """
        known = self._magnitudes
        for term in tm.walk([root], lambda t: () if t in known else t.args):
            if term not in known:
                args = [known[arg] for arg in term.args if arg.dtype != torch.bool]
                known[term] = _magnitude(term, args, self.planner.unbounded)
        return known[root]

    def _value(self, term: Term) -> str:
        return printer.number(term.detail) if term.op == "const" else self._known[term]

    def _statements(
        self, results: Sequence[Term], axes: Iterable[Axis] = (), targets: Mapping[Term, str] | None = None
    ) -> list[str]:
        """`targets` names the variables of some results."""

        def pending(terms: Iterable[Term]) -> list[Term]:
            return [term for term in terms if term not in self._known and term.op != "const"]

        steps = list(tm.walk(pending(results), lambda term: pending(term.args)))
        # Loads go first, so that their latencies overlap.
        steps.sort(key=lambda term: term.op != "read" or bool(term.args))
        uses = collections.Counter([*results, *(arg for term in steps for arg in term.args)])
        for term in steps:
            if term.op == "square" or term.op in tm.REDUCTIONS - {"sum", "peak"}:
                uses[term.args[0]] += 1
        needed = set(axes).union(*(term.free for term in steps)) - self._declared
        lines = [f"{self._name(axis)} = {self.lanes(axis)}" for axis in self._inner if axis in needed]
        before = dict(self._known)
        for step in roll(steps, results):
            if isinstance(step, Loop):
                lines += self._loop(step, uses)
            else:
                lines += self._step(step, uses[step] == 1, (targets or {}).get(step))
        # Only results stay known: the caller may place these statements in a scope of their own.
        self._known = before | {term: self._known[term] for term in results if term in self._known}
        return lines

    def _step(self, term: Term, inline: bool, target: str | None = None) -> list[str]:
        code = self._code(term)
        if code.isidentifier() or (inline and term.op != "read" and len(code) <= _INLINE_WIDTH):
            self._known[term] = code
            return []
        self._known[term] = target or self.variable(naming.stem(term))
        return [f"{self._known[term]} = {code}"]

    def _loop(self, loop: Loop, uses: Mapping[Term, int]) -> list[str]:
        states = {carried: self.variable(naming.stem(carried.updated)) for carried in loop.carried}
        lines = [f"{state} = {self._value(carried.initial)}" for carried, state in states.items()]
        outside = {carried.initial: self._known[carried.initial] for carried in states}
        self._known |= {carried.initial: state for carried, state in states.items()}
        updated = {carried.updated for carried in states}
        body = []
        for term in loop.body:
            if term in updated and len(states) == 1 and term is loop.body[-1]:
                self._known[term] = self._code(term)
            else:
                body += self._step(term, uses[term] == 1 and term not in updated)
        targets = ", ".join(states.values())
        body.append(f"{targets} = {', '.join(self._known[carried.updated] for carried in states)}")
        self._known |= outside | {carried.final: state for carried, state in states.items()}
        return [*lines, f"for _ in range({loop.rounds}):", *(f"    {line}" for line in body)]

    def _code(self, term: Term) -> str:
        if term.op == "read":
            assert isinstance(term.tensor, Buffer), f"{term} is not an input of the kernel"
            return self.load(term) + _widened(term.dtype)
        if term.op == "index":
            fits = self._magnitude(term) < _INT32_END
            code = printer.expression(term.detail, self._name if fits else self._in_64_bits)
            return code if self._is_block(term) else f"tl.cast({code}, tl.int64)"
        if term.op in tm.REDUCTIONS:
            return self._reduction(term)
        args = [self._value(arg) for arg in term.args]
        if term.op == "bitcast":
            return _bitcast(term, args)
        if self._magnitude(term) == math.inf and short_integers.adds_a_constant(term):
            return short_integers.addition(term, args)
        if term.op == "mask_and_flip":
            args[1:] = (hex(bits.detail) for bits in term.args[1:])
        form = POINTWISE[term.op].triton if term.op != "cast" else "{0}."
        for at, arg in enumerate(term.args):
            if arg.op == "const" and _needs_its_type(arg, term, form):
                kind = torch.float32 if arg.dtype.is_floating_point else arg.dtype
                args[at] = f"tl.full([], {args[at]}, {printer.TRITON_TYPES[kind]})"
        held_in_32_bits = max(map(self._magnitude, term.args)) < _INT32_END
        if term.dtype == torch.int64 and held_in_32_bits and self._magnitude(term) >= _INT32_END:
            args[0] = args[0] if term.op == "cast" else f"tl.cast({args[0]}, tl.int64)"
        if term.op == "mul" and term.dtype.is_floating_point and not self.contracts:
            form = "tl.fma({0}, {1}, 0.0)" if all(arg.dtype.is_floating_point for arg in term.args) else form
        if not term.dtype.is_floating_point:
            form = form.replace(", tl.PropagateNan.ALL", "")
        if term.op == "neg" and term.dtype == torch.uint8:  # It has no -1.
            form = "0 - {0}"
        if term.op == "add" and re.fullmatch(r"-\d+", args[1]):
            form, args[1] = POINTWISE["sub"].triton, args[1][1:]
        if term.op == "cast":
            if term.dtype == torch.bool:
                return f"{_operand(args[0])} != 0"
            if term.dtype == torch.float32 and term.args[0].dtype.is_floating_point:
                return args[0]
            return f"{_operand(args[0])}.to({printer.TRITON_TYPES[term.dtype]}){_widened(term.dtype)}"
        if form.endswith(")") or term.op == "detach":
            return form.format(*args)
        binds = ("+", "-") if term.op in ("add", "sub") else ()
        left = args[0] if binds and _is_arithmetic(args[0]) else _operand(args[0])
        return form.format(left, *map(_operand, args[1:]))

    def _reduction(self, term: Term) -> str:
        kind = "sum" if term.op == "sum" else "min" if term.op.endswith("min") else "max"
        if term.dtype.is_floating_point:
            neutral = printer.number({"sum": 0.0, "min": float("inf"), "max": float("-inf")}[kind])
        else:
            limits = torch.iinfo(term.dtype)
            neutral = str({"sum": 0, "min": limits.max, "max": limits.min}[kind])
        code = self._value(term.args[0])
        if term.dtype == torch.int64:  # Indices are held in 32 bits.
            code = f"{_operand(code)}.to(tl.int64)"
        if (mask := self.mask(term.detail)) and not (kind == "sum" and term.args[0].op == "read"):
            code = f"tl.where({mask}, {code}, {neutral})"

        def over_axes(function: str, code: str) -> str:
            for axis in term.detail:
                if function == "sum" and self.adds_in_order and term.dtype.is_floating_point:
                    code = f"{self._sum_in_order(axis)}({code})"
                else:
                    code = f"tl.{function}({code}, {self._dims.index(axis.name)}, keep_dims=True)"
            return code

        # A softmax's max may ignore NaN: a NaN score makes the softmax's sum NaN in any case.
        if term.op in ("sum", "peak") or not term.dtype.is_floating_point:
            return over_axes(kind, code)
        # Triton's max and min ignore NaN and PyTorch's return it, so the NaNs' sum is added.
        return f"{over_axes(kind, code)} + {over_axes('sum', f'tl.where({code} == {code}, 0.0, {code})')}"

    def _sum_in_order(self, axis: Axis) -> str:
        """Defines the function that sums along `axis` in a fixed tree, and returns its name."""
        dim, block = self._dims.index(axis.name), self._block(axis)
        name = f"sum_{block}_along_{dim}_of_{len(self._dims)}"
        shape = [f"2, x.shape[{at}] // 2" if at == dim else f"x.shape[{at}]" for at in range(len(self._dims))]
        body = (
            "# Adds the upper half to the lower. `tl.sum` follows the layout, but a sum of two has no order.\n"
            f"for _ in tl.static_range({block.bit_length() - 1}):\n"
            f"    x = tl.sum(tl.reshape(x, [{', '.join(shape)}]), {dim})\n"
            "return x"
        )
        self.planner.define(name, ["x"], body)
        return name


def _magnitude(term: Term, args: Sequence[float], unbounded: Collection[Expr]) -> float:
    """`args` has the magnitudes of the arguments that are no conditions."""
    if term.dtype != torch.int64 or term.op in ("read", "cast", "shift_left", "shift_right", *tm.REDUCTIONS):
        return math.inf
    if term.op == "const":
        return abs(term.detail)
    if term.op == "index":
        if not term.detail.free_symbols.isdisjoint(unbounded):
            return math.inf
        ends = [
            end.xreplace(dict.fromkeys(end.free_symbols, intervals.LONGEST_AXIS))
            for end in ix.bounds(term.detail)
        ]
        return max(
            abs(compute(end, int)) if sympy.sympify(end).is_finite is not False else math.inf for end in ends
        )
    if term.op in ("mul", "square") and math.inf not in args:
        return args[0] * args[-1]
    if term.op.startswith("bitwise") and math.inf not in args:
        return 2 ** int(max(args)).bit_length()
    return sum(args) if term.op in ("add", "sub", "floor_divide") else max(args)


def _needs_its_type(number: Term, user: Term, form: str) -> bool:
    """Whether Triton would give a bare literal another type than the number's own, or none."""
    if "libdevice" in form or all(arg.op == "const" for arg in user.args):
        return True
    if number.dtype.is_floating_point or number.dtype == torch.bool:
        return False
    # An operator takes a literal in its other operand's type. A function takes it as int32, which wraps later.
    is_widened = number.dtype.itemsize < 4 and form.startswith("tl.")
    return is_widened or abs(number.detail) > min(torch.iinfo(number.dtype).max, _INT32_END - 1)


def _bitcast(term: Term, args: Sequence[str]) -> str:
    size, whole = 8 * term.args[0].dtype.itemsize, f"tl.uint{8 * term.dtype.itemsize}"
    parts = [
        f"tl.cast({arg}, tl.uint{size}).to({whole})" + f" << {at * size}" * bool(at)
        for at, arg in enumerate(args)
    ]
    bits = args[0] if len(args) == 1 and term.args[0].op != "const" else " | ".join(parts)
    return f"{_operand(bits)}.to({printer.TRITON_TYPES[term.dtype]}, bitcast=True){_widened(term.dtype)}"


def _names(terms: Iterable[Term]) -> Iterator[str]:
    """The buffers, axes and sizes that the code for `terms` may mention."""
    for term in tm.walk(terms):
        if term.op == "read":
            yield term.tensor.name
        shape = term.tensor.shape if term.op == "read" else ()
        for expr in (*term.indices, *shape, *(axis.size for axis in ix.axes_of(*term.indices))):
            yield from (symbol.name for symbol in sympy.sympify(expr).free_symbols)


def _widened(dtype: torch.dtype) -> str:
    return ".to(tl.float32)" if dtype.is_floating_point and dtype != torch.float32 else ""


def _outside_brackets(code: str) -> str:
    while (shorter := re.sub(r"\([^()]*\)", "", code)) != code:
        code = shorter
    return code


def _is_arithmetic(code: str) -> bool:
    return not re.search(r"[<>=&|^]", _outside_brackets(code))


def _operand(code: str) -> str:
    return f"({code})" if " " in _outside_brackets(code) else code
