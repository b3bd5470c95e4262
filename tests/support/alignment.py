"""Tensors that do not begin at a multiple of 16 bytes."""

import torch


def moved(tensor):
    """A copy that begins at an odd element of a flat buffer."""
    return torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])[1:].view(tensor.shape)
