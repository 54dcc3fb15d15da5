"""The code keeps the shape that docs/architecture.md gives it."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from qwenbridge import FAMILIES

ROOT = Path(__file__).resolve().parent.parent
ROWS = re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.MULTILINE)
ALLOWED = {folder: set(re.findall(r"`(\w+)`", others)) for folder, others in ROWS}
SOURCES = [*ROOT.glob("*.py"), *(path for folder in ALLOWED for path in (ROOT / folder).rglob("*.py"))]
NEEDS_COMFYUI = {"comfy", "comfy_api", "comfy_extras", "folder_paths", "torch"}


def file_of(module):
    """The source file of a module given as a path, if there is one."""
    return next((path for path in (module.with_suffix(".py"), module / "__init__.py") if path.is_file()), None)


def imports(path, at_the_top=False):
    """Our own files, and the first names of other packages. Inside functions and for annotations too, unless told."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in tree.body if at_the_top else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.ImportFrom):
            module = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from (file_of(module / alias.name) or file_of(module) for alias in node.names)


def loaded_by(path):
    """The other packages that importing a file loads, through any of our own."""
    found = [path]
    for each in found:
        found += set(imports(each, at_the_top=True)) - {*found} if isinstance(each, Path) else []
    return {each for each in found if isinstance(each, str)}


def folder_of(path):
    return path.relative_to(ROOT).parts[0]


def test_the_page_lists_every_package_above_those_that_it_imports():
    assert ALLOWED.keys() == {path.parent.name for path in ROOT.glob("*/__init__.py")}
    order = list(ALLOWED)
    assert all(others <= set(order[order.index(folder) + 1 :]) for folder, others in ALLOWED.items())


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_what_the_page_says(folder):
    found = {each for path in (ROOT / folder).rglob("*.py") for each in imports(path)}
    assert {folder_of(each) for each in found if isinstance(each, Path)} & ALLOWED.keys() - {folder} == ALLOWED[folder]
    assert ("mlx" in found) == (folder in ("engine", "models", "selfcheck"))
    if folder in ("engine", "checkpoints", "selfcheck"):
        assert not found & NEEDS_COMFYUI


def test_there_is_no_import_cycle():
    graph = {path: {each for each in imports(path) if isinstance(each, Path)} for path in SOURCES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize(
    ("pattern", "banned"),
    [
        ("models/*/tensors.py", {"mlx", *NEEDS_COMFYUI}),
        ("models/*/denoiser.py", NEEDS_COMFYUI),
        ("models/*/bridge.py", {"mlx"}),
        ("models/*/recipes.py", {"mlx", *NEEDS_COMFYUI}),
        ("nodes/__init__.py", {"mlx"}),
        ("selfcheck/run.py", NEEDS_COMFYUI),
        ("cli.py", {"mlx", *NEEDS_COMFYUI}),
    ],
)
def test_a_file_loads_only_what_its_job_needs(pattern, banned):
    paths = list(ROOT.glob(pattern))
    assert paths
    assert {path: found for path in paths if (found := loaded_by(path) & banned)} == {}


def test_models_has_a_folder_for_each_family_and_kind_of_vae_and_none_imports_another():
    folders = {path.parent.name for path in ROOT.glob("models/*/__init__.py")}
    assert folders == {*FAMILIES, *(family.vae_kind for family in FAMILIES.values() if family.vae_kind)}
    for path in ROOT.glob("models/*/*.py"):
        ours = (each for each in imports(path) if isinstance(each, Path) and folder_of(each) == "models")
        assert {each.parent for each in ours} <= {path.parent}, path


def test_nothing_else_names_a_family():
    # A title's letters in any spelling, or its last word if that is a name by itself.
    spellings = [r"[-_ .]?".join(re.findall(r"[a-z]+|\d", family.title.lower())) for family in FAMILIES.values()]
    names = re.compile(rf"(?<![a-z])({'|'.join(spellings)}|klein|hidream)", re.IGNORECASE)
    node_ids = re.compile(r'"[A-Za-z0-9_]+"')  # ComfyUI's own, which the switch lists
    found = {}
    for path in (*SOURCES, *ROOT.glob("web/*.js")):
        text = path.read_text("utf-8").replace("QwenImageDiffsynthControlnet", "")  # a stock node, for several families
        if folder_of(path) not in ("families.py", "models"):
            found[path] = names.findall(node_ids.sub("", text) if path.name == "refused_nodes.py" else text)
    assert {path: each for path, each in found.items() if each} == {}


def test_only_the_host_module_reads_comfyuis_internals():
    internals = re.compile(
        r"__class__ =|current_loaded_models|cached_patcher_init|__qualname__|\.weights\[|pixel_space_vae"
    )
    assert [path.name for path in SOURCES if internals.search(path.read_text("utf-8"))] == ["host.py"]
