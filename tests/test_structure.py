"""Imports point one way, those inside functions too, and only the registry knows methods by their names."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

from oscar_kv import methods

SOURCE = Path(__file__).parents[1] / "src"
# A package may import those on its own line and above.
ORDER = [
    "errors defaults files printing methods tensor_file threads",
    "codec",
    "profile texts",
    "attention",
    "models",
    "cache",
    "calibration",
    "resolve",
    "serving",
    "engines",
    "cli",
    "oscar_eval",
    "__main__ __init__",  # the top-level one loads its names on first use, so nothing inside may go through it
]
RANKS = {package: rank for rank, line in enumerate(ORDER) for package in line.split()}

FILES = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in sorted(SOURCE.rglob("*.py"))}
TREES = {name.removesuffix(".__init__"): ast.parse(path.read_text()) for name, path in FILES.items()}


def running(node):
    """All nodes but those that only a type checker reads."""
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from running(child)


def imported(module):
    home = module if f"{module}.__init__" in FILES else module.rpartition(".")[0]
    for node in running(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), home)
            names = [f"{base}.{alias.name}" for alias in node.names if alias.name != "__version__"]  # it loads nothing
            yield from (name if name in TREES else base for name in names)


@pytest.fixture(scope="module")
def imports():
    return {(module, other) for module in TREES for other in imported(module) if other.startswith("oscar_")}


def package(module):
    top, inner, *_ = f"{module}.__init__".split(".")
    return inner if top == "oscar_kv" else top


def circle(edges):
    sorter = graphlib.TopologicalSorter()
    for module, other in sorted(edges):
        sorter.add(other, module)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_every_import_names_a_module_that_exists(imports):
    assert {(module, other) for module, other in imports if other not in TREES} == set()


def test_packages_import_in_one_direction(imports):
    assert {package(module) for module in TREES} <= RANKS.keys()
    upward = {(module, other) for module, other in imports if RANKS[package(other)] > RANKS[package(module)]}
    assert upward == set()
    between = {(package(module), package(other)) for module, other in imports - upward}
    assert circle((ours, theirs) for ours, theirs in between if ours != theirs) is None


def test_no_modules_import_each_other_in_a_circle(imports):
    assert circle(imports) is None


def test_what_servers_share_never_imports_sglang():
    below = [module for module in TREES if RANKS[package(module)] < RANKS["engines"]]
    assert [module for module in below if any(other.split(".")[0] == "sglang" for other in imported(module))] == []


def test_only_the_command_line_names_oscar_eval(imports):
    """So no import of a server reaches it, not even one inside a function or by a name in a string."""
    cache = [module for module in TREES if package(module) != "oscar_eval"]
    assert {(module, other) for module, other in imports if module in cache and package(other) == "oscar_eval"} == set()
    assert [module for module in cache if "oscar_eval" in ast.unparse(TREES[module])] == ["oscar_kv.cli"]


def test_no_method_is_told_by_its_name():
    def compares_a_name(node):
        names = [part for part in ast.walk(node) if isinstance(part, ast.Constant) and part.value in methods.ALL]
        return names and "method" in ast.unparse(node)

    comparisons = [(name, node) for name, tree in TREES.items() for node in ast.walk(tree) if type(node) is ast.Compare]
    assert {name for name, node in comparisons if compares_a_name(node)} == set()
