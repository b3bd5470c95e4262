"""Users' own patterns."""

import logging
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend import unregister_pattern
from fusion_backend._torch import inductor
from fusion_backend.testing import assert_fuses
from tests.support.patterns import (
    OVERWRITING,
    by_an_extension,
    ran,
    registered,
    rms_norm,
    swiglu,
    swiglu_op,
    two,
)
from tests.support.running import INTERPRET, assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("calls")
INDUCTOR = inductor.compile_graph  # which `calls` replaces


def fuses(function, *args, count=1, **kwargs):
    return assert_fuses(function, *args, patterns=["mine"] * count, rtol=1e-5, atol=1e-6, **kwargs)


def _in_place(g, u):
    result = g.sigmoid()
    result *= u
    return result.mul_(g)


SWIGLU = {
    "as registered": swiglu,
    "commuted": lambda g, u: torch.mul(other=F.silu(input=g), input=u),
    "sigmoid": lambda g, u: (u * g) * torch.sigmoid(g),
    "exponential": lambda g, u: u * g / (1 + torch.exp(-g)),
    "copies": lambda g, u: F.silu(g.clone()).contiguous() * u.float().clone(),
    "in place": _in_place,
    "chunks": lambda g, u: swiglu(*torch.cat([g, u], -1).cumsum(0).chunk(2, -1)),
    "sliced twice": lambda g, u: g[..., :3] * g[..., :3].sigmoid() * g[..., 3:],
    "computed operands": lambda g, u: swiglu(g * u + 1, (u * g).exp()),
    "one tensor twice": lambda g, u: swiglu(g, g),
    "broadcast": lambda g, u: swiglu(g, u[0, 0]),
    "transposed": lambda g, u: swiglu(g.mT, u.mT),
}


@pytest.mark.parametrize("name", SWIGLU)
def test_one_registration_covers_each_spelling(name):
    ran.clear()
    with registered(swiglu, replacement=swiglu_op):
        report = fuses(SWIGLU[name], *two(2, 5, 6))
    assert len(ran) == 1
    assert "patterns.py:" in report.matches[0].source


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_any_dtype_and_symbolic_sizes(dtype):
    with registered(swiglu, replacement=swiglu_op):
        fuses(SWIGLU["sigmoid"], *(t.to(dtype) for t in two(7)), dynamic=True)


LOOKALIKES = {
    "the other operand's sigmoid": lambda g, u: g * g * u.sigmoid(),
    "transposed inside": lambda g, u: g * g.mT.sigmoid() * u,
    "a scale inside": lambda g, u: g * (1.702 * g).sigmoid() * u,
    "a sign": lambda g, u: u * g / (1 + g.exp()),
    "a rounding": lambda g, u: F.silu(g).bfloat16().float() * u,
    "a detached factor": lambda g, u: g * g.sigmoid().detach() * u,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_left_alone(name):
    with registered(swiglu):
        fuses(LOOKALIKES[name], *(t.requires_grad_() for t in two(4, 4)), count=0)


@pytest.mark.parametrize(
    ("pattern", "function"),
    [
        (
            lambda x, y: x / (x * x).sum(-1, True).sqrt().clamp_min(1e-3) * y,
            lambda x, y: F.normalize(x, dim=-1, eps=1e-3) * y,
        ),
        (lambda x, y: (x + y).relu(), lambda x, y: torch.maximum(x + y, torch.tensor(0.0))),
        (lambda x, y: (x * y).amax(-1), lambda x, y: (x * y).max(-1).values),
    ],
)
def test_spellings_with_other_gradients_match_only_in_inference(pattern, function):
    with registered(pattern):
        fuses(function, *two())
        assert_gradients(function, *(torch.zeros(4, 8, requires_grad=True) for _ in range(2)), patterns=[])


def test_float64_constants_are_compared_in_float64():
    with registered(lambda x, y: x * 0.123456789 + y):
        fuses(lambda x, y: x * 0.1234567891 + y, *(t.double() for t in two()), count=0)


@pytest.mark.parametrize(
    ("count", "function"),
    [
        (1, lambda x, w: F.rms_norm(x, (6,), w, 0.25)),
        (1, lambda x, w: w * x / (0.25 + (x * x).sum(dim=2).unsqueeze(2) / 6).sqrt()),
        (0, lambda x, w: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 0.25) * w),
        (0, lambda x, w: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.25) * w),
    ],
)
def test_numbers_are_captured_and_axes_are_checked(count, function):
    with registered(rms_norm, lambda: (torch.randn(4, 8), torch.randn(8), 1e-6)) as seen:
        fuses(function, torch.randn(2, 6, 6), torch.randn(6), count=count)
    assert {args[2] for args in seen} == ({0.25} if count else set())


