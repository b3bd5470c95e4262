"""The kernels at their real sizes, compiled for GPUs that are not there; and the cost model's choices."""

import pytest
import torch

from fusion_backend import ops
from fusion_backend._torch.modes import Modes
from fusion_backend.codegen.device import GPUS, planning_for, trying
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.contraction import ContractionOp
from fusion_backend.codegen.products.product import Product
from fusion_backend.codegen.products.tiles import Tables
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match
from fusion_backend.matching.trace import Trace
from fusion_backend.options import Options
from fusion_backend.patterns.einsum import find_contractions
from fusion_backend.testing import assert_snapshot, compile_kernels, interpret, record_launches
from tests.support.contractions import pinned


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def long_sum(a, b):
    return torch.einsum("bmk,bnk->mn", a, b)


def per_head(x, w):
    return torch.einsum("bhr,hdr->bhd", x, w)


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.quick(2)
def test_kernels_fit_the_gpu_and_use_its_tensor_cores(capability):
    def calls():
        ops.einsum(
            "bmk,bnk->mn", empty(4096, 128, 128), empty(4096, 384, 128), empty(128, 384, dtype=torch.float32)
        )
        ops.matmul_persistent(empty(4096, 4096), empty(4096, 4096).T)

    split, _, tiled = compile_kernels(calls, capability=capability)
    for binary in (split, tiled):
        assert {90: "wgmma", 100: "tcgen05.mma"}.get(capability, "mma.sync") in binary.ptx
        assert "cp.async" in binary.ptx
        assert "atom." not in binary.ptx
        assert binary.spilled_bytes == 0 or capability != 90


ADDENDS = {
    "bias": [(4096,)],
    "per_row": [(4096, 1)],
    "both": [(4096,), (4096, 1)],
    "residual": [(4096, 4096)],
}


