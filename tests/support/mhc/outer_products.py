"""Post steps whose outer product is hard to tell by the names and sizes of calls."""

import torch

OUTER_PRODUCTS = {
    "expand_as": lambda y, x, p: y[:, None].expand_as(x) * p[..., None].expand_as(x),
    "type_as": lambda y, x, p: y[:, None].expand(x.shape).type_as(x) * p[..., None],
    "broadcast_tensors": lambda y, x, p: torch.mul(*torch.broadcast_tensors(y[:, None], p[..., None])),
    "scaled when expanded": lambda y, x, p: y[:, None] * (2 * p[..., None].expand(x.shape)),
    "summed over one": lambda y, x, p: (y[:, None, None] * p[..., None, None]).sum(2),
}
POST_STEPS = {name: lambda y, x, p, c, f=f: c @ x + f(y, x, p) for name, f in OUTER_PRODUCTS.items()} | {
    "addend last": lambda y, x, p, c: torch.addcmul(tensor1=p[..., None], tensor2=y[:, None], input=c @ x),
}