@pytest.mark.parametrize(("example", "eps"), [(1e-6, 0.0), (0.0, 0.25)])
def test_an_added_number_may_be_zero(example, eps):
    with registered(rms_norm, lambda: (torch.randn(4, 8), torch.randn(8), example)) as seen:
        fuses(lambda x, w: F.rms_norm(x, (8,), w, eps), torch.randn(2, 8), torch.randn(8))
    assert {args[2] for args in seen} == {eps}


def test_a_constant_tensor_counts_as_its_number():
    with registered(lambda x, y: (x + 2).exp() * y):
        fuses(lambda x, y: (x + torch.ones_like(y) * 2).exp() * y, *two())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.linear(x, w, b).relu(),
        lambda x, w, b: torch.clamp(b + torch.einsum("oi,bi->bo", w, x), min=0),
        lambda x, w, b: torch.addmm(b, x, w).relu(),
    ],
)
def test_products_match_however_the_weight_is_stored(function):
    with registered(lambda x, w, b: F.relu(x @ w.T + b), lambda: (*two(), torch.randn(4))):
        fuses(function, *two(5, 5), torch.randn(5))


def test_arguments_are_found_among_many_views():
    def viewed(t):
        return t.clone().flatten().view(t.shape).contiguous().float()[None][0]

    def step(y, x, post, comb):
        return post[..., None] * y[..., None, :] + comb.mT @ x

    def inputs():
        return [torch.randn(shape) for shape in [(3, 8), (3, 4, 8), (3, 4), (3, 4, 4)]]

    with registered(step, inputs):
        fuses(lambda *args: step(*map(viewed, args)), *inputs(), options={"fusion.disable": ["mhc_post"]})


