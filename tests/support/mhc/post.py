"""The post step's spellings, lookalikes and inputs, and a chain of layers."""

import torch

from tests.support.mhc.spellings import (
    block,
)

pre_step = block()


def post_inputs(*tokens, n=4, hidden=32, dtype=torch.bfloat16):
    y, x = torch.randn(*tokens, hidden).to(dtype), torch.randn(*tokens, n, hidden).to(dtype)
    return y, x, torch.rand(*tokens, n), torch.rand(*tokens, n, n)


def post_step(y, x, post, comb):
    return (post.unsqueeze(-1) * y.unsqueeze(-2) + comb.mT @ x.float()).to(x.dtype)


def _baddbmm(y, x, post, comb):
    spread = post.flatten(0, -2)[:, :, None] * y.flatten(0, -2)[:, None]
    return torch.baddbmm(spread, comb.flatten(0, -3), x.flatten(0, -3).float()).view_as(x).type_as(x)


def _in_place(y, x, post, comb):
    out = comb @ x.float()
    out += post[..., None] @ y[..., None, :].float()
    return out.to(x.dtype)


SPELLINGS = {
    "matmul": post_step,
    "rounded gates": lambda y, x, p, c: p.to(x.dtype)[..., None] * y[..., None, :] + c.to(x.dtype).mT @ x,
    "einsum": lambda y, x, p, c: (
        torch.einsum("...ij,...jh->...ih", c, x.float()) + torch.einsum("...h,...n->...nh", y.float(), p)
    ),
    "multiply and sum": lambda y, x, p, c: (
        y.unsqueeze(-2) * p.unsqueeze(-1) + (c.unsqueeze(-1) * x.unsqueeze(-2)).sum(-3)
    ).type_as(y),
    "addcmul": lambda y, x, p, c: torch.addcmul(c @ x.float(), p[..., None], y[..., None, :], value=2),
    "python loop": lambda y, x, p, c: sum(
        (c[..., i, :, None] * x[..., i : i + 1, :] for i in range(4)), p[..., None] * y[..., None, :]
    ),
    "without comb": lambda y, x, p, c: (p.unsqueeze(-1) * y.float().unsqueeze(-2) + x.float()).to(x.dtype),
    "baddbmm": _baddbmm,
    "in place": _in_place,
}


def new_stream(y, x, post, comb, j):
    return post[..., j, None] * y + (comb[..., j, None] * x).sum(-2)


def _stream_by_stream(y, x, post, comb, j):
    return post[..., j : j + 1] * y + sum(comb[..., i, j, None] * x[..., i, :] for i in range(4))


def _flat_streams(y, x, post, comb):
    spread = post.repeat_interleave(y.shape[-1], -1) * y.tile(post.shape[-1])
    return ((comb.mT @ x.float()).flatten(-2) + spread).to(x.dtype)


def _in_the_batch(y, x, post, comb):
    carried = torch.einsum("btij,btih->bjth", comb, x.float()).flatten(0, 1)
    return carried + torch.einsum("bth,btj->bjth", y.float(), post).flatten(0, 1)


STACKED = {
    "stack": lambda *a: torch.stack([new_stream(*a, j) for j in range(4)], -2).to(a[0].dtype),
    "stack first": lambda *a: torch.stack([new_stream(*a, j) for j in range(4)]),
    "two loops": lambda *a: torch.stack([_stream_by_stream(*a, j).to(a[0].dtype) for j in range(4)], dim=2),
    "cat": lambda *a: torch.cat([new_stream(*a, j).unsqueeze(-2) for j in range(4)], -2),
    "cat flat": lambda *a: torch.cat([new_stream(*a, j) for j in range(4)], -1),
    "stack without comb": lambda y, x, p, c: torch.stack(
        [x[..., j, :] + p[..., j, None] * y for j in range(4)], -2
    ),
}
SPELLINGS |= {
    "flat streams": _flat_streams,
    "streams last": lambda y, x, p, c: x.float().mT @ c + y[..., None] * p[..., None, :],
    "streams first": lambda y, x, p, c: (
        torch.einsum("...ij,...ih->j...h", c, x.float()) + p.movedim(-1, 0)[..., None] * y
    ),
}
OTHERS = STACKED | {"streams in the batch": _in_the_batch}


def layers(x, w, scale, base, count=2, pre=pre_step, sublayer=lambda y: y.flip(-1)):
    for _ in range(count):
        post, comb, mixed = pre(x, w, scale, base)
        x = post_step(sublayer(mixed), x, post, comb)
    return x


CHAIN = ["mhc_pre", "mhc_post_pre", "mhc_post"]
