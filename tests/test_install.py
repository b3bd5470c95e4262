"""The package as a user installs it. Building it needs a package index, so `.ci/run` asks for these by name."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent

USE = """
import importlib.metadata, importlib.util, json, sys, torch

def pre_step(x, w):
    flat = x.flatten(1)
    gates = (flat @ w.T * flat.square().mean(1, keepdim=True).rsqrt()).sigmoid()
    return (gates[:, :, None] * x).sum(1)

x, w = torch.randn(3, 4, 16), torch.randn(4, 64)
assert "fusion_backend" not in sys.modules
fast = torch.compile(pre_step, backend="fusion", options={"fusion.interpret": True})
fast(x, w)
with torch.profiler.profile() as profile:
    torch.testing.assert_close(fast(x, w), pre_step(x, w), rtol=1e-4, atol=1e-5)
print(json.dumps({
    "ops": sorted({event.name for event in profile.events() if event.name.startswith("fusion::")}),
    "file": sys.modules["fusion_backend"].__file__,
    "top": sorted({file.parts[0] for file in importlib.metadata.files("fusion-backend")}),
    "strays": [name for name in ("patterns", "lowerings") if importlib.util.find_spec(name)],
}))
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=environment, text=True)


def checkout(folder):
    """A repository with the working tree's files in one commit."""
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
        run(*git, *step, cwd=folder)
    return folder


def environment(folder):
    """A new one that borrows every installed package but ours, to save installing PyTorch again."""
    venv.create(folder, symlinks=True)
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "fusion_backend" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (own / "borrowed.pth").write_text(str(borrowed))
    return folder / "bin/python", own


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_backend_is_found_by_name_and_fuses(source, tmp_path):
    repository, (python, packages) = checkout(tmp_path / "checkout"), environment(tmp_path / "venv")
    pip, target = [sys.executable, "-m", "pip", "--quiet"], f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", repository, cwd=tmp_path)
        [target] = tmp_path.glob("*.whl")
    run(*pip, "--python", python, "install", "--no-deps", target, cwd=tmp_path)
    shutil.rmtree(repository)
    found = json.loads(run(python, "-I", "-c", USE, cwd=tmp_path).splitlines()[-1])
    assert found["ops"] == ["fusion::mhc_pre"]
    assert Path(found["file"]).is_relative_to(packages)
    assert [name for name in found["top"] if not name.endswith(".dist-info")] == ["fusion_backend"]
    assert not found["strays"]
    source_files, installed = (
        {
            (Path(folder) / name).relative_to(root)
            for folder, _, names in os.walk(root, followlinks=True)
            for name in names
            if not name.endswith(".pyc")
        }
        for root in (ROOT / "fusion_backend", packages / "fusion_backend")
    )
    assert installed == source_files
