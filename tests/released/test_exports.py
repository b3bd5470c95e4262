"""Programs that were exported in each stored format still load, and give the results stored with them.

`exports/make.py` wrote the archives: `fusion1.zip` with version 0.1, commit 0f13aac. If a test fails, the package has
lost what its users stored: do not write an archive again.
"""

import importlib
import io
import re
import zipfile
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

from fusion_backend import ops
from fusion_backend.codegen import keys
from fusion_backend.codegen import op as template_op
from fusion_backend.testing import interpret, record_launches
from tests.support.running import INTERPRET

EXPORTS = Path(__file__).with_name("exports")
FORMATS = ["fusion1", "fusion2"]


@pytest.fixture(autouse=True)
def make(monkeypatch):
    """The module that made the programs. It imports the user's op."""
    monkeypatch.syspath_prepend(EXPORTS)
    return importlib.import_module("make")


def stored(form, name):
    """The program, its inputs and its results."""
    with zipfile.ZipFile(EXPORTS / f"{form}.zip") as archive:
        program, results = (io.BytesIO(archive.read(name + suffix)) for suffix in (".pt2", ".pt"))
    return torch.export.load(program), *torch.load(results)


def our_calls(program):
    return [node for node in program.graph.nodes if str(node.target).startswith("fusion")]


def assert_same(actual, expected, inputs):
    """To two roundings. The gradients come last, and have passed through the coarsest dtype of the results."""
    assert [(t.dtype, t.shape) for t in actual] == [(t.dtype, t.shape) for t in expected]
    steps = [torch.finfo(t.dtype).eps for t in expected]
    outputs = len(steps) - sum(t.dtype == torch.float32 for t in inputs)
    for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        rounding = (steps[at] if at < outputs else max(steps)) * theirs.abs().max().item()
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=max(2 * rounding, 1e-5))


@pytest.mark.parametrize("name", ops.__all__)
@pytest.mark.parametrize("form", FORMATS)
def test_a_program_gives_its_stored_results(form, name, make):
    program, inputs, expected = stored(form, name)
    assert program.range_constraints
    assert our_calls(program)
    for node in our_calls(program):
        assert (
            node.args[2].startswith("fusion1.")
            if form == "fusion1"
            else str(node.target) == f"fusion2.{name}.default"
        )
    with interpret(), record_launches() as launched:
        assert_same(make.results(program.module(), inputs), expected, inputs)
    assert launched


@pytest.mark.parametrize("name", ops.__all__)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.quick(2)
def test_a_program_runs_on_the_device_that_it_is_moved_to(form, name, make, device):
    """On a CPU, that is the PyTorch reference."""
    program, inputs, expected = stored(form, name)
    program = move_to_device_pass(program, device)
    assert_same(make.results(program.module(), [t.detach().to(device) for t in inputs]), expected, inputs)


@pytest.mark.parametrize("name", ops.__all__)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.quick(1)
def test_this_backend_compiles_a_program_as_it_does_direct_calls(form, name, make, calls):
    program, inputs, expected = stored(form, name)
    fast = torch.compile(program.module(), backend="fusion", options=INTERPRET, fullgraph=form != "fusion1")
    with interpret():
        assert_same(make.results(fast, inputs), expected, inputs)
        ours = sorted(set(calls) & {*template_op.CUSTOM_OPS, *ops.__all__})
        calls.clear()
        torch.compile(make.PROGRAMS[name][0], backend="fusion", options=INTERPRET)(*inputs)
    assert ours == sorted(set(calls) & template_op.CUSTOM_OPS.keys())


@pytest.mark.parametrize("name", ops.__all__)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.slow
def test_another_backend_traces_no_key_of_this_version(form, name, make):
    """It would cache that past an upgrade."""
    program, inputs, expected = stored(form, name)
    backend = torch._dynamo.testing.AotEagerAndRecordGraphs()
    with interpret():
        assert_same(make.results(torch.compile(program.module(), backend=backend), inputs), expected, inputs)
    assert backend.bw_graphs
    assert not any(keys.package_digest() in graph.code for graph in backend.fw_graphs + backend.bw_graphs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ops.__all__)
@pytest.mark.quick(3)
def test_a_new_program_holds_only_public_calls(name, strict, make):
    program = make.exported(name, strict=strict)
    old, inputs, results = stored("fusion2", name)
    assert [node.target for node in our_calls(program)] == [node.target for node in our_calls(old)]
    with zipfile.ZipFile(io.BytesIO(make.saved(torch.export.save, program))) as archive:
        assert not any(
            re.search(rb"fusion\d\.\w+\.eJ|ops\.fusion\.", archive.read(n)) for n in archive.namelist()
        )
    with interpret():
        assert_same(make.results(program.module(), inputs), results, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ops.__all__)
def test_decomposing_a_program_keeps_the_public_calls(name, make):
    with interpret():
        program = make.exported(name).run_decompositions()
    assert {str(node.target) for node in our_calls(program)} == {f"fusion2.{name}.default"}


@pytest.mark.parametrize("form", FORMATS)
def test_a_users_op_loads_unless_it_holds_our_classes(form, make, monkeypatch):
    monkeypatch.setattr(template_op, "_BY_KEY", {})
    monkeypatch.setattr(keys, "package_digest", lambda: "later")
    program, inputs, expected = stored(form, "own")
    assert our_calls(program)[0].args[2].startswith(f"{form}.")
    assert_same(program.module()(*inputs), expected, inputs)

    with pytest.raises(ValueError, match="holds that version's Buffer"):
        stored(form, "own_with_a_buffer")[0].module()(*inputs)

    with pytest.raises(ValueError, match="Call an equal op in this process first"):
        stored(form, "own_with_text")[0].module()(*inputs)
    make.own("two words")(*inputs)
    assert_same(stored(form, "own_with_text")[0].module()(*inputs), expected, inputs)


def test_an_einsum_that_adds_to_its_target_is_stored_and_trains(make):
    def accumulate(a, b, c):
        d = c * 2
        return [ops.einsum("mk,nk->mn", a, b, d, d)]

    inputs = tuple(torch.randn(3, 3, 3))
    expected = make.results(lambda a, b, c: [c * 2 + a @ b.T], inputs)
    with interpret():
        saved = make.saved(torch.export.save, torch.export.export(make.Calling(accumulate), inputs))
        for function in (accumulate, torch.export.load(io.BytesIO(saved)).module()):
            assert_same(make.results(function, inputs), expected, inputs)