@pytest.mark.parametrize(
    ("name", "addends"),
    [
        pytest.param(name, addends, marks=[pytest.mark.slow] * (name != "many/128x256"))
        for name, row in tiles.HOPPER.items()
        for addends in ADDENDS
        if row.stored.persistent or (row.stored.descriptors and addends == "residual")
    ],
)
def test_the_pointwise_code_fits_beside_the_pipeline(name, addends):
    m, n, k = (Axis(label, 4096) for label in "mnk")
    shapes = [(4096, 4096), (4096, 4096), *ADDENDS[addends]]
    tensors = [
        empty(*shape, dtype=torch.bfloat16 if at < 2 else torch.float32) for at, shape in enumerate(shapes)
    ]
    a, b, *rest = (Buffer(f"t{at}", t.shape, t.dtype) for at, t in enumerate(tensors))
    product = Product(a[m, k], b[n, k], (m, n), (k,), a.dtype)
    reads = [c[n] if len(c.shape) == 1 else c[m, ix.ZERO if c.shape[1] == 1 else n] for c in rest]
    op = ContractionOp((a, b, *rest), product, tm.cast(sum(reads, product.total), a.dtype))
    with trying(tiles.WHOLE_TABLE, Tables((tiles.HOPPER[name].stored,), ())):
        [binary] = compile_kernels(op, *tensors)  # It checks the shared memory.
    assert ("flatten" in binary.kernel.source) == (addends != "residual")


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_float32_drops_to_tf32_only_when_allowed(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        [binary] = compile_kernels(ops.matmul_persistent, torch.empty(512, 256), torch.empty(256, 1024))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (".tf32" in binary.ptx) == (precision == "high")
    assert ("f32.bf16.bf16" in binary.ptx) == (precision != "high")


def test_unaligned_operands_take_tiles_that_do_not_need_descriptors():
    with interpret(), record_launches(run=False) as launched:
        for width in (1024, 1023):
            ops.matmul_persistent(empty(512, width), empty(4096, width).T)
    assert [launch.kernel.num_warps for launch in launched] == [4, 8]


def test_offsets_past_two_to_the_31_are_64_bit():
    x = empty(1).expand(2**17 + 64, 128, 128)
    with planning_for(GPUS[80]), interpret(), record_launches(run=False) as launched:
        ops.einsum("bhr,hdr->bhd", x, empty(128, 128, 128))
    [store] = [line for line in launched[0].kernel.source.splitlines() if "tl.store" in line]
    assert "tl.cast(row, tl.int64)" in store
    assert len(launched[0].grid) == 1


def test_more_than_two_to_the_31_rows_are_counted_in_64_bits():
    with interpret(), record_launches(run=False) as launched:
        ops.einsum("mk,k->m", empty(1).expand(2**31 + 1, 16), empty(16))
    assert "row = tl.cast(row_tile, tl.int64)" in launched[0].kernel.source.replace("128 * ", "")


def test_linear_layers_share_their_kernels_between_row_counts():
    weight = empty(4096, 4096).T
    with interpret(), record_launches(run=False) as launched:
        for rows in (4000, 4096):
            ops.matmul_persistent(empty(rows, 4096), weight, empty(4096))
    [kernel] = {launch.kernel for launch in launched}
    assert_snapshot([kernel], "linear")


@pytest.mark.parametrize("row", tiles.HALF.whole, ids=lambda row: f"{row.rows}x{row.columns}x{row.depth}")
def test_every_tile_stays_inside_its_tensors(row):
    """Each panel's width divides 256, but a tile of two panels does not."""
    a, b = torch.randn(row.rows + 1, 24).bfloat16(), torch.randn(24, 256).bfloat16()
    result = pinned("mk,kn->mn", a, b, Tables((row,), ()), dtype=torch.float32)(a, b)
    torch.testing.assert_close(result, a.float() @ b.float())


def test_bands_cover_every_tile():
    a, b = torch.randn(2, 16 * (tiles.BAND + 3), 4), torch.randn(2, 4, 40)
    result = pinned("hmk,hkn->hmn", a, b, Tables(tiles.FLOAT[0].stored[-1:], ()))(a, b)
    torch.testing.assert_close(result, a @ b)


def choice(function, *args):
    """What the search says on an H100: a match, or a miss's reason. Nothing is compiled or run."""
    found = []

    def backend(gm, inputs):
        found.extend(find_contractions(Graph(Trace(gm.graph, Modes.current()), Options())))
        return lambda *_: [None]

    torch.compile(function, backend=backend, dynamic=False)(*args)
    [only] = found
    return "match" if isinstance(only, Match) else only.reason


@pytest.mark.parametrize("b", [129, 4096])
@pytest.mark.parametrize(("m", "n", "k"), [(128, 384, 128), (256, 256, 256), (384, 128, 384)])
def test_long_sums_are_taken(b, m, n, k):
    assert choice(long_sum, empty(b, m, k), empty(b, n, k)) == "match"


@pytest.mark.parametrize("tokens", [1, 128, 160, 192, 4096])
def test_a_per_head_product_is_taken_if_it_is_faster_or_saves_a_copy(tokens):
    x, w = empty(tokens, 128, 512), empty(128, 128, 640)[:, :, :512]
    left = "cuBLAS, with no copy of an operand"
    assert ("match" if tokens in (128, 4096) else left) in choice(per_head, x, w)
    assert ("match" if tokens in (128, 192) else left) in choice(per_head, empty(tokens, 128, 128), w.mT)
    with planning_for(GPUS[80]):
        assert left in choice(per_head, x, w)
    assert (choice(lambda x, w: per_head(x, w).flatten(1), x, w) == "match") == (tokens > 1)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [([(4, 4096, 1024)] * 2, torch.float32), ([(4, 4096, 1023)] * 2, torch.bfloat16)],
    ids=["float32", "unaligned"],
)
def test_a_slow_kernel_does_not_pay_for_a_small_copy(shapes, dtype):
    assert "with the copies it needs" in choice(long_sum, *(empty(*shape, dtype=dtype) for shape in shapes))
