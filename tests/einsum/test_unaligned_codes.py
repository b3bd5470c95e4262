"""Quantised weights whose codes cannot be loaded 16 bytes at a time, or lie far apart within a word."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses, compile_kernels, record_launches
from tests.support.formats import assert_reads_in_place
from tests.support.running import INTERPRET, compiled
from tools.cases.sweep.products import FORMATS

pytestmark = pytest.mark.usefixtures("without_inductor")
NAMES = ["blocks_of_34", "blocks_of_18", "int4_halves"]


def linear(name, x, *weight):
    return F.linear(x, FORMATS[name][1](*weight).to(x.dtype))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("rows", "depth"), [(3, 2048), (20, 384), (5, 512)])
@pytest.mark.quick(3)
def test_the_codes_are_read_in_place(name, rows, depth, device):
    with torch.device(device):
        x, weight = torch.randn(rows, depth).bfloat16(), FORMATS[name][0](24, depth)
    with record_launches() as launched:
        assert_fuses(linear, name, x, *weight, patterns=["einsum"], options=INTERPRET)
    assert_reads_in_place(launched, tuple(weight))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rows", [3, 60])
@pytest.mark.quick(1)
def test_no_register_spills(name, rows):
    found = compile_kernels(
        compiled(linear), name, torch.empty(rows, 4096).bfloat16(), *FORMATS[name][0](4096, 4096)
    )
    assert not any(binary.spilled_bytes for binary in found)
