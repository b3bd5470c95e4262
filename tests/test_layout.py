"""The packages' layers, read from the source's imports."""

import ast
import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FAMILIES = (
    r"fusion_backend\.(patterns|lowerings)\."
    r"(mhc|attention|einsum|experts|indexer|invariant|linear_log_softmax|projection|recurrence|short_convolution)"
)
PRIVATE = r"torch(\.\w+)*\._[a-zA-Z]|triton\.(?!jit$|language$|testing|tools\.tensor_descriptor|__version__)"

# Source in the folder may not name a module that the expression matches.
FORBIDDEN = [
    ("fusion_backend/ir", r"fusion_backend\.(?!ir\b)"),
    ("fusion_backend/codegen", r"fusion_backend\.(matching|patterns|lowerings|registry)"),
    ("fusion_backend/matching", r"fusion_backend\.(patterns|lowerings)"),
    ("fusion_backend/_torch", FAMILIES),
    ("fusion_backend/_triton", r"fusion_backend\.(?!_triton)"),
    ("lowerings", r"fusion_backend\.(matching|patterns|skeleton|registry)"),
    *((folder, PRIVATE) for folder in ("patterns", "lowerings", "fusion_backend")),
    ("tests", r"tests\.(?!support\b)"),
]


def names(file):
    """What a file imports, and the attributes that it takes of `torch` and `triton`."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and re.fullmatch(
            r"(torch|triton)[\w.]+", name := ast.unparse(node)
        ):
            yield from [name] * (not name.startswith("torch.ops."))


def offenders(files, expression):
    assert files
    return sorted(
        {
            f"{file.relative_to(ROOT)}: {name}"
            for file in files
            for name in names(file)
            if re.match(expression, name)
        }
    )


@pytest.mark.parametrize(("folder", "expression"), FORBIDDEN)
def test_a_layer_keeps_to_those_below_it(folder, expression):
    files = [*(ROOT / folder).rglob("*.py")]
    if expression is PRIVATE:
        files = [file for file in files if file.parent.name not in ("_torch", "_triton")]
    assert not offenders(files, expression)


def test_only_the_public_functions_name_a_family():
    files = [file for file in (ROOT / "fusion_backend").rglob("*.py") if file.name != "ops.py"]
    assert not offenders(
        [file for file in files if not re.search("/(patterns|lowerings)/", str(file))], FAMILIES
    )


def test_the_private_interfaces_are_recognised():
    assert offenders([ROOT / "fusion_backend/_torch/inductor.py"], PRIVATE)
    assert offenders([ROOT / "fusion_backend/_triton/compiling.py"], PRIVATE)


def test_no_class_name_has_two_meanings():
    files = [
        file
        for folder in ("fusion_backend", "patterns", "lowerings")
        for file in (ROOT / folder).rglob("*.py")
    ]
    classes = (node for file in {*map(Path.resolve, files)} for node in ast.parse(file.read_text()).body)
    counts = collections.Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in counts.items() if count > 1]
