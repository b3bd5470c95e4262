"""Inductor's setting for the asserts on indices, which our kernels heed too."""

from __future__ import annotations


def are_enabled() -> bool:
    from torch._inductor import config

    return config.assert_indirect_indexing
