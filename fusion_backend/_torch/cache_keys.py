"""Keeps this backend's entries in PyTorch's caches apart from those of plain Inductor and of other versions.

AOTAutograd keys an entry by Dynamo's graph and Inductor's configuration. Our passes and lowerings come later, and
show in neither, so every compile of ours puts a hash of this package into that configuration.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._inductor import config

from fusion_backend.codegen import keys

_NAME = "fusion_backend"  # of no function, so the entry marks nothing as cacheable


@contextlib.contextmanager
def marked(**choices: bool) -> Iterator[None]:
    """`choices` are whatever else decides what our passes do.

    The mark goes into Inductor's table of functions and their versions, which is in each of its keys.
    """
    versions = config.unsafe_marked_cacheable_functions | {_NAME: f"{keys.package_digest()} {choices}"}
    with config.patch(unsafe_marked_cacheable_functions=versions):
        yield


def is_marked() -> bool:
    """Whether the graph that is being compiled will be cached as ours."""
    return _NAME in config.unsafe_marked_cacheable_functions
