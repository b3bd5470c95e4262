"""`generate` against a training pass, for two layers of each model at its real width."""

import random

import pytest
import torch

from examples.on_policy import sample, score
from fusion_backend import hf, ops
from tests.support.hf import score_packed
from tools.cases.invariant import INVARIANT, llama
from tools.cases.models import model

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*not batch invariant")]
NAMES = ["llama", "qwen3", "qwen3-moe", "gpt-oss"]


def invariant(name, **settings):
    own = llama(num_hidden_layers=2, vocab_size=32000) if name == "llama" else model(name, use_cache=True)
    own.generation_config.pad_token_id = 0
    return hf.compile(own.requires_grad_(), options=INVARIANT, **settings)


def assert_on_policy(model, lengths, count, scoring):
    prompts = [torch.randint(1, 8192, (length,), device="cuda") for length in lengths]
    answers, logits = sample(model, prompts, count)
    sampled, trained = (ops.log_softmax(own, -1) for own in (logits, scoring(model, prompts, answers)))
    assert trained.requires_grad
    assert torch.equal(sampled, trained), f"{(sampled != trained).any(-1)} differ, for the lengths {lengths}"


@pytest.mark.parametrize("name", NAMES)
def test_sampling_equals_packed_training(name):
    assert_on_policy(invariant(name), (700, 3, 131, 250), 12, score_packed)


@pytest.mark.parametrize("name", NAMES)
def test_sampling_equals_right_padded_training_and_new_sizes_compile_nothing(name):
    model, draw = invariant(name, dynamic=True), random.Random(0)
    assert_on_policy(model, (700, 3, 131, 250, 17), 12, score)
    assert_on_policy(model, (20, 3, 9), 4, score)  # shorter than a sliding window
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(20):
            longest = draw.choice([30, 200, 1100])
            lengths = [draw.randint(2, longest) for _ in range(draw.randint(2, 9))]
            assert_on_policy(model, lengths, draw.randint(2, 8), score)
