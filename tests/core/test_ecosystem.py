"""The habits of `torch.compile`'s users: logs, regional compiles, threads, the command and the page."""

import atexit
import concurrent.futures
import html.parser
import logging
import runpy
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
import triton
from torch import nn

import fusion_backend
from fusion_backend import UntestedVersionWarning, explain, ops
from fusion_backend._torch import patching
from fusion_backend.testing import assert_accurate, in_float64, interpret, record_launches
from tests.support.mhc.post import layers, post_inputs, post_step
from tests.support.mhc.spellings import TOLERANCE, block, mhc_inputs
from tests.support.patterns import registered, swiglu, two
from tests.support.running import INTERPRET, assert_gradients, compiled

pre_step = block()


def names(report):
    return [match.pattern for match in report.matches]


class Post(nn.Module):
    def forward(self, *inputs):
        return post_step(*inputs)


class Stack(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layers, self.breaks = nn.ModuleList([Post(), Post()]), breaks

    def forward(self, y, x, post, comb):
        for layer in self.layers:
            if self.breaks:  # In a loop, this leaves all of `forward` to Python.
                torch._dynamo.graph_break()
            x = layer(y, x, post, comb)
        return x


def test_matches_misses_and_kernels_are_logged(calls, caplog):
    def function(y, x, post, comb):
        return post_step(y, x, post, comb), post_step(y, x, post.double(), comb)

    with caplog.at_level(logging.DEBUG, "fusion_backend"):
        compiled(function)(*post_inputs(2))
    match, miss = (record.getMessage() for record in caplog.records if record.levelno == logging.INFO)
    assert match.endswith("mhc_post fused")
    assert "mhc_post not fused: it has torch.float64 operands" in miss
    assert "def mhc_post(" in caplog.text


def test_the_profiler_names_the_op(calls):
    function, inputs = compiled(post_step), post_inputs(2)
    function(*inputs)
    with torch.profiler.profile() as profile:
        function(*inputs)
    assert "fusion::mhc_post" in {event.name for event in profile.events()}


def test_layers_compiled_one_by_one_share_their_code(calls):
    model, inputs = Stack(), post_inputs(2)
    expected, oracle = model(*inputs), in_float64(model, *inputs)
    for layer in model.layers:
        layer.compile(backend="fusion", options=INTERPRET)
    with record_launches() as launched:
        assert_accurate(model(*inputs), expected, oracle)
    assert (calls.count("mhc_post"), len(launched)) == (1, 2)


@pytest.mark.parametrize("wrapper", ["method", "function"])
def test_explain_sees_through_an_earlier_compile(wrapper, calls):
    model, inputs = Post(), post_inputs(2)
    if wrapper == "method":
        model.compile(backend="eager")
    else:
        model = torch.compile(model, backend="eager")
    model(*inputs)
    assert names(explain(model, options=INTERPRET)(*inputs)) == ["mhc_post"]


@pytest.mark.parametrize(("breaks", "count"), [(False, 2), (True, 1)])
def test_explain_covers_layers_that_were_compiled_earlier(breaks, count, calls):
    model, inputs = Stack(breaks), post_inputs(2)
    for layer in model.layers:
        layer.compile(backend="fusion", options=INTERPRET)
    model(*inputs)
    report = explain(model, options=INTERPRET)(*inputs)
    assert names(report) == ["mhc_post"] * count
    assert [kernel.name for kernel in report.kernels] == ["mhc_post"]


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_nested_compile_region_is_fused_once(inductor, request):
    if not inductor:
        request.getfixturevalue("calls")
    region = torch.compiler.nested_compile_region(post_step)

    def model(y, x, post, comb, step=region):
        return step(y, step(y, x, post, comb), post, comb)

    inputs = [t.requires_grad_() for t in post_inputs(2, dtype=torch.float32)]
    with record_launches() as launched:
        report = assert_gradients(
            model, *inputs, patterns=["mhc_post"], plain=lambda *args: model(*args, post_step), fullgraph=True
        )
    assert [launch.kernel.name for launch in launched] == ["mhc_post"] * 2 + ["mhc_post_backward"] * 2
    assert report.kernels


def test_two_threads_compile_and_explain_at_once(calls):
    start, limit = threading.Barrier(2), torch._dynamo.config.recompile_limit

    def work(function, inputs):
        start.wait()
        return explain(function, options=INTERPRET)(*inputs), compiled(function)(*inputs)

    jobs = [(post_step, post_inputs(3)), (pre_step, mhc_inputs(3))]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, *zip(*jobs, strict=True)))
    assert torch._dynamo.config.recompile_limit == limit
    assert [names(report) for report, _ in results] == [["mhc_post"], ["mhc_pre"]]
    for (function, inputs), (report, output) in zip(jobs, results, strict=True):
        for actual in (report.output, output):
            assert_accurate(actual, function(*inputs), in_float64(function, *inputs), **TOLERANCE)


