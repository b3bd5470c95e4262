"""`hf.compile` under trainers: `return_logits`, adapters and gradient checkpointing."""

import copy
import pickle

import peft
import pytest
import torch

from fusion_backend import hf, listening
from tests.support.hf import qwen3
from tests.support.running import INTERPRET

pytestmark = pytest.mark.filterwarnings("error:.*not batch invariant")
IDS = torch.tensor([[3, 9, 4, 1, 7], [5, 2, 8, 8, 6]])
HEAD_ALONE = INTERPRET | {"fusion.disable": ["attention", "einsum"]}


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))


def step(model, **kwargs):
    """The output, and the gradients by name."""
    model.zero_grad()
    output = model.train()(IDS, labels=IDS, use_cache=False, **kwargs)
    output[0].backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_step(actual, expected):
    torch.testing.assert_close((actual[0][0], actual[1]), (expected[0][0], expected[1]), rtol=1e-4, atol=1e-5)


def test_without_logits_the_head_fuses_whole(runs):
    model = qwen3()
    expected = step(copy.deepcopy(model))
    with listening.collecting() as report:
        actual = step(hf.compile(model, return_logits=False, options=HEAD_ALONE))
    assert_same_step(actual, expected)
    assert actual[0].logits is None
    assert [*actual[0].keys()] == ["loss"]
    assert [match.pattern for match in report.matches] == ["linear_log_softmax"]
    assert not report.breaks


def test_only_a_training_call_with_labels_loses_its_logits():
    model = hf.compile(qwen3(), return_logits=False, disable=True)
    assert model.train()(IDS).logits is not None
    assert model.eval()(IDS, labels=IDS).logits is not None
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.eval()(IDS, labels=IDS).logits is not None
        assert step(twin)[0].logits is None
    loss, logits, hidden = step(model, return_dict=False, output_hidden_states=True)[0]
    assert (loss.dim(), logits, len(hidden)) == (0, None, 2)
    assert step(hf.compile(model, disable=True))[0].logits is not None


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "order", ["compile wrap checkpoint", "wrap checkpoint compile", "checkpoint wrap compile"]
)
@pytest.mark.quick(1)
def test_lora_with_gradient_checkpointing_is_one_graph(order, reentrant, runs):
    def prepared(compile):
        torch.manual_seed(0)
        model = qwen3()
        for action in order.split():
            if action == "checkpoint":
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            else:
                model = with_lora(model) if action == "wrap" else compile(model)
        return model

    with listening.collecting() as report:
        actual = step(prepared(hf.compile))
    assert_same_step(actual, step(prepared(lambda model: model)))
    assert not report.breaks
    assert len(runs) == 1


@pytest.mark.slow
def test_reentrant_checkpoints_keep_their_gradients_after_a_graph_break(runs):
    model = with_lora(qwen3())
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.get_decoder().layers[0].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    expected = step(model)
    assert_same_step(step(hf.compile(model)), expected)


def test_the_input_hooks_can_still_be_removed():
    model = hf.compile(qwen3().requires_grad_(False))
    model.enable_input_require_grads()
    assert model.get_input_embeddings()(IDS).requires_grad
    model.disable_input_require_grads()
    assert not model.get_input_embeddings()(IDS).requires_grad


@torch.no_grad()
def test_adapters_are_disabled_merged_and_saved(runs, tmp_path):
    def logits(model):
        return model.eval()(IDS, use_cache=False).logits

    base = qwen3()
    plain, model = logits(base), with_lora(copy.deepcopy(base))
    adapted = logits(model)
    assert not torch.allclose(plain, adapted, atol=1e-3)
    assert hf.compile(model) is model
    torch.testing.assert_close(logits(model), adapted)
    with model.disable_adapter():
        torch.testing.assert_close(logits(model), plain)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), adapted)
    torch.testing.assert_close(logits(model.merge_and_unload()), adapted)
    assert len(runs) == 3


def test_a_head_outside_the_compiled_code_warns():
    model = hf.compile(qwen3(), options={"fusion.batch_invariant": True})
    with pytest.raises(UserWarning, match="called without its head"):
        model.model(IDS)
