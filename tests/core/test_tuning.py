"""The tile tables, the tuner's choices, and dependent launch."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

import fusion_backend
from fusion_backend import ops
from fusion_backend.codegen.device import trying
from fusion_backend.codegen.tuning import Tuned
from fusion_backend.lowerings.mhc import tiles
from fusion_backend.testing import compile_kernels, interpret, record_launches, through_inductor
from tests.support.mhc.post import post_inputs, post_step
from tests.support.running import INTERPRET, compiled
from tools import tune
from tools.cases import Search, all_searches

SEARCHES = all_searches()


def test_a_tile_on_trial_reaches_the_plan_and_leaves_no_trace():
    inputs = post_inputs(2, hidden=1024)
    with interpret(), record_launches() as launched:
        before = ops.mhc_post(*inputs)
        with trying(tiles.POST, tiles.RowTile(4096, 4)):
            during = ops.mhc_post(*inputs)
        ops.mhc_post(*inputs)
    assert (launched[1].grid, launched[1].kernel.num_warps) == ((2,), 4)
    assert launched[0].kernel == launched[2].kernel != launched[1].kernel
    assert torch.equal(before, during)


def test_storing_a_row_keeps_the_others(tmp_path):
    file = tmp_path / "tiles.json"
    file.write_text(tiles.POST.file.read_text())
    rows = json.loads(file.read_text())
    Tuned(file, "post", tiles.RowTile).store(tiles.RowTile(512, 1), gpu="a gpu")
    assert json.loads(file.read_text()) == rows | {
        "post": {"tile": {"elements": 512, "num_warps": 1}, "gpu": "a gpu"}
    }
    assert Tuned(file, "post", tiles.RowTile).stored == tiles.RowTile(512, 1)


def test_the_nearest_tiles_are_tried_first():
    stored = tiles.POST.stored
    search = Search(tiles.POST, {"elements": (stored.elements, 64), "num_warps": (stored.num_warps, 32)}, [])
    first, *near = tune.candidates(search, 2)
    assert first == stored
    assert set(near) == {dataclasses.replace(stored, elements=64), dataclasses.replace(stored, num_warps=32)}
    assert tune.candidates(search, 9)[3:] == [tiles.RowTile(64, 32)]


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ({"stored": [10, 100], "other": [9.95, 100]}, "stored"),
        ({"stored": [10, 100], "other": [8, 110]}, "other"),
        ({"other": [99]}, "other"),
    ],
)
def test_the_stored_tile_yields_only_to_a_clear_gain(times, kept):
    assert tune.choose("stored", times) == kept


def test_every_row_of_every_table_has_a_search():
    files = Path(fusion_backend.__file__).parent.glob("*/*/tiles.json")
    assert set(SEARCHES) == {
        f"{file.parent.name}/{row}" for file in files for row in json.loads(file.read_text())
    }
    for search in SEARCHES.values():
        assert len(tune.candidates(search, 1)) == 2, search.name


class WithoutGpu(torch.overrides.TorchFunctionMode):
    """Makes the cases' tensors on the CPU. Random floats stay unwritten, so real sizes cost nothing."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "device"}
        return (torch.empty if function in (torch.rand, torch.randn) else function)(*args, **kwargs)


@pytest.mark.parametrize(
    ("search", "case"),
    [pytest.param(s, case, id=f"{name}-{case.name}") for name, s in SEARCHES.items() for case in s.cases],
)
@pytest.mark.quick(5)
def test_the_cases_of_a_search_take_its_row(search, case):
    case = dataclasses.replace(case, options=case.options | INTERPRET)
    with WithoutGpu():
        inputs = case.inputs()

    def launches(tile):
        with record_launches(run=False) as launched:
            tune.with_tile(search, call, tile)(*inputs)
        return [(launch.kernel, launch.grid) for launch in launched]

    with interpret():
        with record_launches(run=False):
            call = tune.as_eager_call(case, inputs)
        stored, *others = tune.candidates(search, 8)
        before = launches(stored)
        assert any(launches(tile) != before for tile in others)


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_overlap_from_hopper_on(capability):
    [binary] = compile_kernels(ops.mhc_post, *post_inputs(2), capability=capability)
    assert binary.kernel.starts_early == (capability == 90)
    if capability == 90:
        assert binary.ptx.index("griddepcontrol.wait") < binary.ptx.index("ld.global")
    else:
        assert "griddepcontrol" not in binary.ptx


def test_inductor_launches_early_and_takes_no_input_for_written():
    inputs = post_inputs(2)
    with through_inductor() as modules:
        compiled(post_step)(*inputs)
    assert "gdc_wait()" in modules[0]
    assert "'launch_pdl': True" in modules[0]
    assert ".copy_(" not in modules[0]
    assert [t._version for t in inputs] == [0] * 4
