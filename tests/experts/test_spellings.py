"""Each spelling of experts fuses whole, or gets the miss that says what to change."""

import functools

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import explain
from fusion_backend.testing import assert_fuses, record_launches
from tests.support import moe
from tests.support.formats import FORMATS, assert_reads_in_place, words
from tests.support.moe import ENDS, SPELLINGS, SUMS, by_bmm, by_sorting, grouped_mm, inputs, swiglu
from tests.support.running import INTERPRET, assert_gradients

OLD_CALLS = {
    "sort",
    "argsort",
    "_grouped_mm",
    "grouped_mm",
    "bmm",
    "einsum",
    "matmul",
    "index_add",
    "index_add_",
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(3)
def test_each_spelling_fuses_whole(name, calls):
    assert_fuses(SPELLINGS[name], *inputs(), patterns=["experts"])
    assert OLD_CALLS.isdisjoint(calls)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(1)
@pytest.mark.usefixtures("calls")
def test_each_spelling_trains(name):
    assert_gradients(SPELLINGS[name], *inputs(trains=True), patterns=["experts"])


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(("tokens", "chosen"), [(1, 1), (1, 2), (2, 2), (3, 1)])
@pytest.mark.quick(3)
@pytest.mark.usefixtures("without_inductor")
def test_one_token_one_choice_and_few_pairs(name, tokens, chosen):
    assert_fuses(SPELLINGS[name], *inputs(tokens, chosen=chosen), patterns=["experts"], atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.quick(1)
@pytest.mark.usefixtures("without_inductor")
def test_gathered_weights_in_other_dtypes(dtype):
    assert_fuses(by_bmm, *inputs(dtype=dtype), patterns=["experts"], atol=1e-6)


@pytest.mark.usefixtures("calls")
def test_bincount_fuses_where_dynamo_captures_it():
    def ends(keys, ids, count):
        return keys.bincount(minlength=count).cumsum(0).int()

    assert_fuses(functools.partial(by_sorting, ends=ends), *inputs(), patterns=["experts"], fullgraph=True)


@pytest.mark.usefixtures("without_inductor")
def test_a_loop_over_the_choices_fuses_each():
    def function(x, up, down, weights, ids):
        return sum(by_bmm(x, up, down, weights[:, j, None], ids[:, j, None]) for j in range(2))

    assert_fuses(function, *inputs(), patterns=["experts"] * 2)


@pytest.mark.parametrize("block", [by_sorting, moe.masked, by_bmm])
@pytest.mark.quick(1)
def test_ids_from_topk_need_no_check_and_the_router_stays(block, calls):
    def function(x, up, down, router):
        weights, ids = F.linear(x, router).topk(2)
        return block(x, up, down, weights.softmax(-1), ids)

    x, up, down, *_ = inputs()
    report = assert_fuses(function, x, up, down, torch.eye(4, 16).bfloat16(), patterns=["experts"])
    assert {"topk", "softmax"} <= set(calls)
    assert not any("checked_index" in kernel.source for kernel in report.kernels)


def decoded_first(block, decode):
    def function(x, weights, ids, up, down):
        return block(x, decode(*up).to(x.dtype), decode(*down).to(x.dtype), weights, ids)

    return function


def decoded_after_the_gather(decode):
    def function(x, weights, ids, up, down):
        up, down = (decode(*(t[ids] if t.dim() > 2 else t for t in own)).to(x.dtype) for own in (up, down))
        hidden = swiglu(torch.einsum("tk,tjik->tji", x, up))
        return (torch.einsum("tji,tjni->tjn", hidden, down) * weights[..., None]).sum(1)

    return function


@pytest.mark.parametrize("name", ["int8", "two_in_a_byte", "fp8_in_groups", "floats_put_together", "mxfp4"])
@pytest.mark.parametrize(
    "spelling",
    [
        functools.partial(decoded_first, by_sorting),
        functools.partial(decoded_first, by_bmm),
        decoded_after_the_gather,
    ],
    ids=["sorted", "gathered", "decoded after the gather"],
)
@pytest.mark.quick(1)
def test_quantised_weights_are_decoded_in_the_kernels(name, spelling, calls):
    (make, decode), (x, _, _, weights, ids) = FORMATS[name], inputs(width=64)
    stored = make((4, 128, 64)), make((4, 64, 64))
    assert_fuses(spelling(decode), x / 8, weights, ids, *stored, patterns=["experts"])
    assert "mul" not in calls


def by_repeating(codes, scales):
    spread = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
    return codes.float() * spread[:, : codes.shape[1]]


def block_by_block(codes, scales):
    blocks = codes.view(len(codes), -1, 32, scales.shape[2], 32).transpose(2, 3).contiguous()
    return (blocks.float() * scales[..., None, None]).transpose(2, 3).reshape(codes.shape)


@pytest.mark.parametrize(("decode", "outputs"), [(by_repeating, 48), (block_by_block, 64)])
@pytest.mark.quick(1)
def test_float8_in_square_blocks_is_read_in_place(decode, outputs, calls):
    """With 48 outputs, the last blocks are cut short."""
    up, down = (
        (torch.randn(4, rows, depth).to(torch.float8_e4m3fn), torch.rand(4, 2, depth // 32) / 4)
        for rows, depth in [(64, 64), (outputs, 32)]
    )
    x, _, _, weights, ids = inputs(width=64)
    with record_launches() as launched:
        assert_fuses(decoded_first(by_sorting, decode), x, weights, ids, up, down, patterns=["experts"])
    assert_reads_in_place(launched, up, down)


@pytest.mark.slow
def test_mxfp4_as_transformers_decodes_it(calls):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def stored(rows):
        return words((4, rows, 2, 32), 2), torch.randint(120, 126, (4, rows, 2), dtype=torch.uint8)

    function = decoded_first(by_sorting, lambda *own: convert_moe_packed_tensors(*own).mT)
    x, _, _, weights, ids = inputs(width=64)
    assert_fuses(function, x, weights, ids, stored(128), stored(64), patterns=["experts"])
    assert "ldexp" not in calls


def every_expert(x, up, down, weights, ids):
    routing = weights.new_zeros(len(x), len(up)).scatter(1, ids, weights)
    out = torch.einsum("tei,eni->ten", swiglu(torch.einsum("tk,eik->tei", x, up)), down)
    return (out * routing[..., None]).sum(1)


def every_expert_weighted_first(x, up, down, weights, ids):
    routing = weights.new_full((len(x), len(up)), -torch.inf).scatter(1, ids, weights).sigmoid()
    return (swiglu(x * routing.T[..., None] @ up.mT) @ down.mT).sum(0)


def in_a_loop(x, up, down, weights, ids):
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        token, choice = torch.where(ids == expert)
        rows = F.linear(swiglu(F.linear(x[token], up[expert])), down[expert])
        out.index_add_(0, token, rows * weights[token, choice, None])
    return out


def sorted_elsewhere(x, up, down, weights, ids):
    ends = torch.tensor([1, 1, 4, len(x)], dtype=torch.int32)
    return grouped_mm(swiglu(grouped_mm(x, up.mT, ends)), down.mT, ends)


def with_ends(ends):
    return functools.partial(by_sorting, ends=ends)


def with_sum(total):
    return functools.partial(by_sorting, total=total)


def with_activation(activation, block=by_sorting):
    return functools.partial(block, activation=activation)


def of_other_ids(name):
    return with_ends(lambda keys, ids, count: ENDS[name]((keys // 2), ids // 2, count))


def edited(*, descending=False, token=lambda order: order // 2, weight=lambda order: order, second_ends=None):
    def function(x, up, down, weights, ids):
        order = ids.flatten().argsort(descending=descending)
        ends = ENDS["one_hot"](None, ids, 4)
        hidden = swiglu(grouped_mm(x[token(order)], up.mT, ends))
        out = grouped_mm(hidden, down.mT, second_ends(ends) if second_ends else ends)
        return SUMS["index_copy"](out * weights.flatten()[weight(order), None], order, x)

    return function


MISSES = {
    "a loop": (in_a_loop, "experts_implementation"),
    "sorted elsewhere": (sorted_elsewhere, "ascending sort"),
    "a descending sort": (edited(descending=True), "ascending sort"),
    "weights that are not sorted": (edited(weight=torch.ones_like), None),
    "weights sorted twice": (edited(weight=lambda order: order[order]), None),
    "weights by the inverse": (edited(weight=torch.argsort), "order of the sort"),
    "another token's row": (edited(token=lambda order: order % 5), None),
    "other ends for the second product": (edited(second_ends=lambda ends: ends.clamp(min=5)), "ends of its groups"),
    "the next group's ends": (
        with_ends(lambda keys, ids, count: torch.searchsorted(keys, torch.arange(count + 2))[2:].int()),
        "ends of its groups",
    ),
    "searched from the right": (
        with_ends(lambda keys, ids, count: torch.searchsorted(keys, torch.arange(1, 5), right=True).int()),
        "ends of its groups",
    ),
    "wider bins": (
        with_ends(lambda keys, ids, count: keys.float().histc(count, 0, 2 * count).cumsum(0).int()),
        "ends of its groups",
    ),
    **{f"other ids by {name}": (of_other_ids(name), "ends of its groups") for name in ENDS},
    "the sort applied again": (with_sum(moe.summed(lambda rows, order: rows[order])), "order of the tokens"),
    "the sort not undone": (with_sum(moe.summed(lambda rows, order: rows)), "order of the tokens"),
    "added to other tokens": (
        with_sum(lambda rows, order, x: torch.zeros_like(x).index_add(0, order % 5, rows)),
        None,
    ),
    "added to too few tokens": (
        with_sum(lambda rows, order, x: torch.zeros_like(x).index_add(0, order // 4, rows)),
        "kernels lack it",
    ),
    "the largest choice": (
        with_sum(lambda rows, order, x: x.index_reduce(0, order // 2, rows, "amax")),
        "order of the tokens",
    ),
    "added twice over": (
        with_sum(lambda rows, order, x: x.index_add(0, order // 2, rows, alpha=2)),
        "kernels lack it",
    ),
    "summed over the tokens": (
        with_sum(lambda rows, order, x: rows[order.argsort()].view(2, 5, -1).sum(0)),
        None,
    ),
    "rows that mix": (with_activation(lambda both: swiglu(both).flip(0)), "order of the tokens"),
    "columns that mix": (with_activation(lambda both: swiglu(both.flip(1))), "whole, in halves"),
    "a norm between the products": (with_activation(lambda both: F.normalize(swiglu(both)), by_bmm), "reduces"),
    "an op that the kernels lack": (with_activation(lambda both: swiglu(both).cumsum(1), by_bmm), "kernels lack it"),
}  # fmt: skip


@pytest.mark.parametrize("name", MISSES)
@pytest.mark.quick(5)
@pytest.mark.usefixtures("without_inductor")
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_a_lookalike_has_eagers_result_and_a_miss_says_why(name):
    """Those with no reason mean something else than experts usually do, and fuse as what they are."""
    function, reason = MISSES[name]
    report = assert_fuses(function, *inputs(), patterns=["experts"] * (reason is None), fullgraph=True)
    reasons = [miss.reason for miss in report.misses if miss.pattern == "experts"]
    assert [reason in own for own in reasons] == [True] * (reason is not None), report


@pytest.mark.parametrize("function", [every_expert, every_expert_weighted_first])
@pytest.mark.parametrize("disabled", [[], ["einsum"]])
@pytest.mark.quick(2)
@pytest.mark.usefixtures("without_inductor")
def test_every_expert_on_every_token_is_a_miss_and_keeps_an_unchosen_nan(function, disabled):
    x, up, down, weights, ids = inputs()
    down[3, 0, 0] = torch.nan
    report = explain(function, options=INTERPRET | {"fusion.disable": disabled})(
        x, up, down, weights, ids % 3
    )
    [miss] = [miss for miss in report.misses if miss.pattern == "experts"]
    assert "every expert runs on every token" in miss.reason
    assert report.output.isnan().all(0).tolist() == [True] + [False] * 15


def paged_attention(q, keys, values, pages):
    weights = (keys[pages].flatten(1, 2) @ q[..., None]).softmax(1)
    return weights.mT @ values[pages].flatten(1, 2)


def sequences_with_adapters(x, down, up, adapters):
    return x.view(5, 2, 8) @ down[adapters[:, 0], :8] @ up[adapters[:, 0]]


def one_gathered_product(x, up, down, ids):
    return (down[ids].mT @ x[:, None, :, None]).relu().sum(1)


def states_in_slots(k, states, others, slots):
    state = states[slots[:, 0]]
    state = state - k[..., None] * (k[:, None] @ state)
    return k[:, None] @ state


def router_with_groups(x, up, down, ids):
    scores = F.linear(F.linear(x, up[0]), down[0]).sigmoid().view(5, 4, 4)
    mask = scores.new_zeros(5, 4).scatter(1, scores.amax(-1).topk(2).indices, 1)
    return scores * mask[..., None]


@pytest.mark.parametrize(
    "function",
    [router_with_groups, paged_attention, states_in_slots, sequences_with_adapters, one_gathered_product],
)
@pytest.mark.usefixtures("without_inductor")
def test_other_code_that_gathers_or_scatters_is_passed_over_in_silence(function):
    x, up, _, _, ids = inputs()
    report = explain(function, options=INTERPRET)(x, up, up.flip(0), ids)
    assert "experts" not in [found.pattern for found in (*report.matches, *report.misses)], report
