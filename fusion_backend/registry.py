"""The patterns that the backend looks for, built-in and users' alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch import fx

    from fusion_backend._torch.modes import Modes
    from fusion_backend.matching.graph import Graph
    from fusion_backend.matching.match import Match, Miss
    from fusion_backend.offers import Offer, Replacement
    from fusion_backend.options import Options
    from fusion_backend.report import Findings

Search: TypeAlias = "Callable[[Graph], Iterable[Match | Miss]]"
Take: TypeAlias = "Callable[[Offer], Replacement | str]"  # The text says why it does not take the function.


@dataclass(frozen=True)
class Pattern:
    name: str
    search: Search
    priority: int
    is_replaceable: bool = False
    is_built_in: bool = False  # A failure in it is this backend's, and costs the user only speed.
    take: Take | None = None
    moves_to_shards: bool = True  # whether a block on DTensors may run on each rank's own tensors


@dataclass(frozen=True)
class GraphPass:
    """A rewrite of the whole graph that an option asks for. It runs after the patterns."""

    is_asked: Callable[[Options], bool]
    settings: Callable[[Mapping[str, Any], Options], dict[str, Any]]  # Inductor's, from the user's
    rewrite: Callable[[fx.GraphModule, Options, Modes, bool], Findings]  # The flag asks to list the kernels.
    warn: Callable[[Findings], None]  # of what it could not do, once the graph has compiled


_patterns: dict[str, Pattern] = {}
_replaced: dict[str, Pattern] = {}
_graph_passes: list[GraphPass] = []
_in_use = False


def register_search(
    name: str, *, priority: int = 0, replaceable: bool = False, dtensors: bool = True
) -> Callable[[Search], Search]:
    """Registers a function that takes a `Graph` and yields its `Match`es and `Miss`es.

    Searches run from the highest priority down, each on the graph that the earlier ones left. A
    `replaceable` search gives way to one that is registered under its name, until that one is unregistered.
    Without `dtensors`, it is not tried on those.
    """
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError(f"a pattern's name must be a non-empty string on one line, not {name!r}")

    def register(search: Search) -> Search:
        _load_built_ins()
        if name in _patterns and _patterns[name].is_replaceable:
            _replaced[name] = _patterns[name]
        elif name in _patterns:
            raise ValueError(f"a pattern named {name!r} is already registered; unregister it first")
        _patterns[name] = Pattern(name, search, priority, replaceable, moves_to_shards=dtensors)
        _changed()
        return search

    return register


def unregister_pattern(name: str) -> None:
    """Undoes `register_pattern` or `register_search`."""
    _load_built_ins()
    if name not in _patterns:
        raise ValueError(f"no pattern is named {name!r}; the registered ones are {', '.join(_patterns)}")
    del _patterns[name]
    if name in _replaced:
        _patterns[name] = _replaced.pop(name)
    _changed()


def register_take(name: str, take: Take) -> None:
    """Lets a registered pattern replace the functions that are offered to it, before Dynamo traces them."""
    _patterns[name] = replace(_patterns[name], take=take)


def mark_as_built_in() -> None:
    """For the patterns that are registered so far."""
    _patterns.update({name: replace(pattern, is_built_in=True) for name, pattern in _patterns.items()})


def patterns() -> list[Pattern]:
    """The patterns in the order in which they run."""
    global _in_use
    _load_built_ins()
    _in_use = True
    return sorted(_patterns.values(), key=lambda pattern: -pattern.priority)


def register_graph_pass(graph_pass: GraphPass) -> None:
    _graph_passes.append(graph_pass)


def graph_passes(options: Options) -> list[GraphPass]:
    """The registered passes that `options` ask for."""
    _load_built_ins()
    return [graph_pass for graph_pass in _graph_passes if graph_pass.is_asked(options)]


def _load_built_ins() -> None:
    import fusion_backend.patterns  # noqa: F401


def _changed() -> None:
    """Dynamo would go on running code compiled with the old patterns."""
    if _in_use:
        from fusion_backend._torch import dynamo

        dynamo.forget_compiled_code()
