"""The manual's examples run."""

import contextlib
import re
import runpy
import shlex
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fusion_backend
from fusion_backend import listening
from fusion_backend.testing import interpret
from tests.support import moe
from tests.support.attention.caches import assert_attends, decode_inputs
from tests.support.docs import PAGES, ROOT, examples
from tests.support.heads import head_inputs
from tests.support.mhc.module import Model
from tests.support.mhc.post import post_inputs
from tests.support.ranks import mesh
from tests.support.running import left_to_inductor

SCENES = {}
RUN_APART = ("distributed.md", "training.md")  # on several processes, and in `tests/hf/test_trainers.py`
MAKE_THEIR_TENSORS = ("options.md", "patterns.md", "skeletons.md")  # They get the GPU as the default device.


def scene(page):
    """Registers a generator that takes a device, and yields the names that a page's examples take for granted.

    It is sent the names that they leave, calls what they only define, and yields the patterns that must have fused.
    """
    return lambda function: SCENES.setdefault(page, function)


def randn(device, **shapes):
    return {name: torch.randn(shape, device=device) for name, shape in shapes.items()}


def llama(device):
    from tests.support.attention.llama import llama  # Here, so that the ranks need not import transformers.

    return llama(device)


@scene("README.md")
def readme(device):
    names = yield {"model": llama(device), "function": Model().layers[0].to(device).requires_grad_(False)}
    names["fast"](torch.randn(2, 4, 8, device=device))
    yield {"mhc_pre", "mhc_post"}


@scene("attention.md")
def attention(device):
    q, k, v, ks, vs, used = tensors = decode_inputs((9, 3), 16, device=device)
    names = yield dict(zip(("q", "k", "v", "ks", "vs", "used"), tensors, strict=True))
    assert_attends(names["out"], *tensors)
    heads_first = [t.transpose(1, 2) for t in (k, v, ks[..., None], vs[..., None])]
    assert names["decode"](q[:, :, None], *heads_first, used).isfinite().all()
    inputs = *torch.randn(3, 1, 2, 20, 16, device=device), torch.randn(2, device=device)
    assert names["attend"](*inputs).isfinite().all()
    yield {"quantized_attention", "attention"}


@scene("quantisation.md")
def quantisation(device):
    names = yield {}
    x, scales = torch.randn(2, 64, device=device), torch.rand(8, 2, device=device)
    packed = torch.randint(256, (8, 32), dtype=torch.uint8, device=device)
    expected = x @ names["decoded"](packed, scales).T
    torch.testing.assert_close(names["linear"](x, packed, scales), expected)
    yield {"einsum"}


@scene("short-convolutions.md")
def short_convolutions(device):
    conv = torch.nn.Conv1d(16, 16, 4, padding=3, groups=16, device=device)
    yield randn(device, x=(2, 5, 16)) | {"conv": conv}
    yield {"short_convolution"}


@scene("indexers.md")
def indexers(device):
    mask = torch.rand(5, 12, device=device) < 0.8
    yield randn(device, q=(5, 4, 16), k=(12, 16), weights=(5, 4)) | {"mask": mask}
    yield {"indexer"}


@scene("experts.md")
def experts(device):
    yield dict(zip(("x", "up", "down", "weights", "ids"), moe.inputs(device=device), strict=True))
    yield {"experts"}


@scene("projections.md")
def projections(device):
    yield randn(device, x=(1, 64), gain=(64,), gate=(160, 64), up=(160, 64))
    yield {"projection"}


@scene("transformers.md")
def transformers(device):
    count = 1 if device == "cpu" else 5  # On a GPU, enough for a CUDA graph to be recorded and replayed.
    ids = torch.tensor([[0, 1]], device=device)
    inputs = {"input_ids": ids, "attention_mask": ids, "max_new_tokens": count}
    names = yield {"model": llama(device), "inputs": inputs}
    assert names["cache"].get_seq_length() == 1 + count
    yield {"quantized_attention"}


class Language(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(8, 16), torch.nn.Linear(16, 8))

    def forward(self, ids):
        self.logits = self.layers(ids)
        return self


@scene("batch-invariance.md")
def batch_invariance(device):
    model, ids = Language().to(device).requires_grad_(False), torch.randint(8, (2, 3), device=device)
    yield {"language_model": llama(device), "model": model, "ids": ids}
    yield set()


