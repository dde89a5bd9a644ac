"""Imports point down the layout, and each outside dependency stays where it belongs."""

import ast
import re
import subprocess
import sys

import pytest

from tests.models import ROOT

PACKAGE = ROOT / "minbert_fast"
# From the top. A part may import those in later lines.
LAYOUT = [
    ("__init__", "__main__", "extend", "tasks"),
    ("cli", "api"),
    ("bench",),
    ("training",),
    ("report",),
    ("inference",),
    ("settings",),
    ("course",),
    ("kinds",),
    ("model",),
    ("encoder",),
    ("families",),
    ("data",),
    ("optim",),
    ("ops",),
    ("process", "progress", "storing"),
    ("errors",),
]
LEVELS = {part: level for level, parts in enumerate(LAYOUT) for part in parts}
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
ONLY_FOR_OLD_PICKLES = "data/labels.py"


def imported(source):
    """Also inside functions, and for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = []
    for name in SOURCES.keys() - {ONLY_FOR_OLD_PICKLES}:
        own = name.removesuffix(".py").partition("/")[0]
        for package, *path in (each.split(".") for each in imported(SOURCES[name])):
            part = path[0] if package == "minbert_fast" and path else own
            if part != own and LEVELS[part] <= LEVELS[own]:
                upward.append(f"{name} imports {'.'.join(path)}")
    assert upward == []


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"import deepspeed|from deepspeed", ("training/engines/deepspeed/internals.py", "bench/")),
        (r"engines\.deepspeed", ("training/engines/", "bench/")),
        (r"\btorch(\.[a-z]\w*)*\._(?!_|foreach_)", ("ops/torch_internals.py",)),
        (r"tune_memory|keep_freed_memory|set_num_threads", ("process.py", "cli/", "bench/")),
        (r"signal\.signal\(", ("cli/", "training/stopping.py")),
        (r"are_classes", ("kinds/one_label/",)),
        (r"\.encoder\.layer\b|hidden_dropout_prob|\.word_embeddings", ("families/", "bench/")),
    ],
)
def test_it_is_known_in_one_place(pattern, homes):
    found = [name for name, source in SOURCES.items() if re.search(pattern, source)]
    assert found and [name for name in found if not name.startswith(homes)] == []


def test_inspect_needs_no_heavy_library():
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, matplotlib=None); "
        "from minbert_fast.cli import app; app()"
    )
    file = PACKAGE / "course" / "sample" / "sts-dev.csv"
    assert b"score" in subprocess.check_output([sys.executable, "-c", program, "inspect", file])
