"""A second process starts from the first one's cache artifacts, with its logs on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SERVER = """
import json, sys, torch, triton, fusion_backend
from pathlib import Path
from torch._dynamo.utils import counters
from tests.support.mhc.post import post_inputs, post_step

assembled = []
triton.knobs.compilation.listener = lambda *, cache_hit, **_: cache_hit or assembled.append(1)
device, artifacts = sys.argv[1], Path("artifacts")
if artifacts.exists():
    torch.compiler.load_cache_artifacts(artifacts.read_bytes())
torch.manual_seed(0)
x, *rest = (t.to(device) for t in post_inputs(3, dtype=torch.float32))
fast = torch.compile(post_step, backend=fusion_backend.backend, options={"fusion.interpret": True})
with torch.no_grad():
    served = fast(x, *rest)
fast(x.requires_grad_(), *rest).backward(served)
if not artifacts.exists():
    artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
print(json.dumps({
    "traced": counters["aot_autograd"]["autograd_cache_miss"] + counters["aot_autograd"]["autograd_cache_bypass"],
    "lowered": counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_bypass"],
    "assembled": len(assembled),
    "results": [served.sum().item(), x.grad.sum().item()],
}))
"""


@pytest.mark.slow
def test_saved_cache_artifacts_leave_nothing_to_compile(tmp_path, device):
    def serve(name, **variables):
        environment = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / name),
            "TRITON_CACHE_DIR": str(tmp_path / name / "triton"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # so that the script sees Triton compile
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        command = [sys.executable, "-c", SERVER, device]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1]), done.stderr

    (first, quiet), (second, logs) = serve("first"), serve("second", TORCH_LOGS="fusion_backend")
    assert (first["traced"], first["lowered"]) == (2, 3)
    assert bool(first["assembled"]) == (device == "cuda")
    assert (second["traced"], second["lowered"], second["assembled"]) == (0, 0, 0)
    assert second["results"] == first["results"]
    assert (quiet.count("mhc_post fused"), logs.count("mhc_post fused")) == (0, 2)