@scene("einsum.md")
def einsum(device):
    d = torch.zeros(4, 5, device=device)
    names = yield randn(device, a=(3, 4, 16), b=(3, 5, 16), x=(3, 2, 16), w=(2, 5, 16)) | {"d": d}
    left = names["accumulate"](names["a"], names["b"], -d)
    torch.testing.assert_close(left, torch.zeros_like(d), atol=1e-4, rtol=0)
    yield {"einsum"}


@scene("log-probabilities.md")
def log_probabilities(device):
    names = yield {}
    sizes = ((2, 4096), 64, 151936, torch.bfloat16) if device == "cuda" else ()  # A GPU leaves a small head.
    assert (names["score"](*head_inputs(*sizes, device=device))[1] > 0).all()
    yield {"linear_log_softmax"}


@scene("recurrences.md")
def recurrences(device):
    names = yield {}
    decay, beta = torch.rand(2, 2, 7, 3, device=device)
    args = *torch.randn(3, 2, 7, 3, 16, device=device), -decay, beta
    torch.testing.assert_close(names["fast"](*args), names["gated_delta_rule"](*args), atol=1e-4, rtol=1e-4)
    yield {"recurrence"}


@scene("skeletons.md")
def skeletons(_):
    yield {}
    yield {"gated_mlp", "router"}


@scene("distributed.md")
def distributed(_):
    y, x, post, comb = post_inputs(4, hidden=8, dtype=torch.float32)
    tools = {f.__name__: f for f in (DistributedDataParallel, distribute_tensor, Shard)}
    tools["fully_shard"] = lambda module: fully_shard(module, mesh=mesh())
    given = {"model": Model(), "layers": Model().layers, "mesh": mesh()}
    names = yield tools | given | {"y": y, "x": x, "post": post, "comb": comb}
    assert names["streams"].placements == (Shard(0),)
    yield {"mhc_post"}


def run_page(page, folder, device="cpu"):
    """Runs a page's examples in order, as one session. Small blocks fuse too, and a CPU interprets the kernels."""
    story = SCENES[page](device) if page in SCENES else None
    names = {"torch": torch, "F": F, "fusion_backend": fusion_backend, "warnings": warnings} if story else {}
    names |= next(story) if story else {}
    split = fusion_backend.options.split
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(),
        listening.collecting() as report,
        contextlib.ExitStack() as surroundings,
    ):
        if device == "cpu":
            surroundings.enter_context(left_to_inductor(run_eagerly=True))
            surroundings.enter_context(interpret())
        elif page in MAKE_THEIR_TENSORS:
            surroundings.enter_context(torch.device(device))
        patch.setattr(
            "fusion_backend.options.split", lambda o, *a: split({"fusion.interpret": True, **o}, *a)
        )
        for at, code in enumerate(examples(page, "python")):
            script = folder / f"example{at}.py"
            script.write_text(code)
            left = runpy.run_path(str(script), names)
            names = left if story else {}  # Without a scene, each example stands alone.
        expected = story.send(names) if story else set()
    assert expected <= {match.pattern for match in report.matches}, report


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python") and p not in RUN_APART])
def test_the_python_examples(page, device, tmp_path):
    run_page(page, tmp_path, device)


def on_each_rank(page, folder):
    (own := folder / str(torch.distributed.get_rank())).mkdir()
    run_page(page, own)


def test_the_examples_for_several_processes(ranks, tmp_path):
    ranks.run(on_each_rank, "distributed.md", tmp_path)


COMMANDS = [
    words
    for page in PAGES
    for block in examples(page, "sh")
    for line in block.replace("\\\n", " ").splitlines()
    if (words := shlex.split(line, comments=True))
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_names_a_target_or_flags_that_exist(words, monkeypatch, capsys):
    """Running one takes a GPU, or this whole suite."""
    if words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        return
    assert words[:2] == ["python", "-m"]
    monkeypatch.setattr(sys, "argv", [words[2], "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module(words[2], run_name="__main__")
    script = next((at for at, word in enumerate(words) if word.endswith(".py")), None)
    flags = {word.partition("=")[0] for word in words[3:script] if word.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"


def test_the_demo(capsys):
    runpy.run_module("tools.demo", run_name="__main__")
    output = capsys.readouterr().out
    assert "mhc_pre    fused" in output
    assert float(re.search(r"comb .* from eager (\S+),", output)[1]) < 1e-5