SCRIPT = """
import sys, threading, torch
from beside import inputs, post_step

fast = torch.compile(post_step, backend="fusion", options={"fusion.interpret": True})
thread = threading.Thread(target=fast, args=inputs, name="outlives the script")
torch.compile(lambda *args: post_step(*args), backend="fusion")(*inputs)
torch.compile(lambda *args: post_step(*args), backend="eager")(*inputs)
print(__name__, sys.argv[1:])
thread.start()
sys.exit(3)
"""


@pytest.fixture
def command(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fusion_backend", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", [*sys.path])
        with (
            mock.patch("atexit.register", wraps=atexit.register) as register,
            pytest.raises(SystemExit) as stop,
        ):
            runpy.run_module("fusion_backend", run_name="__main__")
        for thread in threading.enumerate():  # What Python does as it exits.
            if thread.name == "outlives the script":
                thread.join()
        for (handler, *_), _ in register.call_args_list:
            if getattr(handler, "__module__", None) == "__main__":
                atexit.unregister(handler)
                handler()
        return stop.value.code

    return run


def test_the_command_reports_on_a_script(command, tmp_path, capsys, calls):
    (tmp_path / "beside.py").write_text("from tests.support.mhc.post import *\ninputs = post_inputs(2)")
    (tmp_path / "script.py").write_text(SCRIPT)
    assert command("--html", tmp_path / "page.html", tmp_path / "script.py", "--", "--html", "-h") == 3
    output = capsys.readouterr().out
    assert output.startswith("__main__ ['--', '--html', '-h']")
    assert (output.count("mhc_post   fused"), output.count("not fused: its tensors are on the cpu")) == (1, 1)
    assert "def mhc_post(" in (tmp_path / "page.html").read_text()


def test_the_command_names_a_missing_script(command, tmp_path, capsys):
    assert command(tmp_path / "absent.py") == 2
    assert "there is no script at" in capsys.readouterr().err


class Page(html.parser.HTMLParser):
    """The tags of a page, and the text of each section."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.sections = set(), [""]
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sections += [""] * (tag == "section")

    def handle_data(self, data):
        self.sections[-1] += data


def test_the_page_has_each_regions_lines_beside_its_kernels(calls):
    report = explain(layers, options=INTERPRET)(*mhc_inputs(2), 1)
    _, post, pre = Page(report.to_html()).sections
    assert "comb.mT @ x.float()" in post
    assert all(
        line in pre for line in ("flat @ w.T", "logits.softmax(-1)", "(pre.unsqueeze(-1) * x).sum(-2)")
    )
    assert "comb.mT" not in pre
    for kernel in report.kernels:
        assert (kernel.source in post, kernel.source in pre) == ("post" in kernel.name, "pre" in kernel.name)


def test_the_page_escapes_all_that_the_user_wrote(calls, tmp_path):
    file = tmp_path / "<b>.py"
    file.write_text("import torch\ndef f(g, u):\n    return torch.nn.functional.silu(g) * u  # <script>\n")
    with registered(swiglu, name="<i>", when=lambda gate, up: "<u> & more"):
        page = Page(explain(runpy.run_path(str(file))["f"], options=INTERPRET)(*two()).to_html())
    assert not page.tags & {"b", "script", "i", "u"}
    assert all(text in page.sections[1] for text in ("<b>.py", "# <script>", "<i>", "<u> & more"))


@pytest.mark.parametrize(
    ("package", "tested"), [(torch, "PyTorch 2.11 and 2.14"), (triton, "Triton 3.6 and 3.8")]
)
def test_an_untested_version_gets_one_warning(package, tested, calls, monkeypatch):
    monkeypatch.setattr(package, "__version__", type(package.__version__)("9.99.0"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (torch.sin, torch.cos):
            torch.compile(function, backend=fusion_backend.backend)(torch.ones(2))
        with interpret():
            ops.mhc_post(*post_inputs(1, hidden=13))
    [ours] = [warning for warning in caught if warning.category is UntestedVersionWarning]
    assert f"tested with {tested}, and this is 9.99.0" in str(ours.message)


def test_a_patch_that_does_not_apply_raises():
    with pytest.raises(AttributeError, match=r"no Graph\.renamed"):
        patching.replace(torch.fx.Graph(), "renamed", None)
    with pytest.raises(ValueError, match="generates no 'triton_meta='"):
        patching.replace_text("meta={}", "triton_meta=", "")
