"""A block of the user's graph that has a skeleton, and how it becomes an op."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from fusion_backend.codegen.naming import POINTER, roles
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.stages import Region, Stage
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, regions
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.match import Match
from fusion_backend.matching.skeleton import language
from fusion_backend.matching.skeleton.binding import Axes, Binder, BoundSum
from fusion_backend.matching.skeleton.language import Group, Index
from fusion_backend.matching.skeleton.layouts import Layout
from fusion_backend.matching.unfusable import Unfusable

if TYPE_CHECKING:
    from fusion_backend.matching.skeleton.search import Search


@dataclass(frozen=True)
class RowTerms:
    """A norm and a product with their sums in one buffer. The terms read `sums`, and `inputs` past the first two."""

    inputs: tuple[Buffer, ...]  # the operand, the weight `[rows, columns]`, and what else the hole reads
    sums: Buffer  # for each token, each part's product with each row of the weight, then each one's sum of squares
    results: tuple[tuple[Term, Term], ...]  # an element of each output, and its value
    weight: Term | None  # the hole in the further result


@dataclass(frozen=True)
class Bound:
    """A block that has bound. `results` are the values to replace, with terms that read placeholders for `sums`."""

    search: Search
    at: Value
    binder: Binder
    results: Sequence[tuple[Layout, Term]]
    inputs: Inputs = field(default_factory=lambda: Inputs(by_role=True), init=False)

    @property
    def scope(self) -> Any:
        return self.binder.scope

    @property
    def result(self) -> Value:
        return self.results[0][0].value

    @functools.cached_property
    def sums(self) -> dict[Buffer, BoundSum]:
        return self.binder.sums_in(*(term for _, term in self.results))

    @functools.cached_property
    def axes(self) -> Axes:
        """The user's axes for each index."""
        return functools.reduce(operator.or_, (own.axes for own in self.sums.values()), self.binder.axes)

    @functools.cached_property
    def terms(self) -> dict[str, Term]:
        """What each part stands for, by name."""
        return {name: term for own in self.sums.values() for name, term in own.by_name.items()}

    @functools.cached_property
    def buffers(self) -> dict[str, Buffer]:
        """Each part but the called holes as an input of the op, by name, with a dimension for each index."""
        parts = (part for part in self.search.outline.parts if not part.tensor.sums)
        found = {part.tensor.name: part for part in parts if self._holders(part)}
        return {name: self._input(part, [(index,) for index in part.indices]) for name, part in found.items()}

    def has(self, *forms: Term) -> bool:
        """Whether the results need each `Sum` of `forms`."""
        return {own.form for own in self.sums.values()}.issuperset(language.sums(*forms))

    def epilogues(self, joins: Callable[[Value], bool] = bool) -> list[regions.Epilogue]:
        """Where the code after `at` might end, longest first."""
        return self.search.epilogues(self.at, joins)

    def factored(self, epilogue: regions.Epilogue, scales: bool = False, casts: bool = True) -> Bound | None:
        """The block that ends with `epilogue`. Its operands include their `scales` and `casts` if asked."""
        return next(self.search.bindings(epilogue, scales, casts), None)

    def objection(self) -> str | None:
        """Why no kernel can compute the block."""
        reason = inlining.why_unsupported(*self._all_terms)
        return self.scope.objection(self.at, [*self.sums.values()]) or reason

    def region(self, opens: Callable[[Value], bool] | None = None) -> Region:
        """The block for an op, with one axis for each index. A value that `opens` accepts is computed in its hole."""
        if reason := self.objection():
            raise Unfusable(reason)

        def is_opened(term: Term) -> bool:
            value = term.tensor if opens and isinstance(term.tensor, Value) and opens(term.tensor) else None
            return bool(value and value.body and all(own.is_available(self.result) for own in value.sources))

        outline, ours = self.search.outline, self._op_axes
        sums = [self._holders(form)[0] for form in self._totals]
        holes = [term for _, term in self.results] + [term for own in sums for term in own.holes.values()]
        terms = [regions.backward(term, is_opened) if opens else term for term in holes]
        computed = {term: self._over_parts(term, own) for own in sums for term in own.computed.values()}
        carried = dict(zip([*holes, *computed], self._carried([*terms, *computed.values()]), strict=True))
        results = []
        for at, (layout, term) in enumerate(self.results):
            axes = [*(ours[index] for index in outline.indices), *layout.axes]
            if term.tensor in self.sums and self.sums[term.tensor].form is outline.further:
                axes = [ours[index] for index in language.indices(outline.further)]
            results.append((_element(f"result{at}", axes, layout.value.dtype), carried[term]))

        def operand(part: Term, own: BoundSum) -> Term:
            if part in own.computed:
                return carried[own.computed[part]]
            at = ours | {i: tm.Lookup(operand(i.term, own), ours[i].size) for i in tm.lookups(part.indices)}
            name, indices = part.tensor.name, tuple(at[index] for index in part.indices)
            term = carried[own.terms[part]] if part.tensor.sums else self.buffers[name][indices]
            return tm.apply("exp", term) if part.tensor.is_exponential else term

        stages = []
        for own in sums:
            operands = tuple(operand(part, own) for part in language.factors(language.summand(own.form)))
            summed = tuple(ours[index] for index in language.summed(own.form))
            stages.append(Stage(self._totals[own.form], summed, operands, *own.precision))
        return Region(self.inputs.buffers, tuple(stages), tuple(results), self.inputs.sizes)

    def for_op(self, token: Axis | None = None) -> RowTerms:
        """For a hole over rows after a sum of squares and one product: `region`, with the sums side by side."""
        outline, ours = self.search.outline, self._op_axes
        forms = sorted(outline.forms[0].tensor.sums if outline.is_over_rows else (), key=language.is_squares)
        if [*map(language.is_squares, forms)] != [False, True] or outline.indices[1:]:
            raise ValueError("for_op needs a hole over rows with a norm and one product. Call region instead")
        token = ours[outline.indices[0]] = token or ours[outline.indices[0]]
        region, x = self.region(), self.buffers[outline.operand.tensor.name]
        [weight] = set(language.factors(forms[0].args[0])) - {outline.operand}
        matrix, pieces = self._input(weight, [(outline.width,), forms[0].detail]), self.scope.rows.parts
        width = matrix.shape[0]
        sums = Buffer("sums", (token.size, pieces * (width + 1)), torch.float32)
        totals = {self._totals[form].tensor: language.indices(form) for form in forms}

        def packed(term: Term) -> Term | None:
            at = dict(zip(totals.get(term.tensor, ()), term.indices, strict=False))
            piece, row = at.get(outline.pieces, 0), at.get(outline.width)
            return sums[token, pieces * width + piece if row is None else piece * width + row] if at else None

        mixes = [own for stage in region.stages[2:] for own in stage.operands if own.tensor != x]
        results = dict(region.results[: len(region.results) - len(mixes)])
        terms = tm.rewrite([*results.values(), *mixes], packed)
        inputs = x, matrix, *(own for own in region.inputs if own.name not in self.buffers)
        return RowTerms(inputs, sums, tuple(zip(results, terms, strict=False)), terms[-1] if mixes else None)

    def replace(self, op: TemplateOp, layouts: Sequence[Layout] | None = None) -> Match:
        """`op` returns the `results`, or else the values of `layouts`, with a dimension for each index."""
        layouts = layouts or [layout for layout, _ in self.results]
        read = (term.tensor for term in tm.reads(*self._all_terms) if isinstance(term.tensor, Value))
        is_late = any(value.position > self.at.position and not value.is_available(self.at) for value in read)
        self.search.taken.update(self.scope.nodes)

        def build(builder: Builder) -> dict[Value, Any]:
            outputs = self.inputs.call(op, builder)
            return {layout.value: layout.restored(builder, outputs[at]) for at, layout in enumerate(layouts)}

        return Match(self.result if is_late else self.at, build)

    @functools.cached_property
    def _all_terms(self) -> list[Term]:
        parts = (term for own in self.sums.values() for term in (*own.terms.values(), *own.computed.values()))
        return [*parts, *(term for _, term in self.results)]

    def _holders(self, form: Term) -> list[BoundSum]:
        """The sums that are `form`, or have it as a part."""
        return [own for own in self.sums.values() if own.form is form or form in own.terms]

    @functools.cached_property
    def _op_axes(self) -> dict[Index, Axis]:
        """The op's axis for each index. Under `...`, the rows of all the products that bind to one `Sum` are joined."""
        sizes = {index: ix.extent(axes) for index, axes in self.axes.items()}
        for own in self.sums.values():
            sizes |= {index: sum(other.width for other in self._holders(own.form)) for index in own.loose}
        names = {index: self.scope.names.get(index, index.name) for index in sizes}
        symbols = {index: f"{name}s" if name[1:] else f"size_{name}" for index, name in names.items()}
        return {i: Axis(names[i], self.inputs.size(size, symbols[i])) for i, size in sizes.items()}

    @functools.cached_property
    def _totals(self) -> dict[Term, Term]:
        forms = filter(self._holders, [*self.search.outline.sums, *(own.form for own in self.sums.values())])
        axes = {form: [self._op_axes[index] for index in language.indices(form)] for form in forms}
        return {form: _element(f"sum{at}", own, torch.float32) for at, (form, own) in enumerate(axes.items())}

    def _input(self, part: Term, dims: Sequence[tuple[Index, ...]]) -> Buffer:
        """`part` as an input of the op, with a dimension for each of `dims`."""
        holders = self._holders(part)
        joined = [at for at, dim in enumerate(dims) if dim == holders[0].loose]
        terms = {own: as_stored(own.terms[part]) for own in (holders if joined else holders[-1:])}
        dtypes = (torch.float32 if term.op in ("mul", "div") else term.dtype for term in terms.values())
        shape = tuple(ix.extent(self._op_axes[index] for index in dim) for dim in dims)
        buffer = Buffer(part.tensor.name, shape, functools.reduce(torch.promote_types, dtypes))

        def block(builder: Builder, own: BoundSum) -> Any:
            axes = self.axes | {index: own.axes[index] for index in own.loose}
            theirs = [axis for dim in dims for index in dim for axis in own.axes[index]]
            tensor = builder.tensor(tm.cast(terms[own], buffer.dtype), theirs)
            return tensor.reshape([builder.size(ix.extent(a for i in dim for a in axes[i])) for dim in dims])

        def make(builder: Builder) -> Any:
            blocks = [block(builder, own) for own in terms]
            return torch.cat(blocks, *joined) if blocks[1:] else blocks[0]

        return self.inputs.add(buffer, make)

    def _over_parts(self, term: Term, own: BoundSum) -> Term:
        """`term` with a part's buffer in place of the tensor that it stands for, also under a sum along its rows."""
        ours, summed = [self._op_axes[i] for i in language.summed(own.form)], language.summed(own.form)
        theirs = [axis for index in summed for axis in own.axes[index]]

        def renamed(read: Term) -> Term | None:
            along = [axis for axis in ix.by_name(read.free) if ix.is_fresh(axis)]
            for part in own.computed if isinstance(read.tensor, Value) else ():
                stored = tm.undetached(as_stored(own.terms[part]))
                element = self.buffers[part.tensor.name][tuple(self._op_axes[i] for i in part.indices)]
                if along and ix.extent(along) == ix.extent(theirs):
                    stored = tm.substitute(stored, ix.flattened(theirs, ix.position_in(along)))
                    element = tm.substitute(element, ix.flattened(ours, ix.position_in(along)))
                if algebra.same_element(stored, read):
                    return element
            if along and isinstance(read.tensor, Value):
                raise Unfusable(
                    "its norm and its product run over different elements. Normalise each row to fuse."
                )
            return None

        return tm.rewrite([term], renamed)[0]

    def _carried(self, terms: Sequence[Term]) -> list[Term]:
        """`terms` over the op's buffers. A tensor that a hole reads along a `Group` gets one dimension for it."""
        ours, inputs, axes, parts = self._op_axes, self.inputs, self.binder.axes, self.buffers
        names = {axis: at for i, own in axes.items() for axis, at in ix.flattened(own, ours[i]).items()}
        groups, role = {axis for i, own in axes.items() if isinstance(i, Group) for axis in own}, roles(terms)

        def renamed(term: Term) -> Term | None:
            if (own := self.sums.get(term.tensor)) is not None:
                alike, (piece, row) = self._holders(own.form), term.indices
                row += sum(other.width for other in alike[: alike.index(own)])
                at = ours | {self.scope.pieces: piece} | dict.fromkeys(own.loose, row)
                return self._totals[own.form].tensor[tuple(at[index] for index in language.indices(own.form))]
            read, rest = self.scope.row_inputs.get(term.tensor, (term, ()))
            if not isinstance(read.tensor, Value) or (read is term and read.free.isdisjoint(groups)):
                return None
            indices = [index for index, own in axes.items() if read.free.difference(rest).intersection(own)]
            dims, leading = [*map(axes.__getitem__, indices), *zip(rest)], [ours[index] for index in indices]
            name = f"{role[term]}_{len(inputs.buffers)}{POINTER}"
            view = _element(name, [*leading, *rest], read.dtype).tensor
            inputs.add(view, functools.partial(_flattened, term=read, dims=dims))
            return view[(*leading, *term.indices[: len(rest)])]

        terms = inputs.take(*(tm.substitute(term, names) for term in algebra.inline(terms, renamed)))
        live = {term.tensor for term in tm.walk(terms, lambda term: () if term.op == "detach" else term.args)}
        for frozen in (own for own in inputs.buffers if own.name not in parts and own not in live):
            inputs.detach(frozen)
        return terms


def _flattened(builder: Builder, term: Term, dims: Sequence[tuple[Axis, ...]]) -> Any:
    """The tensor of `term`, with one dimension for each group of axes in `dims`."""
    return builder.tensor(term, sum(dims, ())).reshape([builder.size(ix.extent(dim)) for dim in dims])


def as_stored(term: Term) -> Term:
    """`term` before any upcast, and before the cast that autocast adds."""
    return algebra.peel(term.args[0] if term.op == "cast" and algebra.is_skippable(term) else term)


def _element(name: str, axes: Sequence[Axis], dtype: torch.dtype) -> Term:
    return Buffer(name, tuple(axis.size for axis in axes), dtype)[tuple(axes)]
