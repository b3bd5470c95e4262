"""The manual's examples run."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page}:{at}": code
    for page in ("mhc", "options", "patterns")
    for at, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, calls):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    assert runpy.run_path(str(script))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_demo(capsys):
    runpy.run_module("tools.demo", run_name="__main__")
    output = capsys.readouterr().out
    assert "mhc_pre    fused" in output
    assert float(re.search(r"comb .* from eager (\S+),", output)[1]) < 1e-5
