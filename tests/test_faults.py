"""Kinds of fault that any family can have, tried on each alike. `faults.md` says where every kind is tested."""

import contextlib
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusion_backend.testing import (
    assert_accurate,
    assert_batch_invariant,
    assert_fuses,
    in_float64,
    record_launches,
)
from tests.support import convolutions
from tests.support.attention import spellings
from tests.support.attention.caches import TOLERANCE, decode_inputs
from tests.support.contractions import per_head, per_head_inputs
from tests.support.mhc.post import CHAIN, layers
from tests.support.mhc.spellings import mhc_inputs
from tests.support.patterns import ran as replacement_ran
from tests.support.patterns import registered, swiglu, swiglu_op, two
from tests.support.recurrence.spellings import tensors
from tests.support.recurrence.steps import DELTA, step
from tests.support.running import INTERPRET, assert_gradients

TESTS = Path(__file__).parent


def test_the_table_names_tests_that_exist():
    rows = [
        line.split("|")[2:-1] for line in (TESTS / "faults.md").read_text().splitlines() if line[:1] == "|"
    ]
    folders = [re.search(r"`(\w+)/`", cell)[1] for cell in rows[0]]
    assert len(rows[2:]) == 18
    for row in rows[2:]:
        for folder, cell in zip(folders, row, strict=True):
            names = re.findall(r"`(?:(\w+)\.)?(\w+)`", cell)
            assert names or cell.strip().startswith("cannot:"), row
            for module, name in names:
                file = TESTS / folder / f"test_{module}.py" if module else Path(__file__)
                file = file if file.exists() else TESTS / file.name
                assert f"\ndef test_{name}(" in file.read_text(), f"{file} has no test_{name}"


@dataclass(frozen=True)
class Family:
    function: object
    inputs: object  # from a token count. The last float tensor is a weight or a scale.
    patterns: list
    options: dict = field(default_factory=dict)

    def compiled(self, function=None):
        return torch.compile(function or self.function, backend="fusion", options=INTERPRET | self.options)

    def check(self, compiled, *inputs):
        """Our code runs, and is as accurate as eager."""
        replacement_ran.clear()
        with record_launches() as launched:
            actual = compiled(*inputs)
        assert launched or replacement_ran
        assert_accurate(
            actual, self.function(*inputs), in_float64(self.function, *inputs), rtol=1e-4, atol=1e-5
        )


FAMILIES = {
    "mhc": Family(layers, lambda n: mhc_inputs(n, hidden=8, dtype=torch.float32), CHAIN),
    "attention": Family(
        spellings.plain,
        lambda n: decode_inputs((n or 1, 1), n + 2, size=16, dtype=torch.float32),
        ["quantized_attention"],
    ),
    "einsum": Family(per_head, lambda n: per_head_inputs(n, torch.float32), ["einsum"]),
    "invariant": Family(
        lambda x, w: F.linear(F.rms_norm(x, (24,)), w).log_softmax(-1),
        lambda n: [torch.randn(n, 24), torch.randn(10, 24)],
        [],
        {"fusion.batch_invariant": True},
    ),
    "recurrence": Family(
        step, lambda n: [x.detach() for x in tensors(DELTA, batch=n, length=1)], ["recurrence"]
    ),
    "convolution": Family(convolutions.prefill, lambda n: convolutions.inputs(n), ["short_convolution"]),
    "user": Family(swiglu, lambda n: [torch.randn(n, 8), torch.randn(8)], ["mine"]),
}


@pytest.fixture(params=FAMILIES)
def family(request, calls):
    with registered(swiglu, replacement=swiglu_op) if request.param == "user" else contextlib.nullcontext():
        yield FAMILIES[request.param]


def only(*names):
    return pytest.mark.parametrize("family", names, indirect=True)


def among_nans(tensor):
    """The same values one element into a storage whose other elements are NaN."""
    if not tensor.is_floating_point():
        return tensor
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.new_full([span + 64], torch.nan).as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def test_later_calls_see_new_data_and_nothing_beside_it(family):
    compiled, inputs = family.compiled(), family.inputs(5)
    family.check(compiled, *inputs)
    [*_, weight] = filter(torch.is_floating_point, inputs)
    weight.mul_(-0.5)
    family.check(compiled, *inputs)
    family.check(compiled, *map(among_nans, inputs))


@only("attention", "invariant", "user")
def test_each_token_count_in_turn(family):
    compiled = family.compiled()
    for tokens in (34, 65, 1, 133):
        family.check(compiled, *family.inputs(tokens))


@only("user")
@pytest.mark.parametrize(("tokens", "patterns"), [(0, []), (7, ["mine"])])
def test_no_tokens_and_odd_ones(family, tokens, patterns):
    assert_fuses(family.function, *family.inputs(tokens), patterns=patterns)


@only("attention", "einsum", "invariant", "recurrence", "convolution")
def test_odd_parameter_names(family):
    names = ['a "quoted" name', "two\nlines", "lambda", "tl", "class'", "import os"]
    given = dict(zip(names, family.inputs(3), strict=False))
    compiled = family.compiled(lambda given: family.function(*given.values()))
    family.check(lambda *_: compiled(given), *given.values())


