"""The names that `mapvl` exports, and the direction of imports between its packages."""

import ast
import subprocess
import sys

import pytest

import mapvl
from tests.helpers import ROOT

# For each source directory, the subpackages of `mapvl` that it may import by their absolute name.
ALLOWED_IMPORTS = {
    "modeling": set(),
    "processing": set(),
    "hub_cards": {"hub_cards"},
    "training": {"training", "hub_cards", "modeling", "processing"},
}


def list_imported_names(path):
    """Returns the dotted name of everything that a file imports, at any depth. A relative name keeps its dots."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += ["." * node.level + ".".join(filter(None, (node.module, alias.name))) for alias in node.names]
    return names


@pytest.mark.parametrize("directory", ALLOWED_IMPORTS)
def test_imports_point_from_mapvl_through_training_to_the_saved_code(directory):
    imports = [(path, name) for path in (ROOT / directory).rglob("*.py") for name in list_imported_names(path)]
    assert imports
    violations = []
    for path, name in imports:
        package, subpackage, *_ = *name.split("."), ""
        is_other_package = package == "mapvl" and subpackage not in ALLOWED_IMPORTS[directory]
        if is_other_package or name.startswith("..") or package in ("benchmarks", "tests", *ALLOWED_IMPORTS):
            violations.append(f"{path.relative_to(ROOT)}: {name}")
    assert violations == []


def test_importing_the_processors_registers_the_models():
    """Otherwise a format 1 checkpoint runs its own pipelines, which call methods that the processors do not have."""
    code = "import mapvl.processing, transformers; print(type(transformers.AutoConfig.for_model('map')).__module__)"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert process.stdout.strip() == "mapvl.modeling.configuration_map"


def test_each_exported_name_resolves_and_other_names_raise_attribute_error():
    for name in set(mapvl.__all__) - {"__version__"}:
        assert getattr(mapvl, name).__name__ == name
        assert name in dir(mapvl)
    assert not hasattr(mapvl, "ImageIndexes")


@pytest.mark.parametrize(("option", "expected"), [("--help", "search"), ("--version", f"mapvl {mapvl.__version__}")])
def test_help_and_version_do_not_import_torch(option, expected):
    code = "import sys; sys.modules['torch'] = None; import mapvl.__main__"
    process = subprocess.run([sys.executable, "-c", code, option], cwd=ROOT, capture_output=True, text=True, check=True)
    assert expected in process.stdout
