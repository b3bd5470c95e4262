"""Lets Inductor tile a kernel that transposes what one of ours wrote.

Inductor chooses tiles by which of a kernel's reads are coalesced. It counts a launch of ours as a mutation, and its
scheduler gives a mutated buffer a new name. The analysis looks for that name in the loop's body, which has the old one.
So it overlooks the read, and a transposing copy gets no tiles.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch._inductor import ir, tiling_utils
from torch._inductor.virtualized import V

from fusion_backend._torch import cache_keys, patching


@functools.cache
def count_reads_of_results() -> None:
    """From now on, in this backend's compiles."""
    extract = tiling_utils.extract_normalized_read_writes

    def extract_by_old_names(node: Any) -> Any:
        if cache_keys.is_marked() and (names := _old_names(node)):
            node = copy.copy(node)
            object.__setattr__(node, "read_writes", node.read_writes.rename(names))  # It may be frozen.
        return extract(node)

    patching.replace(tiling_utils, "extract_normalized_read_writes", extract_by_old_names)


def _old_names(node: Any) -> dict[str, str]:
    buffers = {read.name: V.graph.try_get_buffer(read.name) for read in node.read_writes.reads}
    return {
        name: V.graph.scheduler.mutation_real_name.get(name, name)
        for name, buffer in buffers.items()
        if isinstance(buffer, ir.MutationOutput)
        and isinstance(buffer.mutating_node, ir.UserDefinedTritonKernel)
    }
