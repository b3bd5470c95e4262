"""Guesses which holes are the query, key, value, decay, beta and first state.

From a state of zeros, the first token's result is `scale (q·k) beta v`. The second's adds the decay and the delta
rule. A guess stands if the function computes those numbers somewhere.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from fusion_backend.arguments import FLOATS
from fusion_backend.patterns.recurrence import logarithms
from fusion_backend.patterns.recurrence.holes import Holes, Sketches, Values
from fusion_backend.patterns.recurrence.program import (
    Constant,
    Dim,
    HoleNode,
    Logarithm,
    Negated,
    Output,
    Roles,
    View,
    merged,
    size_of,
)
from fusion_backend.patterns.recurrence.trial import Trial

Item = TypeVar("Item")

_MOST_CONSTANTS = 32


@dataclass(frozen=True, eq=False)
class _Candidate:
    view: View | None  # None for a role that is absent
    values: np.ndarray  # [the first two tokens, heads, channels], in the first sample

    @property
    def heads(self) -> int:
        return self.values.shape[1]

    @property
    def cost(self) -> int:
        return len(self.view.hole.ancestry) if self.view else 0

    def at(self, token: int, head: int = 0, heads: int = 1) -> np.ndarray:
        return self.values[token, head * self.heads // heads]


def outputs(roles: Roles) -> tuple[Output, Output]:
    keys, values = roles.k.shape[1], roles.v.shape[1]
    return (
        Output((roles.heads, values), torch.float32, roles, is_state=False),
        Output((roles.heads, keys, values), torch.float32, roles, is_state=True),
    )


class Guesses:
    """`trial` and `sketches` are from inputs whose first state is zero."""

    def __init__(self, holes: Holes, trial: Trial, sketches: Sketches) -> None:
        self._trial, self._computed, self._sketches = trial, sketches.values(), sketches
        views = list(holes.views)
        self._views, timed = views, [view for view in views if holes.has_time(view.hole)]
        self._vectors = self._candidates(form for view in timed for form in _forms(view, 1))
        self._betas = [_Candidate(None, np.ones((2, 1, 1)))]
        rates = [_constant(torch.tensor(number, dtype=torch.float64)) for number in self._numbers()]
        self._betas += self._candidates(form for view in (*views, *rates) for form in _forms(view, 0))
        self.first_token_fits = False

    def ranked(self) -> list[Roles]:
        """Those that leave the fewest steps after the recurrence come first, and then those with the smallest holes."""
        found: dict[int, list[tuple[int, Roles]]] = collections.defaultdict(list)
        decays = self._decays()
        for q, k, v, beta, scale, heads in self._of_first_token():
            self.first_token_fits = True
            fitting = [
                d for d in decays if heads % d.heads == 0 and d.values.shape[2] in (1, k.values.shape[2])
            ]
            kept = np.exp([np.broadcast_to(decay.at(1), k.at(0).shape) for decay in fitting])
            written, strength = beta.at(0)[0] * v.at(0)[0], beta.at(1)[0]
            from_first, predicted = (kept @ (x.at(1) * k.at(0)) * written for x in (q, k))
            for delta_rule in (False, True):
                update = strength * (v.at(1)[0] - delta_rule * predicted)
                places = self._computed.find(scale * (from_first + q.at(1) @ k.at(1) * update))
                for decay, place in zip(fitting, places, strict=True):
                    if place >= 0:
                        vectors: dict[str, Any] = {"q": q.view, "k": k.view, "v": v.view}
                        roles = Roles(heads, delta_rule, scale, **vectors, decay=decay.view, beta=beta.view)
                        found[place].append((4 * (q.cost + k.cost + v.cost) + decay.cost + beta.cost, roles))
        cheapest = (sorted(found[place], key=lambda pair: pair[0])[:3] for place in sorted(found))
        return [roles for group in cheapest for _, roles in group]

    def _candidates(self, views: Iterable[View]) -> list[_Candidate]:
        found = []
        for view in dict.fromkeys(views):
            if view.is_possible and math.prod(view.shape) <= 2**16:
                values = self._trial.view(view)[0, :2].cpu().double().numpy()
                values = np.broadcast_to(
                    values.reshape(len(values), view.shape[0], -1),
                    (2, view.shape[0], math.prod(view.shape[1:])),
                )
                found.append(_Candidate(view, values))
        return found

    def _of_first_token(self) -> Iterator[tuple[_Candidate, _Candidate, _Candidate, _Candidate, float, int]]:
        pairs = [(q, k) for q in self._vectors for k in self._vectors if q.at(0).shape == k.at(0).shape]
        dots, pairs_by_dot = _grouped(pairs, [q.at(0) @ k.at(0) for q, k in pairs])
        values, by_value = _grouped(self._vectors, [v.at(0)[0] for v in self._vectors])
        betas, by_beta = _grouped(self._betas, [beta.at(0)[0] for beta in self._betas])
        weights = np.multiply.outer(np.multiply.outer(dots, values), betas)
        for scale in self._scales():
            for i, j, n in np.argwhere(self._computed.find(scale * weights) >= 0):
                for (q, k), v, beta in itertools.product(pairs_by_dot[i], by_value[j], by_beta[n]):
                    heads = max(x.heads for x in (q, k, v, beta))
                    if all(heads % x.heads == 0 for x in (q, k, v, beta)):
                        results = _neighbouring_results(q, k, v, beta, heads)
                        if (self._computed.find(scale * results) >= 0).all():
                            yield q, k, v, beta, scale, heads

    def _numbers(self) -> list[float]:
        """The constants that the function multiplies data by."""
        numbers = []
        for step, operands in self._sketches.steps:
            factor = step.kwargs.get("alpha", step.kwargs.get("value"))  # as of `baddbmm` and `addcmul`
            if step.name in ("mul", "div"):
                factor = operands[1] if len(operands) > 1 else step.named["other"]
            if isinstance(factor, torch.Tensor) and factor.numel() == 1:
                factor = factor.item()
            if isinstance(factor, int | float) and 0 < abs(factor) < math.inf:
                numbers.append(float(1 / factor if step.name == "div" else factor))
        return list(dict.fromkeys(numbers))[:_MOST_CONSTANTS]

    def _scales(self) -> list[float]:
        return list(dict.fromkeys([1.0, *self._numbers()]))

    def _decays(self) -> list[_Candidate]:
        """Each is a logarithm."""
        views, twins = [], dict[HoleNode, list[HoleNode]]()
        for view in self._views:
            if (hole := view.hole).dtype in FLOATS and hole not in twins:
                twins[hole] = [hole, Negated(hole.shape, hole.dtype, hole)]
                if logarithms.has_one(hole) and hole.step.name != "exp":  # Its argument is a hole already.
                    twins[hole].append(Logarithm(hole.shape, torch.float32, hole))
            views += [dataclasses.replace(view, hole=twin) for twin in twins.get(hole, ())]
        views += map(_constant, self._constant_decays())
        forms = (form for view in views for channels in (0, 1) for form in _forms(view, channels))
        return [_Candidate(None, np.zeros((2, 1, 1))), *self._candidates(forms)]

    def _constant_decays(self) -> Iterator[torch.Tensor]:
        """From a constant factor of data, or from the first few elements of a table of its powers."""
        factors = [torch.tensor(number, dtype=torch.float64) for number in self._numbers()]
        for step, operands in self._sketches.steps:
            for table in operands if step.name == "mul" else ():
                if isinstance(table, torch.Tensor) and table.is_floating_point() and table.numel():
                    factors += _lines_of(table)
        distinct = {tuple(x.flatten().tolist()): x for x in factors if (x > 0).all() and (x != 1).any()}
        return (factor.log() for factor in list(distinct.values())[: 4 * _MOST_CONSTANTS])


def with_first_states(roles: Roles, views: Iterable[View], trial: Trial, computed: Values) -> Iterator[Roles]:
    """`roles` with each of `views` that gives its first result, from a first state that is not zero."""
    shape = (roles.k.shape[1], roles.v.shape[1])
    forms = dict.fromkeys(form for view in views for form in _forms(view, 2))
    for state in sorted(forms, key=lambda form: len(form.hole.ancestry)):
        if state.shape[1:] == shape and roles.heads % state.shape[0] == 0 and state.is_possible:
            guess = dataclasses.replace(roles, state=state)
            if computed.find(trial.hole(outputs(guess)[0])[0, 0, 0, :1].cpu().numpy())[0] >= 0:
                yield guess


def _constant(values: torch.Tensor) -> View:
    return View.whole(Constant(tuple(values.shape), torch.float32, values))


def _neighbouring_results(
    q: _Candidate, k: _Candidate, v: _Candidate, beta: _Candidate, heads: int
) -> np.ndarray:
    """The first token's result in the next head and in the next channel, which tell those dimensions apart."""
    results = []
    for head, channel in (min(1, heads - 1), 0), (0, min(1, len(v.at(0)) - 1)):
        query, key, value, strength = (x.at(0, head, heads) for x in (q, k, v, beta))
        results.append(query @ key * strength[0] * value[channel])
    return np.array(results)


