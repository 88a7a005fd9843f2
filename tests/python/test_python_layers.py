"""The Python package's layers: each imports only those below it, and only the CLI prints."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "python" / "shoestring"

# For each package, its parts from the bottom up. A part may import those in earlier rows. Parts in
# one row may not import each other. "*" stands for the modules that are not named, which may.
LAYERS = {
    "shoestring": [
        ["*"],
        ["_store"],
        ["_publisher", "_update"],
        ["_subscriber"],
        ["_checkpoint"],
        ["__init__"],
        ["_demo", "fl4health", "placement", "recompute", "summable"],
        ["_cli", "flower", "hivemind", "torch"],
        ["accelerate", "lightning", "transformers"],
        ["__main__"],
    ],
    "shoestring._checkpoint": [
        ["errors", "report"],
        ["files"],
        ["containers"],
        ["model"],
        ["base"],
        ["writing"],
        ["packet"],
        ["packing", "unpacking"],
        ["averaging", "mirror"],
        ["__init__"],
    ],
    "shoestring._store": [
        ["files"],
        ["layout"],
        ["downloads"],
        ["replicas", "shelf"],
        ["follower", "writer"],
        ["__init__"],
    ],
    "shoestring._cli": [["*"], ["compare", "demo", "place", "plan"], ["commands"], ["main"]],
    "shoestring.flower": [
        ["_wire"],
        ["_client", "_server"],
        ["_legacy"],
        ["_compressed"],
        ["__init__"],
    ],
    "shoestring.flower._server": [["*"], ["message_api"]],
    "shoestring.torch": [["*"], ["_memory", "_sync"], ["_shampoo"], ["_attached"], ["__init__"]],
    "shoestring.torch._sync": [["*"], ["ddp", "diloco", "overlapped"]],
    "shoestring.torch._memory": [
        ["tensors"],
        ["saved_tensors", "stages", "state"],
        ["*", "head"],
        ["recomputing"],
        ["measuring"],
        ["plans"],
        ["plan_cache", "predicting"],
        ["fit"],
    ],
    "shoestring.torch._memory.state": [
        ["bytecode", "randomness", "signals"],
        ["variables"],
        ["constants", "objects"],
        ["code_scan", "copying", "modules", "reachable"],
        ["writers"],
        ["snapshot", "swapping"],
    ],
}
FRAMEWORKS = {
    *("accelerate", "fl4health", "flwr", "fsspec", "hivemind", "jax", "lightning", "matplotlib"),
    *("torch", "transformers"),
}
TERMINAL_LIBRARIES = {"click", "rich"}


def module_name(path):
    """Keeps `__init__`, which is a part of its package like any other."""
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


TREES = {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
TREES["shoestring._core"] = ast.parse("")


def find_module(name):
    return next((each for each in (name, f"{name}.__init__") if each in TREES), None)


def imports_of(tree):
    """Gives the modules that are imported anywhere in the tree, within functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (find_module(alias.name) or alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                submodule = find_module(f"{node.module}.{alias.name}")
                yield submodule or find_module(node.module) or node.module


IMPORTS = {name: set(imports_of(tree)) for name, tree in TREES.items()}


def part_of(module, package):
    """Gives the part of the package that holds the module, or None if it lies outside."""
    inside = module.removeprefix(f"{package}.")
    return None if inside == module else inside.partition(".")[0]


def may_import(layers, importer, imported):
    rows = {part: row for row, parts in enumerate(layers) for part in parts}
    own, other = (part if part in rows else "*" for part in (importer, imported))
    return own == other or rows[other] < rows[own]


@pytest.mark.parametrize(("package", "layers"), LAYERS.items(), ids=list(LAYERS))
def test_every_subpackage_has_a_layer(package, layers):
    folder = PACKAGE.parent.joinpath(*package.split("."))
    subpackages = {path.parent.name for path in folder.glob("*/__init__.py")}
    named = {part for parts in layers for part in parts}
    assert subpackages <= named
    assert named - {"*"} <= {part_of(module, package) for module in TREES}


@pytest.mark.parametrize(("package", "layers"), LAYERS.items(), ids=list(LAYERS))
def test_imports_point_downwards(package, layers):
    upwards = [
        f"{module} imports {imported}"
        for module, imports in IMPORTS.items()
        for imported in imports
        if (own := part_of(module, package))
        and (other := part_of(imported, package))
        and not may_import(layers, own, other)
    ]
    assert upwards == []


def test_no_modules_import_each_other_in_a_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()  # Its error lists the cycle.


def test_importing_shoestring_imports_no_framework():
    code = "import sys, shoestring; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in modules} & (FRAMEWORKS | TERMINAL_LIBRARIES) == set()


def prints(module):
    libraries = {imported.partition(".")[0] for imported in IMPORTS[module]}
    nodes = (node for node in ast.walk(TREES[module]) if isinstance(node, ast.Name | ast.Attribute))
    names = {ast.unparse(node) for node in nodes}
    return bool(libraries & TERMINAL_LIBRARIES or names & {"print", "sys.stdout", "sys.stderr"})


def test_only_the_cli_prints():
    assert {part_of(module, "shoestring") for module in TREES if prints(module)} == {"_cli"}
