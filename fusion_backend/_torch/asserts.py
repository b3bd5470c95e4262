"""Inductor's setting for the asserts on indices, which our kernels heed too."""

from __future__ import annotations

import contextlib
from typing import Any


def are_enabled() -> bool:
    from torch._inductor import config

    return config.assert_indirect_indexing


def disabled() -> contextlib.AbstractContextManager[Any]:
    from torch._inductor import config

    return config.patch(assert_indirect_indexing=False)
