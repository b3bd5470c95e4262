"""Unedited `transformers` models."""

import pytest
import torch

from fusion_backend import explain, hf
from fusion_backend.testing import assert_accurate, record_launches
from tests.support.heads import NAME, in_blocks, in_slabs, pick
from tests.support.running import INTERPRET

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("calls")]
SIZES = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1,
    "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 45, "use_cache": False,
}  # fmt: skip


def loss(model, ids):
    return model(ids, labels=ids.masked_fill(ids < 9, -100)).loss


def loss_beside_logits(model, ids):
    output = model(ids, labels=ids)
    return output.loss, output.logits


def log_probs(model, ids):
    return pick((model(ids).logits[:, :-1].float() / 0.7).log_softmax(-1), ids[:, 1:])


@pytest.mark.parametrize("kind", ["Qwen3", "Gemma2"])  # Gemma 2 has a soft cap and a tied weight.
@pytest.mark.parametrize("function", [loss, loss_beside_logits, log_probs])
def test_a_training_step(kind, function):
    import transformers

    config = getattr(transformers, f"{kind}Config")(**SIZES)
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(45, (2, 6))

    def with_gradients(results):
        first = results[0] if isinstance(results, tuple) else results
        return results, torch.autograd.grad(first.sum(), [*model.parameters()])

    with in_slabs():
        report = explain(function, options=INTERPRET | {"fusion.disable": ["attention"]})(model, ids)
        actual = with_gradients(report.output)
    assert [match.pattern for match in report.matches] == [NAME]
    stores_logits = "logit_summaries" in {kernel.name for kernel in report.kernels}
    assert stores_logits == (function is loss_beside_logits)
    expected = with_gradients(function(model, ids))
    assert_accurate(actual, expected, with_gradients(function(model.double(), ids)), rtol=1e-4, atol=1e-6)


def test_peft_with_an_adapter_on_the_head():
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**SIZES))
    config = peft.LoraConfig(r=4, target_modules=["up_proj", "lm_head"], init_lora_weights=False)
    model, ids = peft.get_peft_model(model, config).train(), torch.randint(45, (2, 6))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step():
        loss = model(input_ids=ids, labels=ids, num_items_in_batch=torch.tensor(17)).loss
        return loss, torch.autograd.grad(loss, trained)

    expected = step()
    hf.compile(model, return_logits=False, options=INTERPRET | {"fusion.disable": ["attention"]})
    with in_blocks(), record_launches() as launched:
        torch.testing.assert_close(step(), expected)
    assert "logit_gradients" in {launch.kernel.name for launch in launched}
