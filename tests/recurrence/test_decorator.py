"""`fusion_backend.recurrence` under the kinds of fault in `tests/faults.md`."""

import functools
import inspect
import math
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusion_backend
from fusion_backend import listening, recurrence
from fusion_backend.testing import assert_fuses
from tests.support.recurrence.spellings import delta_loop, quadratic, tensors
from tests.support.running import INTERPRET, assert_gradients, compiled, gradients

pytestmark = pytest.mark.usefixtures("left")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
FUSED = recurrence(quadratic)
SETTINGS = types.SimpleNamespace(scale=2.0)


def arguments(device, **sizes):
    return [x.detach() for x in tensors("Q K V G", device=device, **{"length": 7} | sizes)]


def reasons(function, *args, **options):
    report = fusion_backend.explain(function, options=INTERPRET | options)(*args)
    assert "recurrence" not in [match.pattern for match in report.matches]
    return " ".join(miss.reason for miss in report.misses if miss.pattern == "recurrence")


def test_elsewhere_it_is_just_the_function(device):
    args, graphs = arguments(device), []
    assert inspect.signature(FUSED) == inspect.signature(quadratic)
    assert torch.equal(FUSED(*args), quadratic(*args))
    other = torch.compile(FUSED, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert torch.equal(other(*args), quadratic(*args))
    assert "cumsum" in graphs[0].code
    assert not reasons(FUSED, *args, **{"fusion.disable": ["recurrence"]})
    with pytest.raises(TypeError, match="takes a function"):
        recurrence(3)


def test_an_unrolled_loop_gets_one_miss_that_names_the_remedy(device):
    found = reasons(delta_loop, *tensors("q k v g beta state", length=3, device=device))
    assert found.count("fusion_backend.recurrence") == 1


def test_each_token_count_in_turn(device):
    function = compiled(FUSED, fullgraph=True)
    for length in (34, 65, 1, 133):
        args = arguments(device, length=length, batch=1, heads=2)
        with listening.collecting() as report:
            torch.testing.assert_close(function(*args), quadratic(*args), **CLOSE)
        assert [match.pattern for match in report.matches] == ["recurrence"]


def test_no_tokens(device):
    args = arguments(device, length=0)
    assert compiled(FUSED)(*args).shape == quadratic(*args).shape


def test_constants_are_the_users_and_do_not_go_stale(device, monkeypatch):
    def scaled(q, k, v, g, *, rate):
        return quadratic(q * SETTINGS.scale, k, v, g * rate)

    function, args = compiled(recurrence(scaled), fullgraph=True), arguments(device)
    for scale, rate in [(2.0, 0.5), (3.0, 0.5), (3.0, 0.25)]:
        monkeypatch.setattr(SETTINGS, "scale", scale)
        with listening.collecting() as report:
            torch.testing.assert_close(function(*args, rate=rate), scaled(*args, rate=rate), **CLOSE)
        assert [match.pattern for match in report.matches] == ["recurrence"]


def test_a_method_fuses_unless_it_reads_a_parameter(device):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = 0.5

        @recurrence
        def forward(self, q, k, v, g):
            return quadratic(q, k, v * self.scale, g)

    layer, args = Layer(), arguments(device)
    assert_fuses(layer, *args, patterns=["recurrence"], **CLOSE)
    layer.scale = torch.nn.Parameter(torch.ones((), device=device))
    assert "Pass it in" in reasons(layer, *args)


def test_strides_and_offsets(device):
    q, k, v, g = arguments(device, length=8)
    args = q[:, :, 1:], k.mT.contiguous().mT[:, :, 1:], v[:1, :, 1:].expand(2, -1, -1, -1), g[..., 1:]
    assert_fuses(FUSED, *args, patterns=["recurrence"], **CLOSE)


def test_autocast_gives_eagers_dtype(device):
    args = arguments(device)
    with torch.autocast(device, torch.bfloat16):
        assert_fuses(FUSED, *args, patterns=["recurrence"])


def test_float64_is_a_miss(device):
    assert "float64" in reasons(FUSED, *(x.double() for x in arguments(device)))


def test_side_effects_are_kept(device):
    seen = []

    def logs(q, k, v, g):
        seen.append(1)
        return quadratic(q, k, v, g)

    def writes(q, k, v, g):
        return quadratic(q, k, v.mul_(2), g)

    assert "outside itself" in reasons(recurrence(logs), *arguments(device))
    assert seen == [1]
    args = arguments(device)
    doubled = args[2] * 2
    assert "writes to an argument" in reasons(recurrence(writes), *args)
    assert torch.equal(args[2], doubled)


def test_an_input_and_a_result_are_overwritten_afterwards(device):
    def block(q, k, v, g):
        v = v * 2
        out = FUSED(q, k, v, g)
        return out.mul_(3), v * 1

    assert_gradients(block, *tensors("Q K V G", length=7, device=device), patterns=["recurrence"])


def test_a_frozen_input_and_a_checkpoint(device):
    q, k, v, g = tensors("Q K V G", length=7, device=device)
    function = functools.partial(checkpoint, FUSED, use_reentrant=False)
    assert_gradients(
        lambda *args: function(*args), q, k.detach(), v, g, patterns=["recurrence"], plain=quadratic
    )


def test_an_error_in_eager_is_an_error(device):
    def checked(q, k, v, g):
        if q.shape[2] > 20:
            raise ValueError("too long")
        return quadratic(q, k, v, g)

    function = compiled(recurrence(checked), dynamic=True)
    function(*arguments(device))
    with pytest.raises(ValueError, match="too long"):
        function(*arguments(device, length=21))


def test_verify_and_inference_mode(device):
    with torch.inference_mode():
        options = {"fusion.verify": True}
        assert_fuses(FUSED, *arguments(device), patterns=["recurrence"], options=options, **CLOSE)


def test_a_cap_on_the_state_of_one_token(device):
    def capped(q, k, v, g, beta, state):
        return delta_loop(
            q, k, v, g, beta, state, each_step=lambda state, t: state / (1 + (state / 1e3) ** 4)
        )

    assert "a cap" in reasons(recurrence(capped), *tensors("q k v g beta state", length=1, device=device))


def test_a_trial_leaves_the_users_globals_as_they_were(device):
    def scaled(q, k, v, g):
        return quadratic(q / math.sqrt(len(q[0, 0, 0])), k, v, g)

    assert_fuses(recurrence(scaled), *arguments(device), patterns=["recurrence"], **CLOSE)
    assert isinstance(math, types.ModuleType)
    assert "len" not in globals()


@pytest.mark.parametrize(
    "changed",
    [lambda v: v * (2 if len(v) > 4 else 1), lambda v: torch.cat([v[:8], -v[8:]])],
    ids=["len", "slice"],
)
@pytest.mark.quick(1)
def test_a_large_batch_that_is_treated_otherwise(changed, device):
    def halves(q, k, v, g):
        return quadratic(q, k, changed(v), g)

    function = compiled(recurrence(halves))
    for batch in (2, 3, 9):
        args = arguments(device, batch=batch, heads=2, length=3)
        torch.testing.assert_close(function(*args), halves(*args), **CLOSE)


def test_training_from_a_state_that_is_then_overwritten(device):
    def block(scan, q, k, v, g, beta, cache):
        out, state = scan(q, k, v, g, beta, cache)
        cache.copy_(state)
        return out

    args = tensors("q k v g beta state", length=7, heads=2, device=device)
    expected = gradients(lambda *args: delta_loop(*args)[0], *args)
    function = compiled(functools.partial(block, recurrence(delta_loop)))
    with listening.collecting() as report:
        actual = gradients(lambda *args: function(*args[:-1], args[-1].clone()), *args)
    assert [match.pattern for match in report.matches] == ["recurrence"]
    torch.testing.assert_close(actual, expected, **CLOSE)