def test_a_pattern_with_two_results():
    def add_then_norm(x, residual):
        total = x + residual
        return F.layer_norm(total, total.shape[-1:]), total

    def model(a, b):
        b = b + a
        centred = b - b.mean(-1, keepdim=True)
        return b * 2, centred / (b.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt()

    with registered(add_then_norm):
        fuses(model, *two(3, 9))


def test_an_op_without_a_rule_matches_itself():
    with registered(lambda x, y: x.cumsum(-1) * y):
        fuses(lambda x, y: y * torch.cumsum(x, dim=2), *two(2, 3, 3))
        fuses(lambda x, y: y * torch.cumsum(x, dim=1), *two(2, 3, 3), count=0)


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def test_a_formula_that_halves_a_symbolic_size(calls):
    def model(x, cos, sin):
        first, second = x.chunk(2, -1)
        return sin * torch.cat((-second, first), dim=-1) + cos * x

    ran, function = [], compiled(model, dynamic=True)
    with registered(rotary, lambda: [*torch.randn(3, 4, 8)], lambda *args: ran.append(1) or rotary(*args)):
        for tokens, width, compiles in [(5, 8, True), (7, 8, False), (7, 12, True)]:
            ran.clear()
            inputs = torch.randn(3, tokens, width), torch.randn(tokens, width), torch.randn(tokens, width)
            torch.testing.assert_close(function(*inputs), model(*inputs))
            assert bool(ran) == compiles


def test_a_number_is_captured_from_an_op_with_several_results():
    def route(scores, k):
        return scores.softmax(-1).topk(k)

    with registered(route, lambda: (torch.randn(4, 8), 2)) as seen:
        fuses(lambda x: tuple(torch.topk(F.softmax(x, dim=1), k=3, dim=-1)), torch.randn(5, 6))
    assert {args[1] for args in seen} == {3}


@pytest.mark.parametrize("example", [1.5, 2])
@pytest.mark.parametrize("exponent", [2, 3, 0.5, 2.5])
def test_an_exponent_is_captured(example, exponent):
    with registered(lambda x, p: x.relu() ** p, lambda: (torch.randn(4), example)) as seen:
        fuses(lambda x: F.relu(x).pow(exponent), torch.randn(3, 5))
    assert {args[1] for args in seen} == {exponent}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_plain_norm_matches_llamas_in_bfloat16(dynamic):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    def wide(x, weight, eps):
        return rms_norm(x.float(), weight, eps).to(x.dtype)

    with registered(rms_norm, lambda: (torch.randn(4, 8), torch.randn(8), 1e-6), wide):
        fuses(LlamaRMSNorm(16).bfloat16(), torch.randn(2, 3, 16).bfloat16(), dynamic=dynamic)


OF_ONE_DTYPE = {
    "matmul": lambda x, w: x @ w,
    "bmm": lambda x, w: torch.bmm(x[None], w[None])[0],
    "linear": F.linear,
    "addmm": lambda x, w: torch.addmm(w, x, x),
    "mv": lambda x, w: torch.mv(x, w[0]),
    "einsum": lambda x, w: torch.einsum("ik,kj->ij", x, w),
    "tensordot": lambda x, w: torch.tensordot(x, w, 1),
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w),
    "attention": lambda x, w: F.scaled_dot_product_attention(x, x, w),
    "lerp": lambda x, w: torch.lerp(x, w, 0.25),
    "convolution": lambda x, w: F.conv1d(x, w[..., None]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("name", OF_ONE_DTYPE)
@pytest.mark.quick(3)
def test_an_operand_keeps_its_upcast_where_the_pattern_does_not_promote(name, dtype):
    def pattern(x, w):
        return OF_ONE_DTYPE[name](x, w).tanh()

    with registered(pattern, lambda: two(4, 4)):
        fuses(lambda x, w: pattern(x, w.float()), torch.randn(4, 4), (torch.randn(4, 4) * 2).to(dtype))


def test_a_rounding_that_a_difference_brings_out_is_kept():
    with registered(lambda x, y: (x.exp() - y).bfloat16()):
        fuses(lambda x, y: (x.exp().bfloat16().float() - y).bfloat16(), *two(), count=0)


def test_a_result_may_be_computed_transposed():
    with registered(lambda x, y: (x * y).softmax(-1)):
        fuses(lambda x, y: (x * y).mT.softmax(-2).mT, *two(3, 4, 4))


def test_a_candidate_of_the_wrong_shape_logs_no_error(caplog):
    log = logging.getLogger(torch._subclasses.fake_tensor.__name__)
    log.addHandler(caplog.handler)
    try:
        with registered(lambda x, y: x.exp() * y):
            fuses(lambda x, y: x.exp().mT * y, torch.randn(3, 5), torch.randn(5, 3), count=0)
    finally:
        log.removeHandler(caplog.handler)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_chained_matches_and_a_leaked_intermediate():
    def model(g, u):
        activated = F.silu(g)
        return activated, swiglu(activated * u, u)

    with registered(swiglu, replacement=swiglu_op):
        fuses(model, *two(), count=2)


def test_an_argument_modified_inside_the_region():
    def model(g, u):
        activated = F.silu(g)
        g.add_(1)
        return activated * u

    with registered(swiglu):
        assert "modified in place" in fuses(model, *two(), count=0).misses[0].reason


def test_a_replacement_without_a_gradient_gets_the_patterns():
    with registered(swiglu, replacement=swiglu_op):
        assert_gradients(SWIGLU["sigmoid"], *(t.requires_grad_() for t in two()), patterns=["mine"])


def _read_by_a_later_match(g, u):
    up = u.cos()
    activated = F.silu(up)
    return swiglu(g, up), activated * g.cos()


# Whether anything else could see a write to `up`, and the code.
OWNERS = {
    "an input": (True, swiglu),
    "a view of an input": (True, lambda g, u: swiglu(g.mT, u.mT)),
    "returned": (True, lambda g, u: (swiglu(g, up := u.cos()), up)),
    "a view is read later": (True, lambda g, u: (row := (up := u.cos())[0]) * swiglu(g, up) + row),
    "also the gate": (True, lambda g, u: swiglu(up := u.cos(), up)),
    "overlapping windows": (True, lambda g, u: swiglu(g, u.cos().flatten()[:20].unfold(0, 8, 4))),
    "read by a later match": (True, _read_by_a_later_match),
    "a temporary": (False, lambda g, u: swiglu(g, u.cos())),
    "read earlier": (False, lambda g, u: (up := u.cos()).sum() + swiglu(g, up)),
    "only its size is read later": (False, lambda g, u: swiglu(g, up := u.cos()).view(up.numel())),
}


@pytest.mark.parametrize("name", OWNERS)
def test_a_replacement_overwrites_a_copy_only_if_the_write_could_be_seen(name, monkeypatch):
    is_seen, function = OWNERS[name]
    copies, clone = [], torch.Tensor.clone
    monkeypatch.setattr(inductor, "compile_graph", lambda module, *_: partial(run_counting, module))

    def run_counting(module, *args):
        with mock.patch.object(torch.Tensor, "clone", lambda *a, **k: copies.append(1) or clone(*a, **k)):
            return module(*args)

    with registered(swiglu, replacement=by_an_extension):
        fuses(function, *two(), count=1 + (function is _read_by_a_later_match))
    assert len(copies) == is_seen


@pytest.mark.parametrize("how", OVERWRITING)
def test_a_replacement_that_overwrites_keeps_inputs_and_gradients(how):
    def model(g, u):
        return swiglu(g, u), swiglu(g, u.exp())

    g, u = two()
    with registered(swiglu, replacement=OVERWRITING[how]):
        fuses(model, g, u, count=2)
        assert_gradients(model, g, u.requires_grad_(), patterns=["mine"] * 2)


def test_inductor_keeps_the_copy_of_an_overwritten_input():
    with (
        mock.patch.object(inductor, "compile_graph", INDUCTOR),
        registered(swiglu, replacement=by_an_extension),
    ):
        fuses(lambda g, u: swiglu(g, u) + swiglu(u, g.cos()), *two(), count=2)


@pytest.mark.parametrize(
    ("verdict", "words"), [("needs a multiple of 16", "multiple of 16"), (False, "`when`")]
)
def test_when_gives_the_reason(verdict, words):
    with registered(swiglu, when=lambda gate, up: gate.shape[-1] % 16 == 0 or verdict):
        assert words in fuses(swiglu, *two(2, 8), count=0).misses[0].reason
        fuses(swiglu, *two(2, 16))


@pytest.mark.parametrize(
    ("replacement", "words"),
    [
        (lambda g, u: swiglu(g, u).double(), "float64"),
        (lambda g, u: (g, u), "2 results"),
        (lambda g: g, "cannot be traced"),
    ],
)
def test_a_replacement_that_does_not_fit_is_a_miss(replacement, words):
    with registered(swiglu, replacement=replacement):
        assert words in fuses(swiglu, *two(), count=0).misses[0].reason


def test_compiled_code_follows_the_registry():
    function, inputs = compiled(swiglu), two()
    function(*inputs)
    ran.clear()
    with registered(swiglu, replacement=swiglu_op):
        function(*inputs)
    function(*inputs)
    assert len(ran) == 1


def test_disable_takes_a_users_pattern():
    with registered(swiglu):
        fuses(swiglu, *two(), count=0, options={"fusion.disable": ["mine"]})


def test_a_name_is_never_code():
    with registered(swiglu, name="class \"quoted'"):
        report = fusion_backend.explain(swiglu, options=INTERPRET)(*two())
    assert report.matches[0].pattern == "class \"quoted'"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name": "mhc_pre"}, "already registered"),
        ({"name": "two\nlines"}, "one line"),
        ({"example_inputs": lambda: (1.0, 2.0)}, "no tensor"),
        ({"pattern": lambda g, u: g.mul_(u)}, "must not modify"),
        ({"pattern": lambda g, u: g * 2}, "argument 1"),
    ],
)
def test_bad_registrations_name_the_cause(arguments, words):
    with pytest.raises(ValueError, match=words), registered(**{"pattern": swiglu, **arguments}):
        pass


def test_unregistering_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match="mhc_pre"):
        unregister_pattern("absent")
