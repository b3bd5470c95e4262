"""Makes an op of each softmax over a product: sorts the values after it, and describes the head."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from fusion_backend._torch.fx_nodes import example, is_in_a_body
from fusion_backend.codegen.device import describe
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.linear_log_softmax import op, tiles
from fusion_backend.lowerings.linear_log_softmax.backward import Flow, Normaliser
from fusion_backend.lowerings.linear_log_softmax.head import Tensors
from fusion_backend.lowerings.linear_log_softmax.loss import TRAINABLE, BlockedLoss
from fusion_backend.matching import prefilter
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.regions import descendants
from fusion_backend.matching.shards import is_twin
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.linear_log_softmax import cost, skeleton
from fusion_backend.patterns.linear_log_softmax.labels import Labels
from fusion_backend.patterns.linear_log_softmax.logit import Logit
from fusion_backend.patterns.linear_log_softmax.loss import ScalarLoss
from fusion_backend.patterns.linear_log_softmax.ranking import rankings
from fusion_backend.patterns.linear_log_softmax.readers import Readers
from fusion_backend.patterns.linear_log_softmax.uses import LogitUses


def fusions(product: Value) -> tuple[list[FusedHead], list[str]]:
    """The softmaxes of `product` that fuse, and why the others do not."""
    found: list[FusedHead] = []
    reasons: list[str] = []
    for word_dim in _word_dimensions(product):
        uses = LogitUses(product, word_dim)
        for logits, dim in uses.logits:
            taken = {value for other in found for value in other.results}
            try:
                found.append(FusedHead(uses, logits, dim, taken))
            except Unfusable as reason:
                reasons.append(str(reason))
    return found, reasons


def again(found: list[FusedHead], graph: Graph) -> list[FusedHead] | None:
    """The heads in `found`, in a variant of the graph with more symbolic sizes."""
    others, _ = fusions(graph.value(found[0].uses.product.node))
    return others if [own.outline for own in others] == [own.outline for own in found] else None


def _word_dimensions(product: Value) -> Iterator[int]:
    """The dimensions, last first, that may be the skeleton's words."""
    totals = algebra.reductions(product.body)
    if len(totals) != 1 or totals[0].args[0].op != "mul":
        return
    factors = [*map(algebra.peel, totals[0].args[0].args)]
    for dim, axis in reversed([*enumerate(product.axes)]):
        if axis != 0 and ix.is_static(axis.size) and skeleton.bind_product(totals[0].detail, factors, axis):
            yield dim