@only("attention", "invariant", "user")
def test_a_frozen_input_an_unused_result_and_a_checkpoint(family):
    def plain(*inputs):
        return family.function(*inputs), family.function(inputs[0].sin(), *inputs[1:])

    first, *rest = family.inputs(3)
    assert_gradients(
        lambda *inputs: checkpoint(plain, *inputs, use_reentrant=False)[0],
        *(first.requires_grad_(), *rest),
        plain=lambda *inputs: plain(*inputs)[0],
        patterns=family.patterns * 2,
        options=family.options,
    )


@only("attention", "einsum", "user")
def test_a_custom_backward_before_a_block_is_kept(family):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    first, *rest = family.inputs(3)
    assert_gradients(
        lambda x, *rest: family.function(Reversed.apply(x), *rest),
        first.requires_grad_(),
        *rest,
        patterns=family.patterns,
    )


@only("einsum", "user")
def test_a_custom_backward_is_kept(family):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *rest):
            ctx.shape = x.shape
            return family.function(x, *rest).clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad.sum().expand(ctx.shape), *[None] * len(rest)

    first, *rest = family.inputs(3)
    assert_gradients(
        lambda *inputs: Reversed.apply(*inputs),
        first.requires_grad_(),
        *rest,
        patterns=family.patterns,
        rtol=1.3e-6,
    )


def test_mhc_keeps_a_tokens_bits_in_any_batch(calls):
    x, *weights = mhc_inputs(2, hidden=8)
    options = INTERPRET | {"fusion.batch_invariant": True}
    compiled = torch.compile(functools.partial(layers, count=1), backend="fusion", options=options)
    assert_batch_invariant(compiled, x, *weights, sizes=[17], batched=[0])
    assert "mhc_pre" in calls


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@only("attention", "einsum", "invariant", "recurrence", "convolution")
def test_tensors_on_a_device_that_is_not_current(family):
    family.check(family.compiled(), *(tensor.to("cuda:1") for tensor in family.inputs(40)))


# Arguments that a family might drop or misread.


def _scores_by_baddbmm(q, k, v, ks, vs, used):
    keys, values = (spellings.heads_first(*pair, q.dtype).flatten(0, 1) for pair in ((k, ks), (v, vs)))
    unread = q.new_full([1, 1, k.shape[1]], torch.nan)
    scores = torch.baddbmm(unread, q.view(len(keys), -1, q.shape[-1]), keys.mT, alpha=0.3, beta=0)
    return scores.softmax(-1) @ values


def test_attention_keeps_alpha_and_reads_no_bias_times_zero(calls):
    assert_fuses(_scores_by_baddbmm, *decode_inputs(), patterns=["quantized_attention"], **TOLERANCE)


@pytest.mark.parametrize(
    ("count", "normalised"),
    [
        (1, lambda s: F.softmax(s.bfloat16(), 3, dtype=torch.float32)),
        (0, lambda s: s.exp() / s.exp().sum()),
        (0, lambda s: s.exp() / s.exp().sum((-1, -2), keepdim=True)),
    ],
)
def test_attention_reads_dim_and_dtype(count, normalised, calls):
    def attend(q, k, v, ks, vs, used):
        return spellings.grouped_mix(
            normalised(spellings.masked_scores(q, k, ks, used)), v * vs[..., None], q
        )

    patterns, options = ["quantized_attention"] * count, {"fusion.disable": ["einsum"]}
    assert_fuses(attend, *decode_inputs(), patterns=patterns, options=options, **TOLERANCE)


@pytest.mark.parametrize(("count", "dims"), [(1, [(-4, 1)]), (0, [(0, 1, -1)]), (0, [])])
def test_a_contraction_reads_the_dims_of_its_sum(count, dims, calls):
    inputs = torch.randn(2, 3, 3, 3, 16)
    assert_fuses(lambda a, b: (a @ b.mT).mean(*dims), *inputs, patterns=["einsum"] * count, atol=1e-6)


@pytest.mark.parametrize(
    ("count", "function"),
    [
        (1, lambda x, w: torch.addmm(x, x, w, alpha=1, beta=1).mean(1)),
        (0, lambda x, w: torch.addmm(x, x, w, alpha=2).mean(-1)),
        (0, lambda x, w: torch.addmm(x, x, w, beta=0).mean(-1)),
        (0, lambda x, w: (x + x @ w).mean()),
        (0, lambda x, w: (x + x @ w).mean((0, 1))),
        (0, lambda x, w: (x + x @ w).mean(-1, dtype=torch.float64)),
    ],
)
def test_a_users_pattern_reads_scalars_dims_and_dtype(count, function, calls):
    with registered(lambda x, w: (x + x @ w).mean(-1), lambda: two(4, 4)):
        assert_fuses(function, *two(5, 5), patterns=["mine"] * count, atol=1e-6)


def test_a_users_pattern_under_autocast(calls):
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, w).relu()

    with registered(lambda x, w: (x @ w.T).relu()):
        assert_fuses(function, *two(), patterns=["mine"])
