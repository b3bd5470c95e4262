"""The programs in `programs/` were written from the manual of version 0.1, commit 0f13aac, and use only what it shows.

Each checks its own results. If one fails, the package has broken its users: do not edit the program.
"""

import atexit
import runpy
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize(
    "name",
    ["blocks", "failures", "functions", "patterns", "router", "skeletons", "int8_cache", "language_model"],
)
def test_a_program_still_runs(name):
    runpy.run_path(str(PROGRAMS / f"{name}.py"))


def test_a_template_still_goes_through_inductor():
    runpy.run_path(str(PROGRAMS / "template.py"))


@pytest.mark.usefixtures("calls")
def test_the_command_still_reports_on_a_script(tmp_path, monkeypatch, capsys):
    page, at_exit = tmp_path / "report.html", []
    monkeypatch.setattr(
        sys, "argv", ["fusion_backend", "--html", str(page), str(PROGRAMS / "script.py"), "--width", "16"]
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(atexit, "register", at_exit.append)
    runpy.run_module("fusion_backend", run_name="__main__")
    at_exit[0]()  # prints the report
    output = capsys.readouterr().out
    assert "total 48.0" in output
    assert "einsum" in output
    assert "def einsum" in page.read_text()
