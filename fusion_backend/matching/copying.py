"""A copy that stays a copy. Inductor drops a `clone`, and would save the graph's input in its place."""

from __future__ import annotations

import torch


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """A dimension that `tensor` broadcasts stays broadcast."""
    stored = tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]
    return stored.clone().expand(tensor.shape)


_op = torch.library.custom_op("fusion::_copy", _copied, mutates_args=())
_op.register_fake(_copied)
_op.register_autograd(lambda ctx, grad: grad)
COPY = torch.ops.fusion._copy.default
