"""Contractions' spellings and inputs."""

import torch
import torch.nn.functional as F

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.contraction import ContractionOp
from fusion_backend.codegen.products.product import Product
from fusion_backend.codegen.products.tiles import WHOLE_TABLE
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def long_sum(a, b):
    return torch.einsum("bmk,bnk->mn", a, b)


def per_head(x, w):
    return torch.einsum("bhr,hdr->bhd", x, w)


def long_sum_inputs(b=3, dtype=torch.bfloat16):
    return random(b, 5, 16, dtype=dtype), random(b, 7, 16, dtype=dtype)


def per_head_inputs(tokens=5, dtype=torch.bfloat16):
    return random(tokens, 3, 16, dtype=dtype), random(3, 6, 24, dtype=dtype)[:, :, :16]


LONG_SUMS = {
    "einsum": long_sum,
    "commuted": lambda a, b: torch.einsum("xyz, xwz -> wy", b, a),
    "ellipsis": lambda a, b: torch.einsum("...mk,...nk->mn", a[None], b[None]),
    "bmm": lambda a, b: torch.bmm(a, b.mT).sum(0),
    "upcast": lambda a, b: torch.bmm(a.float(), b.float().mT).sum(0),
    "keywords": lambda a, b: torch.sum(input=torch.matmul(input=a, other=b.transpose(-1, -2)), dim=-3),
    "mean": lambda a, b: (a @ b.mT).mean(0, keepdim=True),
    "sum_dtype": lambda a, b: (a @ b.mT).sum(0, dtype=torch.float32),
    "tensordot": lambda a, b: torch.tensordot(a, b, ([0, 2], [0, 2])),
    "flattened": lambda a, b: a.transpose(0, 1).flatten(1) @ b.transpose(0, 1).flatten(1).T,
    "multiplied": lambda a, b: (a[:, :, None] * b[:, None]).sum((0, 3)),
    "multiplied and scaled": lambda a, b: (a[:, :, None] * b[:, None] * 0.5).sum((0, 3)),
    "cloned": lambda a, b: long_sum(a.clone(), b.mT.contiguous().mT),
    "scaled": lambda a, b: long_sum(a * 0.5, b / 3),
    "transposed": lambda a, b: long_sum(a, b).T.contiguous(),
}
PER_HEAD = {
    "einsum": per_head,
    "contiguous": lambda x, w: per_head(x, w).contiguous(),
    "merged_heads": lambda x, w: per_head(x, w).reshape(len(x), -1),
    "latent": lambda x, w: torch.einsum("bshc,hdc->bshd", x.unflatten(0, (2, -1)), w),
    "absorbed": lambda x, w: torch.einsum("bshd,hdc->bshc", x[None], w.mT),
    "bmm": lambda x, w: torch.bmm(x.transpose(0, 1), w.transpose(1, 2)).transpose(0, 1),
    "activation": lambda x, w: F.gelu(per_head(x, w)).half(),
    "used_twice": lambda x, w: (y := per_head(x, w)) * torch.sigmoid(y),
    "in_place": lambda x, w: per_head(x, w).mul_(2).relu_(),
}


def pinned(expr, a, b, tables, precision=None, dtype=None, invariant=False):
    """`expr` for operands like `a` and `b`, with its tile taken from `tables`."""
    left, right, result = expr.replace("->", ",").split(",")
    axes = {label: Axis(label, size) for label, size in zip(left + right, a.shape + b.shape, strict=True)}
    buffers = Buffer("a", tuple(a.shape), a.dtype), Buffer("b", tuple(b.shape), b.dtype)
    product = Product(
        buffers[0][tuple(axes[label] for label in left)],
        buffers[1][tuple(axes[label] for label in right)],
        tuple(axes[label] for label in result),
        tuple(axis for label, axis in axes.items() if label not in result),
        precision or a.dtype,
        invariant=invariant,
    )
    op = ContractionOp(
        buffers, product, tm.cast(product.total, dtype or product.dtype), overrides=((WHOLE_TABLE, tables),)
    )
    return lambda a, b: op(a, b)[0]