def _forms(view: View, channels: int) -> Iterator[View]:
    """`view` with each choice of that many dimensions as channels, after one dimension of all the rest as heads."""
    dims = [dim for dim in view.dims if size_of(dim) > 1]
    varying = [at for at, dim in enumerate(dims) if any(step for _, step in dim)]
    for chosen in itertools.permutations(varying, channels):
        yield View(
            view.hole,
            view.offset,
            (_heads(dim for at, dim in enumerate(dims) if at not in chosen), *(dims[at] for at in chosen)),
        )


def _heads(dims: Iterable[Dim]) -> Dim:
    """Without a last piece that repeats: neighbouring heads share a role in any case."""
    pieces = merged([piece for dim in dims for piece in dim])
    return pieces[:-1] if pieces and not pieces[-1][1] else pieces


def _lines_of(table: torch.Tensor) -> Iterator[torch.Tensor]:
    """Each line through the first element, or through one of its neighbours."""
    table = table.squeeze()
    origin: list[Any] = [0] * table.dim()
    for corner in [origin, *([*origin[:dim], 1, *origin[dim + 1 :]] for dim in range(table.dim()))]:
        yield table[tuple(corner)]
        for dim in range(table.dim()):
            if not corner[dim]:
                yield table[(*corner[:dim], slice(None), *corner[dim + 1 :])]


def _grouped(items: Sequence[Item], keys: Sequence[float]) -> tuple[list[float], list[list[Item]]]:
    """The distinct keys, and the items that have each."""
    groups: dict[float, list[Item]] = {}
    for item, key in zip(items, keys, strict=True):
        groups.setdefault(float(key), []).append(item)
    return list(groups), list(groups.values())
