"""Imports, once, what every worker of the benchmark needs. The workers are forked from the process that imports this.

A process that has started CUDA cannot be forked, so nothing here may start it.
"""

import importlib
import os

from tools.cases import all_cases
from tools.routes import hidden

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Otherwise `torch.cuda.is_available` starts CUDA.

with hidden("torchao"):  # `transformers` would import it, and it starts CUDA.
    for module in ("torch._inductor.compile_fx", "tools.measure", "fusion_backend.hf"):
        importlib.import_module(module)
    all_cases()
