"""The report says where Dynamo broke the graph, and what ran uncompiled."""

import inspect

import pytest
import torch

from fusion_backend import explain, listening
from tests.support.running import compiled

pytestmark = pytest.mark.usefixtures("calls")


@torch.compiler.disable
def disabled(x):
    return x + 1


def prints(x):
    print(end="")  # here
    return x.cos()


def branches(x):
    return x.cos() if x.sum() > 0 else x  # here


def calls_disabled(x):
    return disabled(x).cos()  # here


def loops(x):
    for _ in range(2):
        x = x.cos()
        torch._dynamo.graph_break()  # here
    return x


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if '# here' in line)}"


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (prints, "print"),
        (branches, "Data-dependent"),
        (calls_disabled, "disable"),
        (loops, "loops ran uncompiled"),
    ],
)
def test_a_break_is_reported_once_with_its_line_and_reason(function, words):
    def model(x):
        return function(x.sin()) * 2

    compiled(model)(torch.ones(3))  # Dynamo remembers what it gave up on.
    for _ in range(2):
        report = explain(model)(torch.ones(3))
        [found] = report.breaks
        assert found.source == line_of(function)
        assert words in found.reason
    for text in (str(report), report.to_html()):
        assert "Nothing to fuse" not in text
        assert found.source.rpartition("/")[2] in text


def test_a_model_that_dynamo_never_compiles():
    with torch._dynamo.config.patch(disable=True):
        [found] = explain(branches)(torch.ones(3)).breaks
    assert "ran uncompiled" in found.reason


def test_the_recompile_limit():
    function = compiled(lambda x, name: x.cos() * len(name))
    with torch._dynamo.config.patch(recompile_limit=1), listening.collecting() as report:
        for name in ("a", "bc"):
            function(torch.ones(3), name)
    assert ["ran uncompiled" in found.reason for found in report.breaks] == [True]


def test_a_whole_graph_and_other_backends_have_none():
    assert str(explain(lambda x: x.cos())(torch.ones(3))) == "Nothing to fuse."
    with listening.collecting() as report:
        torch.compile(prints, backend="eager")(torch.ones(3))
    assert not report.breaks
