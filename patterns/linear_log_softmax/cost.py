"""When a head is worth fusing: where its logits are large. Inductor's head takes little longer than its products."""

from __future__ import annotations

from fusion_backend.codegen.device import Device
from fusion_backend.lowerings.linear_log_softmax.head import Head
from fusion_backend.lowerings.linear_log_softmax.tiles import MOST_KEPT_BYTES

NARROWEST = 16384  # words
NARROWEST_INVARIANT = 1024
FEWEST_BYTES = 2**30  # of logits, on Hopper
# Of a product that is taken from cuBLAS, as in inference. The deeper it is, the less its logits cost beside it.
DEEPEST = 2048


def objection(head: Head, tokens: int, trains: bool, device: Device) -> str | None:
    """Why the head is left to Inductor. Under batch invariance, the number of tokens plays no part."""
    words, narrowest = int(head.word.size), NARROWEST_INVARIANT if head.invariant else NARROWEST
    if words < narrowest:
        return f"its rows have {words} logits, and fusing starts at {narrowest}. Nothing needs to change."
    if head.invariant:  # The invariant `log_softmax` would store all its results.
        return None
    is_shallow = head.depth is None or head.depth.size - head.rank <= DEEPEST
    # In training, cuBLAS writes the logits for us, and is slow unless their rows are whole 16 bytes.
    gains = (words % 8 == 0 if trains else is_shallow) and device.capability == 90
    fewest = FEWEST_BYTES if gains else MOST_KEPT_BYTES
    if (size := tokens * words * head.dtype.itemsize) <= fewest:
        return f"its logits take {size >> 20} MiB, and fusing starts above {fewest >> 20}. Nothing needs to change."
    if head.depth is None:
        return (
            "its logits are stored in any case. Use a plain linear layer, and do not return them, to fuse: "
            "`hf.compile` takes `return_logits=False`."
        )
    if head.dtype.itemsize > 2 or head.depth.size % 8:
        return "cuBLAS multiplies it faster. Use 16 bits, and a hidden size that 8 divides, to fuse."
    return None
