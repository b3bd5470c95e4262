"""The programs in `programs/` were written for the released interface, that of commit 314e634.

Each checks its own results. If one fails, the package has broken its users: do not edit the program.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize("name", ["blocks", "failures", "functions", "search", "int8_cache"])
def test_a_program_still_runs(name):
    runpy.run_path(str(PROGRAMS / f"{name}.py"))


def test_a_template_still_goes_through_inductor():
    runpy.run_path(str(PROGRAMS / "template.py"))


def test_the_command_still_reports_on_a_script(tmp_path):
    page = tmp_path / "report.html"
    command = [
        sys.executable,
        "-m",
        "fusion_backend",
        "--html",
        page,
        PROGRAMS / "script.py",
        "--width",
        "16",
    ]
    environment = os.environ | {
        "TORCHINDUCTOR_VEC_ISA_OK": "1"
    }  # Probing the CPU would take longer than the rest.
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
    assert "total 48.0" in output
    assert "einsum" in output
    assert "def einsum" in page.read_text()
