"""Trainer and TRL on a compiled model. CI runs these though they are slow."""

import contextlib
import runpy

import pytest
import torch
import transformers

from fusion_backend import hf, listening, ops
from fusion_backend.testing import interpret
from tests.support.docs import examples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*not batch invariant")]
FUSED = (
    {"attention"} if torch.cuda.is_available() else {"attention", "linear_log_softmax"}
)  # A GPU leaves so small a head.


def run_example(containing, folder, **names):
    """Runs the manual's example that has these words, and returns its names."""
    [code] = [code for code in examples("training.md", "python") if containing in code]
    (script := folder / "example.py").write_text(code)
    return runpy.run_path(str(script), {"torch": torch, "hf": hf, "Trainer": transformers.Trainer} | names)


@pytest.fixture
def kernels(device, left, monkeypatch):
    """The report on what runs, with the kernels interpreted on a CPU."""
    from fusion_backend import options

    split = options.split
    monkeypatch.setattr(
        options, "split", lambda given, *rest: split({"fusion.interpret": True, **given}, *rest)
    )
    with interpret() if device == "cpu" else contextlib.nullcontext(), listening.collecting() as report:
        yield report


def patterns(report):
    assert not report.breaks, report
    return {match.pattern for match in report.matches}


@pytest.mark.parametrize("example", ["import Trainer", "get_peft_model"])
def test_the_examples_with_trainer(example, kernels, tmp_path):
    from tests.support import trainers

    args = transformers.TrainingArguments(**trainers.settings(tmp_path))
    run_example(example, tmp_path, model=trainers.policy(), args=args, dataset=trainers.tokens())
    assert patterns(kernels) >= FUSED


def test_lora_has_eagers_losses_and_resumes(kernels, tmp_path):
    import peft

    from tests.support import trainers

    def losses(compile, resume=None):
        model = compile(peft.get_peft_model(trainers.policy(), peft.LoraConfig(r=4)))
        own = {"max_steps": 20, "gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 18}
        args = transformers.TrainingArguments(**trainers.settings(tmp_path, **own))
        trainer = transformers.Trainer(model, args, train_dataset=trainers.tokens())
        trainer.train(resume)
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

    def compile(model):
        return hf.compile(model, return_logits=False)

    expected = losses(lambda model: model)
    assert len(expected) == 20
    torch.testing.assert_close(losses(compile), expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(losses(compile, resume=True), expected, rtol=1e-4, atol=0)
    assert patterns(kernels) >= FUSED


def test_the_example_with_sft(kernels, tmp_path):
    import trl

    from tests.support import trainers

    policy, args = trainers.policy(), trl.SFTConfig(**trainers.settings(tmp_path))
    before = policy.model.norm.weight.detach().clone()
    names = {"texts": trainers.sentences("text"), "tokenizer": trainers.tokenizer()}
    run_example("SFTTrainer", tmp_path, policy=policy, sft_args=args, **names)
    assert "attention" in patterns(kernels)
    assert not torch.equal(policy.model.norm.weight.cpu(), before)


def test_the_example_with_grpo_scores_with_the_samplers_bits(kernels, tmp_path, monkeypatch):
    import trl

    from tests.support import trainers

    policy, sampled, scored = trainers.policy(), [], []
    generate, log_softmax = policy.generate, ops.log_softmax

    def sampling(**kwargs):
        output = generate(**kwargs, output_logits=True, return_dict_in_generate=True)
        sampled.append(log_softmax(torch.stack(output.logits, 1), -1))
        return output.sequences

    policy.generate = sampling
    monkeypatch.setattr(ops, "log_softmax", lambda *args: (scored.append(log_softmax(*args)), scored[-1])[1])
    own = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 3, "max_steps": 2}
    # TRL scores prompts and completions with more padding than it samples with. On a GPU it does so by default.
    own |= {"pad_to_multiple_of": 8, "generation_kwargs": {"min_new_tokens": 3}}
    args = trl.GRPOConfig(**trainers.settings(tmp_path, **own))
    names = {"prompts": trainers.sentences("prompt"), "tokenizer": trainers.tokenizer()}
    run_example("GRPOTrainer", tmp_path, policy=policy, grpo_args=args, reward=trainers.odd_tokens, **names)
    assert not kernels.breaks, kernels
    assert len(sampled) == len(scored) == 2
    for pair in zip(sampled, scored, strict=True):  # The trainer shuffles the rows.
        assert sorted(pair[0].tolist()) == sorted(pair[1][:, :3].tolist())
