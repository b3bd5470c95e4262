"""Decoding over an int8 cache: 16 query heads, 8 cache heads of size 128, and lengths on the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusion_backend import ops
from fusion_backend.lowerings.attention import tiles
from fusion_backend.lowerings.attention.functions import attention_reference
from tools import peers
from tools.cases import Case, Contender, Search

QUERY_HEADS, HEADS, SIZE = 16, 8, 128
# sequences, length, capacity
SHAPES = (
    (1, 6053, 6053),
    (2, 6053, 6053),
    (1, 131072, 131072),
    (32, 8192, 8192),
    (12, 20011, 20011),
    (40, 4096, 4096),
    (1, 2048, 2048),
    (1, 2048, 131072),
)


def decode(q: Tensor, k: Tensor, v: Tensor, ks: Tensor, vs: Tensor, used: Tensor) -> Tensor:
    live = torch.arange(k.shape[1], device=k.device) < used[:, None]
    keys, values = (
        (c.float() * s[..., None]).repeat_interleave(QUERY_HEADS // HEADS, 2) for c, s in ((k, ks), (v, vs))
    )
    scores = torch.einsum("bhd,bthd->bht", q.float(), keys) * SIZE**-0.5
    weights = scores.masked_fill(~live[:, None], -math.inf).softmax(-1)
    return torch.einsum("bht,bthd->bhd", weights, values).to(q.dtype)


def decode_inputs(sequences: int, length: int, capacity: int) -> list[Tensor]:
    shape = (sequences, capacity, HEADS, SIZE)
    k, v = (torch.randint(-127, 128, shape, device="cuda", dtype=torch.int8) for _ in "kv")
    ks, vs = (torch.rand(shape[:3], device="cuda") * 0.02 + 0.005 for _ in "kv")
    q = torch.randn(sequences, QUERY_HEADS, SIZE, device="cuda", dtype=torch.bfloat16)
    return [q, k, v, ks, vs, torch.full((sequences,), length, device="cuda", dtype=torch.int32)]


def unquantised(sequences: int, length: int, _: int) -> list[Tensor]:
    shapes = [(sequences, QUERY_HEADS, 1, SIZE), *[(sequences, HEADS, length, SIZE)] * 2]
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def paged(sequences: int, length: int, _: int) -> list[Tensor]:
    count = sequences * -(-length // peers.XQA_PAGE)
    k, v = (
        torch.randn(count, peers.XQA_PAGE, HEADS, SIZE, device="cuda").to(torch.float8_e4m3fn) for _ in "kv"
    )
    q = torch.randn(sequences, QUERY_HEADS, SIZE, device="cuda", dtype=torch.bfloat16)
    pages = torch.arange(count, device="cuda", dtype=torch.int32).view(sequences, -1)
    return [q, k, v, pages, pages.new_full((sequences,), length)]


def check(result: Tensor, inputs: Sequence[Tensor]) -> None:
    q, k, v, ks, vs, used = inputs
    exact = attention_reference(q.double(), k, v, ks, vs, used, SIZE**-0.5)
    torch.testing.assert_close(result.double(), exact, rtol=1e-2, atol=1e-3)
    assert (result - exact).norm() < 4e-3 * exact.norm()  # Long sequences average to little more than `atol`.


def _check_pages(result: Tensor, inputs: Sequence[Tensor]) -> None:
    q, *caches, _, used = inputs
    _check_unscaled(result, q, [cache.view(len(q), -1, HEADS, SIZE) for cache in caches], used)


def _check_halves(result: Tensor, inputs: Sequence[Tensor]) -> None:
    q, *caches = (tensor.transpose(1, 2) for tensor in inputs)
    used = torch.full((len(q),), caches[0].shape[1], device=q.device)
    _check_unscaled(result[:, :, 0], q[:, 0], caches, used)


def _check_unscaled(result: Tensor, q: Tensor, caches: Sequence[Tensor], used: Tensor) -> None:
    ones = torch.ones(caches[0].shape[:3], device=q.device)
    check(result, [q, *caches, ones, ones, used])


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        sequences, length, capacity = shape
        inputs, halves = functools.partial(decode_inputs, *shape), functools.partial(unquantised, *shape)
        yield Case(
            f"attention/{sequences}x{length}" + f"_of_{capacity}" * (capacity != length),
            decode,
            inputs,
            check,
            moved_bytes=sequences * (length * HEADS * 2 * (SIZE + 4) + QUERY_HEADS * SIZE * 4),
            others={
                "cuDNN": Contender(lambda: _cudnn, halves, check=_check_halves),
                "XQA": Contender(peers.xqa, functools.partial(paged, *shape), check=_check_pages),
            },
            op=ops.attention,
        )


def _short_cache(sequences: int) -> Case:
    """A step of Llama 1B over a bfloat16 cache of 576 tokens."""
    shapes = [(sequences, 32, 1, 64), *[(sequences, 8, 576, 64)] * 2]

    def inputs() -> list[Tensor]:
        tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
        return [*tensors, torch.rand(sequences, 1, 1, 576, device="cuda") < 0.9]

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    def check_short(result: Tensor, given: Sequence[Tensor]) -> None:
        q, k, v, mask = given
        exact = attend(q.double(), k.double(), v.double(), mask)
        assert (result - exact).norm() < 4e-3 * exact.norm()

    moved_bytes = 4 * sum(map(math.prod, shapes[:2]))
    return Case(f"attention/short/{sequences}x576", attend, inputs, check_short, moved_bytes)


def searches() -> Iterator[Search]:
    judges = list(cases())[:4]
    choices = {"elements": (2048, 4096), "num_stages": (2, 3, 4), "ballast": (False, True)}
    yield Search(tiles.STORED[0], choices, judges)
    yield Search(tiles.MERGE, {"elements_per_warp": (256, 512, 1024), "most_warps": (1, 2, 4)}, judges)
    for row, sequences in ((tiles.SHORT_FEW, 1), (tiles.SHORT_NARROW, 32)):
        yield Search(row, {"num_warps": (1, 2, 4), "num_stages": (2, 3, 4)}, [_short_cache(sequences)])
