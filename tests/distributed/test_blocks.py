"""Blocks in plain PyTorch, on DTensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint

from fusion_backend import explain
from fusion_backend.testing import record_launches
from tests.support.attention.caches import decode_inputs
from tests.support.heads import head_inputs, in_blocks, log_probs
from tests.support.mhc.post import CHAIN, layers, post_inputs, post_step
from tests.support.mhc.spellings import LOGITS, block, mhc_inputs, sinkhorn
from tests.support.patterns import registered, swiglu
from tests.support.ranks import assert_same, results_and_gradients, spread
from tests.support.running import INTERPRET, left_to_inductor

R, S0, S1, S2, S3 = Replicate(), *map(Shard, range(4))
OLD = torch.__version__ < "2.14"  # Its DTensor communicates more.
pre_step = block(normalise=lambda logits: sinkhorn(logits, 2))


def streams(*tokens):
    return lambda: [t.requires_grad_() for t in mhc_inputs(*tokens, hidden=8, dtype=torch.float32)]


def posts(*tokens):
    return lambda: [t.requires_grad_() for t in post_inputs(*tokens, hidden=8, dtype=torch.float32)]


def two_layers(*args):
    return layers(*args, pre=pre_step, sublayer=torch.tanh)


def sequence_parallel(x, w, scale, base, up, down):
    """The streams are split by token, and the sublayer by feature."""

    def sublayer(y):
        if not isinstance(y, DTensor):
            return (y @ up).relu() @ down
        whole = y.redistribute(placements=[R])
        return ((whole @ up).relu() @ down).redistribute(placements=y.placements)

    return layers(x, w, scale, base, 1, pre_step, sublayer)


def with_mlp():
    return [*streams(4, 3)(), *(torch.randn(shape, requires_grad=True) for shape in [(8, 6), (6, 8)])]


def decode(q, k, v, ks, vs, mask):
    keys, values = ((c.float() * s.unsqueeze(-1)).transpose(1, 2) for c, s in ((k, ks), (v, vs)))
    scores = q.view(q.shape[0], k.shape[2], -1, q.shape[2]) @ keys.transpose(2, 3) / 4
    return scores.masked_fill(mask, -torch.inf).softmax(-1) @ values


def caches(*lengths):
    def make():
        *inputs, used = decode_inputs(lengths, 12, (4, 2), 16, torch.float32)
        return [*inputs, torch.arange(12) >= used[:, None, None, None]]

    return make


def contraction(a, b):
    return torch.bmm(a, b.mT).sum(0)


def operands():
    return [torch.randn(4, size, 16, requires_grad=True) for size in (3, 5)]


def modified_afterwards(y, x, post, comb):
    out = post_step(y, x, post, comb)
    x.mul_(2)
    return out, x


def weights_also_used(x, w, scale, base):
    w = w * 2
    return *pre_step(x, w, scale, base), w.sin()


def checkpointed(*args):
    return checkpoint(post_step, *args, use_reentrant=False)


def sized_by_hand(y, x, post, comb):
    return post_step(y, x.view(x.shape[0], 4, 8), post, comb)


def after_a_partial_sum(a, b, x, post, comb):
    return post_step(a @ b, x, post, comb)


def with_two_factors():
    return [*(torch.randn(shape, requires_grad=True) for shape in [(4, 6), (6, 8)]), *posts(4)()[1:]]


def updated_first(q, k, v, ks, vs, mask):
    ks.mul_(2)
    return decode(q, k, v, ks, vs, mask)


def frozen_input(x, w, scale, base):
    with torch.no_grad():
        doubled = w * 2
    return pre_step(x, w + doubled, scale, base)


def head():
    return head_inputs((4, 3), words=20, trains=True)


# The function, its inputs, their placements, and the matches or else the words of the miss.
CASES = {
    "sequence parallel": (sequence_parallel, with_mlp, [S0, R, R, R, S1, S0], ["mhc_pre", "mhc_post"]),
    "attention by head": (decode, caches(9), [S1, S2, S2, S2, S2], ["quantized_attention"]),
    "a partial sum": (contraction, operands, [S0, S0], ["einsum"]),
    "replicated gates": (post_step, posts(4), [S0, S0], ["mhc_post"]),
    "a sharded weight": (pre_step, streams(4), [S0, S0], "needs other ranks' data"),
    "modified": (modified_afterwards, lambda: post_inputs(4, dtype=torch.float32), [S0] * 4, "in place"),
}
MORE = {
    "replicated": (weights_also_used, streams(3), [R], ["mhc_pre"]),
    "attention by batch": (decode, caches(9, 3, 5, 12), [S0] * 5, ["quantized_attention"]),
    "by uneven tokens": (two_layers, streams(5), [S0], CHAIN),
    "by batch": (two_layers, streams(10, 7), [S0], CHAIN),
    "a weight with two users": (weights_also_used, streams(4), [S0], ["mhc_pre"]),
    "on a grid": (two_layers, streams(4), [[S0, R]], CHAIN),
    "post by width": (post_step, posts(3), [S1, S2], ["mhc_post"]),
    "by sequence": (two_layers, streams(2, 5), [S1], CHAIN),
    "one token each": (two_layers, streams(2), [S0], CHAIN),
    "sized by hand": (sized_by_hand, posts(6), [S0] * 4, ["mhc_post"]),
    "after a partial sum": (
        after_a_partial_sum,
        with_two_factors,
        [S1, S0],
        "other ranks" if OLD else ["mhc_post"],
    ),
    "updated first": (updated_first, caches(9), [S1, S2, S2, S2, S2], ["quantized_attention"]),
    "head by batch": (log_probs, head, [S0, R, S0], ["linear_log_softmax"]),
    "head by word": (log_probs, head, [R, S0, R], "other ranks"),
    "frozen input": (frozen_input, streams(4), [S0], ["mhc_pre"]),
    "checkpointed": (checkpointed, posts(4), [S0] * 4, ["mhc_post"]),
    **{
        name: (block(logits=LOGITS[name]), streams(4, 3), [S0], ["mhc_pre"])
        for name in ("rms_norm", "tokens_flattened", "never_flattened", "three_matrices")
    },
}


def check(name, inductor=False, **kwargs):
    function, make, placements, expected = (CASES | MORE)[name]
    inputs, reports = make(), []
    sharded = spread([t.clone() for t in inputs], *placements)

    def fused(*args):
        reports.append(explain(function, fullgraph=True, **{"options": INTERPRET, **kwargs})(*args))
        return reports[0].output

    with left_to_inductor(run_eagerly=not inductor), record_launches() as launched:
        assert_same(results_and_gradients(fused, *sharded), results_and_gradients(function, *inputs))
    [report] = reports
    if isinstance(expected, str):
        assert not report.matches
        assert any(expected in miss.reason for miss in report.misses), report
    else:
        assert sorted(match.pattern for match in report.matches) == sorted(expected), report
        assert not report.misses, report
        assert launched


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)])
@pytest.mark.quick(2)
def test_a_block_fuses_on_its_shards_or_says_why_not(name, ranks):
    if name == "by sequence" and OLD:
        pytest.skip("DTensor itself cannot multiply a tensor that is sharded along its second dimension")
    ranks.run(check, name)


@pytest.mark.parametrize("name", ["by batch", "attention by batch", "a partial sum", "sized by hand"])
@pytest.mark.slow
def test_dynamic_shapes(name, ranks):
    ranks.run(check, name, dynamic=True)


@pytest.mark.slow
def test_through_inductor_and_verified(ranks):
    ranks.run(check, "sequence parallel", inductor=True, options=INTERPRET | {"fusion.verify": True})


def check_a_large_loss():
    """The mean over sharded tokens stays outside the block."""
    inputs = head()
    with in_blocks(), left_to_inductor(True):
        report = explain(lambda *own: log_probs(*own).mean(), options=INTERPRET)(*spread(inputs, S0, R, S0))
    assert [match.pattern for match in report.matches] == ["linear_log_softmax"], report
    assert_same([report.output.full_tensor()], [log_probs(*inputs).mean()])


@pytest.mark.slow
def test_a_large_loss(ranks):
    ranks.run(check_a_large_loss)


def check_a_users_pattern():
    seen = []
    inputs = [torch.randn(3, 8, requires_grad=True) for _ in range(2)]
    with registered(swiglu, when=lambda gate, up: not seen.append(gate.shape[1])), left_to_inductor(True):
        report = explain(lambda g, u: u * F.silu(g), options=INTERPRET)(*spread(inputs, S1, S1))
    assert ([match.pattern for match in report.matches], seen[-1]) == (["mine"], 4)
    assert_same([report.output.full_tensor()], [swiglu(*inputs)])


def test_a_users_pattern_gets_the_local_tensors(ranks):
    ranks.run(check_a_users_pattern)
