"""Where the experts are left to Inductor, because it is faster."""

from __future__ import annotations

from fusion_backend.codegen.device import Device
from fusion_backend.lowerings.experts.layer import ExpertLayer


def objection(layer: ExpertLayer, tokens: int, device: Device, trains: bool) -> str | None:
    if trains and any(matmul.decodes for matmul in layer.matmuls):
        return "its backward pass is faster with the quantised weights written out. Nothing needs to change."
    return None
