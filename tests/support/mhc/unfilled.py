"""mHC's inputs at real sizes, for kernels that are compiled and never run."""

import torch


def unfilled(tokens, n=4, hidden=4096, dtype=torch.bfloat16, trains=False):
    shapes = [(n * (n + 2), n * hidden), (3,), (n * (n + 2),)]
    tensors = [torch.empty(tokens, n, hidden, dtype=dtype), *map(torch.empty, shapes)]
    return [tensor.requires_grad_(trains) for tensor in tensors]
