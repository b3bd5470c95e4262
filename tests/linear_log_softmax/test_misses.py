"""What is left to Inductor, and the reason that is given."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.codegen.device import GPUS, planning_for
from fusion_backend.matching.graph import Graph
from fusion_backend.options import Options
from fusion_backend.patterns.linear_log_softmax import find_heads
from fusion_backend.testing import assert_fuses
from tests.support import heads
from tests.support.heads import NAME, head_inputs, pick
from tests.support.patterns import registered
from tests.support.searching import graph_of

pytestmark = pytest.mark.usefixtures("calls")


def rows(x, w):
    return F.linear(x, w).flatten(0, 1).log_softmax(-1)


MISSES = {
    "other code needs all of": lambda x, w, y: rows(x, w),
    "takes more from a token's logits": lambda x, w, y: rows(x, w).square().sum(-1),
    "give classes as indices": lambda x, w, y: F.cross_entropy(x[0] @ w.T, F.one_hot(y[0], 37).float()),
    "more than 8 words": lambda x, w, y: rows(x, w).gather(-1, y.view(-1, 1).expand(-1, 9) // 2),
    "tokens are chosen by a tensor": lambda x, w, y: rows(x, w)[y[0] % 10, y[1]],
    "float64": lambda x, w, y: pick(F.linear(x.double(), w.double()).log_softmax(-1), y),
}


@pytest.mark.parametrize("reason", MISSES)
def test_a_miss_says_why(reason):
    report = assert_fuses(MISSES[reason], *head_inputs(), patterns=[])
    [miss] = [miss for miss in report.misses if miss.pattern == NAME]
    assert reason in miss.reason


def returned(x, w, y):
    logits = F.linear(x, w)
    return logits, pick(logits.float().log_softmax(-1), y)


# What differs from inference at 8192 × 2048 × 151936 in bfloat16 on an H100, and the reason for a miss.
COSTS = [
    ({}, None),
    ({"trains": True, "depth": 4096}, None),
    ({"trains": True, "capability": 80}, "2374 MiB, and fusing starts above 8192"),
    ({"trains": True, "tokens": 65536}, None),
    ({"tokens": 2048}, "starts above 1024"),
    ({"depth": 4096}, "starts above 8192"),
    ({"capability": 80}, "starts above 8192"),
    ({"capability": 80, "depth": 4096, "tokens": 32768}, None),
    ({"words": 8192, "tokens": 2**20}, "8192 logits"),
    ({"dtype": torch.float32}, "Use 16 bits"),
    ({"depth": 2047}, "that 8 divides"),
    ({"function": returned, "tokens": 65536}, "stored in any case"),
    ({"function": returned, "tokens": 1, "words": 1024, "batch_invariant": True}, None),
    ({"words": 1000, "batch_invariant": True}, "1000 logits"),
]


def searched(function=heads.log_probs, capability=90, batch_invariant=False, **sizes):
    """What the search yields without `fusion.interpret`. The tensors have no data."""
    with torch.device("meta"):
        inputs = heads.unfilled(**sizes)
    with planning_for(GPUS[capability]):
        return [
            *find_heads(Graph(graph_of(function, *inputs).trace, Options(batch_invariant=batch_invariant)))
        ]


@pytest.mark.parametrize(("changes", "reason"), COSTS)
def test_only_a_large_saving_is_taken(changes, reason):
    [found] = searched(**changes)
    assert reason in found.reason if reason else not hasattr(found, "reason")


@pytest.mark.parametrize("name", [NAME, "mine"])
@pytest.mark.quick(1)
def test_a_users_pattern_comes_first_and_under_our_name_replaces_ours(name):
    inputs = head_inputs((6,))
    with registered(heads.loss, lambda: inputs, name=name):
        assert not assert_fuses(heads.loss, *inputs, patterns=[name], atol=1e-6).kernels
        assert_fuses(heads.entropy, *inputs, patterns=[NAME] * (name != NAME), atol=1e-5)
    assert assert_fuses(heads.loss, *inputs, patterns=[NAME], atol=1e-6).kernels