class FusedHead:
    """One softmax of `logits`. The results in `taken` belong to another. Raises `Unfusable`."""

    def __init__(self, uses: LogitUses, logits: Value, dim: int, taken: Collection[Value]) -> None:
        self.uses, self.logits, self._dim = uses, logits, dim
        nodes = descendants([logits], uses.values[-1])
        self._after = [value for value in uses.values if value.node in nodes and value is not logits]
        self.readers = Readers(logits, dim, set(self._after))
        found = [own for own in rankings(uses, logits, dim, self._after) if own.value not in taken]
        best = [own for own in found if own.ranked is found[0].ranked]
        self.results: dict[Value, Term] = {own.value: self.readers.best_word(own) for own in best}
        is_needed = self._find_results(taken) or bool(taken)
        self.at = min(self.results, key=lambda value: value.position)
        self._read = {read.tensor for read in tm.reads(*self.results.values())}
        self.labels = Labels({c: own for c, own in self.readers.choices.items() if own in self._read})
        self._sums = {own: buffer for own, buffer in self.readers.sums.items() if buffer in self._read}
        self.logit = Logit(
            uses, logits, dim, self.at, is_needed, list(self._sums), best[0].ranked if best else None
        )
        means = (own.name for own in (self.readers.mean, self.readers.safe_mean) if own in self._read)
        self.head = self.logit.head(self.labels.count, tuple(means))
        self._check()

    @property
    def outline(self) -> tuple[Any, ...]:
        """What must not change when sizes become symbolic."""
        return [value.node for value in self.results], self.head.depth, self.head.statistics

    @property
    def trains(self) -> bool:
        return any(value.fake.requires_grad for value in self.results)

    def _find_results(self, taken: Collection[Value]) -> bool:
        """Fills in `results`, last first. Returns whether other code still needs the product."""
        uses, large, reasons = self.uses, self.uses.large, list[Unfusable]()
        users = {user for value in large for user in value.users}
        # A user such as `zeros_like` takes only a shape or a dtype.
        inside = [user for user in users if user.body and not _reads_any(user, large)]
        inside += [*taken, *self.results]
        for value in reversed(self._after):
            if not value.outside_uses(inside, self.results) or value in uses.elementwise:
                inside.append(value)
            elif value in large:
                raise next(iter(reasons), Unfusable(_why_needed(value)))
            elif self._is_result(value) and value not in taken:
                try:
                    self.results[value] = self._expressed(value)
                    inside.append(value)
                except Unfusable as reason:
                    reasons.append(reason)
        normalised = (term for value, term in self.results.items() if value in self._after)
        if not any(read.tensor == self.readers.log_total for read in tm.reads(*normalised)):
            raise next(iter(reasons), Unfusable(_why_needed(self.logits)))
        return any(value.outside_uses([*inside, *large], self.results) for value in large)

    def _is_result(self, value: Value) -> bool:
        """Whether `value` reads logits, or may subtract a logsumexp from one, which `readers` reorders."""
        sources = [source for source in value.sources if source in self._after]
        is_difference = value.body is not None and value.body.op == "sub" and len(sources) == 2
        is_replaceable = value.is_slice or not value.is_view
        return is_replaceable and (is_difference or _reads_any(value, self.uses.large))

    def _expressed(self, value: Value) -> Term:
        term = self.readers.express(value)
        weights = (own.weight for own in self.readers.sums)
        if not self.uses.large.keys().isdisjoint(read.tensor for read in tm.reads(term, *weights)):
            raise Unfusable("it mixes its logits with others of the same product. Use one softmax to fuse.")
        return term

    def _check(self) -> None:
        head, source, device = self.head, self.logit.source, self.at.fake.device
        if head.word.size > tiles.MOST_WORDS:
            raise Unfusable(f"its rows have more than {tiles.MOST_WORDS} logits. Use fewer to fuse.")
        if device.type == "cpu" and self.at.graph.options.interpret:
            return
        word_dim = self._dim if source is self.logits else self.uses.dim
        if head.depth is None and source.fake.stride(word_dim) != 1:
            raise Unfusable("its logits are stored, and a token's lie apart. Put the words last to fuse.")
        tokens = self.logits.count // int(head.word.size)
        if reason := cost.objection(head, tokens, self.trains, describe(device)):
            raise Unfusable(reason)

    def build(self, builder: Builder) -> dict[Value, Any]:
        head, readers = self.head, self.readers
        tensors = self.logit.tensors(builder)
        tensors = tensors if self.trains else {name: tensor.detach() for name, tensor in tensors.items()}
        tensors |= {"labels": self.labels.table(builder, readers.max.shape[0])} if head.labels else {}
        names = {own: own.name for own in readers.named if own in self._read}
        names |= {buffer: f"sum{at}" for at, buffer in enumerate(self._sums.values())}
        names |= {buffer: f"chosen{at}" for buffer, at in self.labels.first.items()}
        trained = tm.reads(*(term for value, term in self.results.items() if value.fake.requires_grad))
        skips = any(value.is_slice for value in self._after if value in self.uses.large)
        flow = Flow(frozenset(names[read.tensor] for read in trained if read.tensor in names), skips)
        tensors |= {"normalisers": self._normalisers(builder)} if flow.statistics else {}
        keeps = self.trains and head.depth is not None and self._fits_in_memory()
        if self.trains and not keeps and (found := self._with_early_gradients(builder, tensors, flow, names)):
            return found
        statistics = op.statistics(head, tensors, flow, keeps, describe(self.at.fake.device))
        return self._evaluated(builder, self.results, statistics, names)

    def _with_early_gradients(
        self, builder: Builder, tensors: Tensors, flow: Flow, names: Mapping[Buffer, str]
    ) -> dict[Value, Any] | None:
        """The results, if they train through one scalar, whose gradients the forward pass can then take."""
        trained = tuple(name for name, tensor in tensors.items() if example(tensor.node).requires_grad)
        if not (flow.statistics and trained and TRAINABLE.issuperset(trained) and self._may_train_early()):
            return None
        head = self.head.resized(self.head.token, ix.size_symbol("tokens"))
        rows = {buffer: head.statistics.index(name) for buffer, name in names.items()}
        if not (loss := ScalarLoss.of(self.results, self.at)) or not (seeds := loss.seeds(head, rows)):
            return None
        blocked = BlockedLoss(head, flow, seeds, trained, tiles.BLOCK)
        tensors = {**tensors, **loss.tensors(builder, self.readers.max.shape[0])}
        outputs = blocked(*(tensors[buffer.name] for buffer in blocked.inputs))
        statistics, zero = outputs[0].detach(), outputs[1]
        found = self._evaluated(builder, loss.results, statistics, names)
        return found | {loss.value: (found[loss.value] + zero).to(loss.value.dtype)}

    def _may_train_early(self) -> bool:
        """In float16, gradients would underflow before a loss scale arrives. A checkpoint would take them twice."""
        if self.head.depth is None or self.head.dtype == torch.float16 or is_in_a_body(self.at.node):
            return False
        return self.logits.fake.requires_grad and not is_twin(self.at.node.graph)

    def _evaluated(
        self, builder: Builder, results: Mapping[Value, Term], statistics: Any, names: Mapping[Buffer, str]
    ) -> dict[Value, Any]:
        placeholders = {}
        for buffer, name in names.items():
            first, count = self.head.statistics.index(name), int(ix.numel(buffer.shape[:-1]))
            placeholders[buffer] = statistics[first : first + count].view([*map(builder.size, buffer.shape)])
        return {
            value: builder.tensor(term, value.axes, placeholders).clone(memory_format=torch.contiguous_format)
            for value, term in results.items()
        }

    def _normalisers(self, builder: Builder) -> Any:
        """Each token's `Normaliser`: the strongest that eager's backward pass would take it through."""

        def sources(value: Value) -> list[Value]:
            return [own for own in value.sources if own in self._after and own.fake.requires_grad]

        trained = prefilter.nearby([own for own in self.results if own.fake.requires_grad], sources, math.inf)
        kinds = {
            value: Normaliser.LOGSUMEXP if "logsumexp" in value.operations else Normaliser.SOFTMAX
            for value in trained
            if value.body
            and _reads_any(value, self.uses.large)
            and any(t.op == "exp" for t in tm.walk([value.body]))
        }
        tokens = builder.size(self.readers.max.shape[0])
        table = builder.tensor(tm.const(0, torch.int8), []).new_zeros([tokens])
        for value in sorted(kinds, key=kinds.__getitem__):
            for place in map(tm.index, self.readers.tokens_of(value)):
                places = builder.tensor(place, [*ix.by_name(place.free), ix.ZERO]).flatten()
                table = table.index_fill(0, places, int(kinds[value]))
        return table

    def _fits_in_memory(self) -> bool:
        """Whether training may keep the logits. Only a yes adds a guard: recomputing them in slabs serves any size."""
        most = tiles.MOST_KEPT_BYTES // self.head.dtype.itemsize
        return self.logits.count <= most and bool(self.logits.fake.numel() <= most)


def _reads_any(value: Value, others: Collection[Value]) -> bool:
    """Whether `value` reads one of `others`, at any version."""
    return not {source.node for source in value.sources}.isdisjoint(other.node for other in others)


def _why_needed(value: Value) -> str:
    return (
        f"other code needs all of `{value.name}` ({value.source}), so the softmax is written in any case. "
        "Take only chosen words, the most likely one, the logsumexp, the entropy or a loss from it to fuse."
    )
