"""Which blocks TMA moves, and that it moves the right ones."""

import dataclasses
import re

import pytest
import torch

from fusion_backend import ops
from fusion_backend.codegen.device import GPUS, planning_for
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.tiles import Tables, Tiling
from fusion_backend.testing import assert_accurate, interpret, record_launches, through_inductor
from tests.support.contractions import pinned

TILE = Tiling(32, 32, 32, 4, 3, descriptors=True, persistent=True)


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def beside_nans(rows, width):
    return torch.cat([random(rows, width), random(rows, -width % 8) * torch.nan], 1)[:, :width]


def described(launch):
    """The buffers that `launch` takes through descriptors."""
    names = launch.kernel.source.split("def ")[1].split(")")[0].split("(")[1].split(", ")
    return " ".join(sorted({name.split("_")[0] for name in names if "_blocks" in name}))


def run(expr, a, b, tables):
    with planning_for(dataclasses.replace(GPUS[90], multiprocessors=3)), record_launches() as launched:
        result = pinned(expr, a, b, tables)(a, b)
    assert_accurate(result, torch.einsum(expr, a, b), torch.einsum(expr, a.double(), b.double()))
    return launched[0]


LAYOUTS = {
    "linear": ("mk,kn->mn", lambda: (random(70, 72), random(40, 72).T), "a b out"),
    "transposed": ("mk,kn->nm", lambda: (random(72, 40).T, random(72, 56)), "a b out"),
    "per_head": ("bhd,hdr->bhr", lambda: (random(37, 3, 40), random(3, 40, 80)[:, :, :48]), "a b out"),
    "two_row_axes": ("bsk,kn->bsn", lambda: (random(3, 13, 32), random(32, 40)), "a b out"),
    "two_batch_axes": ("ghmk,hgkn->ghmn", lambda: (random(2, 3, 9, 16), random(3, 2, 16, 24)), "a b out"),
    "shared_weight": (
        "hmk,hkn->hmn",
        lambda: (random(2, 9, 16), random(16, 24).expand(2, -1, -1)),
        "a b out",
    ),
    "two_sums": ("bmk,bnk->mn", lambda: (random(3, 20, 64), random(3, 24, 64)), "a b out"),
    "nan_beside": ("mk,nk->mn", lambda: (beside_nans(9, 37), beside_nans(8, 37)), "a b out"),
    "rows_apart": ("bsk,kn->bsn", lambda: (random(3, 14, 32)[:, :13], random(32, 40)), "b out"),
    "sums_apart": ("bmk,bnk->mn", lambda: (random(3, 20, 24), random(3, 24, 24)), "out"),
    "one_row": ("mk,kn->mn", lambda: (random(32).expand(9, -1), random(32, 40)), "b out"),
    "odd_start": ("mk,kn->mn", lambda: (random(9, 40)[:, 1:33], random(32, 40)), "b out"),
    "odd_stride": ("mk,kn->mn", lambda: (random(9, 33)[:, :32], random(32, 40)), "b out"),
    "stepped": ("mk,kn->mn", lambda: (random(9, 32), random(32, 40, 8)[:, :, 0]), "a out"),
    "odd_output": ("mk,kn->mn", lambda: (random(9, 32), random(37, 32).T), "a b"),
    "diagonal": ("mkk,kn->mn", lambda: (random(9, 16, 16), random(16, 8)), "b out"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_that_tma_cannot_walk_is_moved_by_pointers(name, device):
    expr, make, expected = LAYOUTS[name]
    with torch.device(device):
        launch = run(expr, *make(), Tables((TILE,), ()))
    assert described(launch) == expected
    assert ("flatten=True" in launch.kernel.source) == (expected == "a b out")


@pytest.mark.parametrize(("rows", "columns"), [(128, 256), (32, 48)], ids=["halves", "panels"])
def test_a_persistent_program_takes_several_tiles(rows, columns):
    tile = dataclasses.replace(TILE, rows=rows, columns=columns)
    launch = run("mk,kn->mn", random(rows + 1, 40), random(40, 2 * columns + 8), Tables((tile,), ()))
    assert launch.grid == (3,)
    assert launch.kernel.source.count(".store(") == 2


def test_bands_of_heads_cover_every_tile():
    heads = tiles.HEADS + 3
    run("bhd,hdr->bhr", random(40, heads, 16), random(heads, 16, 40), Tables((TILE,), ()))


def test_no_row_is_added_twice_to_an_output_in_place(monkeypatch):
    monkeypatch.setattr(tiles, "half", lambda device: Tables((TILE,), ()))
    a, b, d = random(37, 48), random(48, 192), random(37, 192)
    eager, exact = d + a @ b, d.double() + a.double() @ b.double()
    with interpret(), record_launches() as launched:
        assert_accurate(ops.einsum("mk,kn->mn", a, b, d, d), eager, exact)
    assert described(launched[0]) == "a b out"


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_keeps_a_described_buffer_until_it_is_read(dynamic, monkeypatch):
    """And with symbolic sizes it launches only the tile that is in use."""
    table = Tables((dataclasses.replace(TILE, least_rows=33), Tiling(16, 32, 32, 4, 3)), ())
    monkeypatch.setattr(tiles, "half", lambda device: table)

    def layers(x, weight):
        for _ in range(4):
            x = ops.matmul_persistent(x, weight)
        return x

    compiled, weight = torch.compile(layers, backend="fusion", fullgraph=True), random(48, 48) / 8
    with interpret(), through_inductor() as modules:
        for x in (random(rows, 48) for rows in ([40, 5] if dynamic else [40])):
            if dynamic:
                torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(compiled(x, weight), layers(x, weight))
    [module] = modules
    assert module.count("from_tensor") == 4 * 3
    assert len(re.findall(r"^ {12}einsum_tiled_\d+\.run", module, re.MULTILINE)) == 8 * dynamic


def test_a_split_sum_loads_through_descriptors(device):
    with torch.device(device):
        launch = run("bmk,bnk->mn", random(17, 20, 32), random(17, 24, 32), Tables((), (TILE,)))
    assert described(launch) == "a b"


@pytest.mark.parametrize(
    ("start", "width", "expected"), [(8, 4096, "a b out"), (3, 4096, "a b"), (8, 4093, "a b")]
)
def test_an_output_in_place_is_described_only_if_it_is_aligned(start, width, expected):
    a, b, memory = (torch.empty(4096, n, dtype=torch.bfloat16) for n in (4096, 4096, 4112))
    with interpret(), record_launches(run=False) as launched:
        ops.einsum("mk,kn->mn", a, b[:, :width], memory[:, start : start + width])
    assert described(launched[0]) == expected
