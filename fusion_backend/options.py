"""The `fusion.*` options of `torch.compile`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

CUDA_GRAPHS = "triton.cudagraphs"  # an option of Inductor's
_PREFIX = "fusion."
_TORCH_COMPILES_OWN = ("guard_filter_fn", "use_aoti")  # options that it passes to no backend


@dataclasses.dataclass(frozen=True)
class Options:
    disable: frozenset[str] = frozenset()
    batch_invariant: bool = False
    verify: bool = False
    interpret: bool = False
    max_autotune: bool = dataclasses.field(default=False, metadata={"from": "Inductor"})
    # Compile each region's kernels as it is matched, to learn which of them failed.
    try_kernels: bool = dataclasses.field(default=False, metadata={"from": "a retreat"})


def asks_for_invariance(options: Mapping[str, Any]) -> bool:
    """For options that have not been checked yet."""
    return bool(options.get(_PREFIX + "batch_invariant"))


def split(options: Mapping[str, Any], pattern_names: Collection[str]) -> tuple[Options, dict[str, Any]]:
    """Our options, checked, and the rest, which are Inductor's."""
    valid = [_PREFIX + field.name for field in dataclasses.fields(Options) if not field.metadata]
    ours: dict[str, Any] = {}
    for key, value in options.items():
        if not key.startswith(_PREFIX):
            continue
        if key not in valid:
            raise ValueError(f"unknown option {key!r}; the valid ones are {', '.join(valid)}")
        if key == "fusion.disable":
            if not isinstance(value, list | tuple | set | frozenset):
                raise TypeError(f"fusion.disable takes a list of pattern names, not {value!r}")
            if unknown := [name for name in value if name not in pattern_names]:
                raise ValueError(
                    f"unknown pattern {unknown[0]!r} in fusion.disable; the valid ones are {', '.join(pattern_names)}"
                )
            value = frozenset(value)
        elif not isinstance(value, bool):
            raise TypeError(f"{key} takes True or False, not {value!r}")
        ours[key.removeprefix(_PREFIX)] = value
    inductors = (key for key in options if not key.startswith(_PREFIX) and key not in _TORCH_COMPILES_OWN)
    return Options(**ours), {key: options[key] for key in inductors}
