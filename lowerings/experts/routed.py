"""Launches the kernel that multiplies each pair's row with its expert's weights, and runs a hole on the sums."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fusion_backend.codegen import printer
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.experts import prefetching, sorting, tiles
from fusion_backend.lowerings.experts.layer import ExpertLayer
from fusion_backend.lowerings.experts.routed_tile import RoutedTile
from fusion_backend.lowerings.experts.step import RoutedStep
from fusion_backend.lowerings.experts.tiles import Regime

TEMPLATES = Path(__file__).parent


class RoutedKernel:
    def __init__(
        self, planner: Planner, layer: ExpertLayer, step: RoutedStep, regime: Regime, invariant: bool = False
    ) -> None:
        self.planner, self.routes, self.step, self.regime = planner, layer.routes, step, regime
        decodes = step.products[0][1].decodes
        tile = tiles.for_weights(planner.device, step.name, regime, layer.dtype.itemsize, decodes)
        heights = [regime.height, *([tile.short_height] if tile.short_height else [])]
        self.whole, *self._short = (
            RoutedTile(planner, layer, step, tile, height, regime.sorts, invariant) for height in heights
        )

    def launch(self, active: Expr, follows: bool = False) -> None:
        """If it `follows` another step, the routes are complete before that one lets it start."""
        tile, loop = self.whole, self.whole.loop
        template, programs, context = self._sorted() if self.regime.sorts else self._unsorted(follows)
        self.planner.launch(
            TEMPLATES / template, [active * programs], num_warps=loop.tiling.num_warps,
            num_stages=loop.tiling.num_stages, descriptors=loop.descriptors, name=f"experts_{self.step.name}",
            formula=self.step.formula, feature_tile=tile.feature_tile, whole=tile.context(), **context,
        )  # fmt: skip

    def _sorted(self) -> tuple[str, Expr, dict[str, Any]]:
        tile = self.whole
        resident = tile.tile.resident * self.planner.device.multiprocessors
        count = sorting.most_tiles(self.routes, tile.height) * tile.feature_tile.size
        for short in self._short:
            short.loop.descriptors = tile.loop.descriptors
        prefetch = [
            *(prefetching.of_weights(tile) if tile.loop.sums.first.decodes else ()),
            *prefetching.of_hole(tile),
        ]
        context = {"band": tile.tile.band, "resident": resident, "prefetch": prefetch}
        context["shorts"] = [short.context() for short in self._short]
        return "experts_sorted.py.jinja", ix.least(count, resident) if resident else count, context

    def _unsorted(self, follows: bool) -> tuple[str, Expr, dict[str, Any]]:
        routes, pairs, experts = self.routes, self.routes.pairs, self.routes.expert.size
        most_tokens = self.regime.token_limit(int(routes.choice.size), int(experts))
        block = block_for(pairs if ix.is_static(pairs) else most_tokens * routes.choice.size)
        candidates = self.whole.loop.tile.sibling({Axis("candidate", pairs): block})
        context = {
            "follows": follows,
            "across": self.whole.tile.across,
            "pairs": pairs,
            "candidates": block,
            "chosen": candidates.assign(chosen=routes.at_pair(routes.expert_or(-1), "candidate")),
            "by_pair": bool(pairs < experts)
            if ix.is_static(pairs)
            else f"{printer.expression(pairs)} < {experts}",
            "prefetch": [*prefetching.of_weights(self.whole)],
        }
        return "experts_unsorted.py.jinja", ix.least(pairs, experts) * self.whole.feature_tile.size, context
