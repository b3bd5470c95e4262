"""Decoding over a latent: the values are the first elements of the keys."""

import pytest
import torch

from fusion_backend.testing import assert_fuses, compile_kernels, record_launches
from tests.support.running import INTERPRET, UNTUNED_SPILL, compiled

pytestmark = pytest.mark.usefixtures("without_inductor")


def attend(q, cache, scales, width, picks=None, bias=0.0):
    rows = cache if cache.dtype == q.dtype else (cache.float() * scales).to(q.dtype)
    if picks is not None:
        rows = rows.gather(1, picks[..., None].expand(-1, -1, q.shape[-1]))
    return (q @ rows.mT / 24 + bias).softmax(-1).to(q.dtype) @ rows[..., :width]


def inputs(stored, dtype, heads, tokens, width, rotary, device="cpu"):
    q, cache = (torch.randn(2, count, width + rotary, device=device) for count in (heads, tokens))
    size = 40 if stored == torch.int8 else 1
    scales = (torch.rand(2, tokens, 1, device=device) + 0.5) / size
    return q.to(dtype), (cache * size).clamp(-127, 127).to(stored), scales, width


@pytest.mark.parametrize(
    ("stored", "dtype", "width", "rotary"),
    [
        (torch.float8_e4m3fn, torch.bfloat16, 512, 64),
        (torch.bfloat16, torch.bfloat16, 512, 64),
        (torch.int8, torch.float16, 512, 64),
        (torch.int8, torch.bfloat16, 256, 32),
        (torch.float16, torch.float16, 512, 0),
    ],
)
@pytest.mark.parametrize("is_chosen", [False, True])
@pytest.mark.quick(3)
def test_one_block_is_both_keys_and_values(stored, dtype, width, rotary, is_chosen, device):
    given = inputs(stored, dtype, 5, 70, width, rotary, device)
    picks = torch.randint(70, (2, 67), device=device) if is_chosen else None
    pattern = "attention" if stored == dtype else "quantized_attention"
    with record_launches() as launched:
        assert_fuses(attend, *given, picks, patterns=[pattern], options=INTERPRET)
    assert any("v = k" in launch.kernel.source for launch in launched)


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.bfloat16])
@pytest.mark.parametrize(
    ("bias", "spill"), [(0.0, 0), (torch.empty(2, 64, 2048), UNTUNED_SPILL)], ids=["plain", "biased"]
)
@pytest.mark.quick(1)
def test_a_latent_fits_hopper_and_does_not_spill(stored, bias, spill):
    given = inputs(stored, torch.bfloat16, 64, 2048, 512, 64)
    found = compile_kernels(compiled(attend), *given, None, bias)
    [split] = [own for own in found if own.kernel.name == "attention_split"]
    assert split.spilled_bytes <= spill
