"""Packed codes with 16-bit scales are decoded two at a time, to the very numbers that eager makes of them."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import compile_kernels, record_launches
from tests.support.formats import in_groups, nibbles, words
from tests.support.running import compiled

pytestmark = pytest.mark.usefixtures("without_inductor")


def spread(offset, codes):
    return offset.repeat_interleave(codes.shape[-1] // offset.shape[-1], -1)


def pairs_of_bits(packed):
    return (packed[..., None] >> torch.arange(0, 8, 2, device=packed.device) & 3).flatten(-2)


def signed(packed):
    packed = packed.view(torch.int8)
    return torch.stack([(packed << 4) >> 4, packed >> 4], -1).flatten(-2)


def scaled(codes, scale, _):
    return in_groups(codes.to(scale.dtype), scale)


def with_an_offset(codes, scale, offset):
    return spread(offset, codes).float() + in_groups(codes.float(), scale)


def with_a_zero_point(codes, scale, zero):
    return in_groups(codes.float() - spread(zero, codes), scale)


def with_a_wide_scale(codes, scale, _):
    return in_groups(codes.float(), scale.float() * 1.001)


def with_a_number(codes, scale, _):
    return codes.to(scale.dtype) * (2 / 15)


CODES = {
    "centred": lambda packed: nibbles(packed).int() - 8,
    "signed": signed,
    "two bits": pairs_of_bits,
    "far below zero": lambda packed: nibbles(packed).int() - 201,
    "far above zero": lambda packed: nibbles(packed).int() + 201,
}


def decoder(codes, form, dtype, device):
    """A layer that returns its weight for the identity matrix, and its inputs."""

    def linear(x, packed, scale, offset):
        return F.linear(x, form(CODES[codes](packed), scale, offset).to(dtype))

    with torch.device(device):
        packed = words((32, 128), 4 if codes == "two bits" else 2)
        scale, offset = (torch.randn(2, 32, 4) * 4.0 ** torch.randint(-2, 2, (2, 32, 4))).to(dtype)
        return linear, torch.eye(128, dtype=dtype), packed, scale, offset


def assert_decodes_as_eager(function, *inputs):
    """Returns the kernel's source."""
    with record_launches() as launched:
        found = compiled(function)(*inputs)
    assert torch.equal(found, function(*inputs))
    return launched[0].kernel.source


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", [scaled, with_an_offset])
@pytest.mark.parametrize("codes", CODES)
@pytest.mark.quick(5)
def test_the_weight_has_eagers_bits(codes, form, dtype, device):
    assert "f16x2 n, n, $2" in assert_decodes_as_eager(*decoder(codes, form, dtype, device))


@pytest.mark.parametrize("form", [with_a_zero_point, with_a_wide_scale, with_a_number])
def test_what_would_be_rounded_twice_stays_in_float32(form, device):
    assert "f16x2" not in assert_decodes_as_eager(*decoder("centred", form, torch.bfloat16, device))


def test_the_instructions_exist_on_the_a100():
    function, *inputs = decoder("centred", with_an_offset, torch.bfloat16, "cpu")
    assert "fma.rn.bf16x2" in compile_kernels(compiled(function), *inputs, capability=80)[0].ptx


def test_a_scale_for_128_codes_is_loaded_ahead():
    def linear(x, packed, scale):
        return F.linear(x, scaled(CODES["centred"](packed), scale, None))

    x, scale = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((1, 4096), (14336, 32)))
    [binary] = compile_kernels(compiled(linear), x, torch.empty(14336, 2048, dtype=torch.uint8), scale)
    assert "tt.load" not in binary.ttgir
