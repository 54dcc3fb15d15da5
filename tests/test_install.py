"""What reaches users: the Registry's metadata and zip, the Manager's install, the wheel, and an old ComfyUI."""

import asyncio
import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata

import nodes
import numpy as np
import pytest
from comfy_api.latest import io
from comfy_config.config_parser import extract_node_configuration
from comfy_server import REPOSITORY, ComfyServer, comfyui_folder
from dev import demo_workflow
from packaging.requirements import Requirement
from PIL import Image

import qwenbridge
from qwenbridge.compatibility import REQUIRED_COMFYUI
from support.shapes import describe

CONFIG = extract_node_configuration(REPOSITORY)
REQUIREMENTS = [Requirement(line) for line in (REPOSITORY / "requirements.txt").read_text().splitlines()]
PROJECT_FILES = {"LICENSE", "README.md", "pyproject.toml", "requirements.txt"}

# What the Manager calls for a pack that it takes from git. It runs apart, as importing it changes ComfyUI's state.
MANAGER_INSTALL = """
import sys
import folder_paths
url, target, user = sys.argv[1:]
folder_paths.set_user_directory(user)
from cm_cli.__main__ import unified_manager
result = unified_manager.repo_install(url, target, instant_execution=True)
sys.exit(None if result.result else result.msg)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def tracked(*options):
    return set(run("git", "ls-files", "-z", *options, cwd=REPOSITORY).split("\0")) - {""}


def registry_files():
    return tracked() - tracked("--cached", "--ignored", "--exclude-from=.comfyignore")


def installed_versions():
    return {package.name: package.version for package in metadata.distributions()}


def drawn_by_the_pack_in(base):
    """What the demo draws for "a yellow triangle on green" with the custom nodes under `base`."""
    with ComfyServer(base, packs={}, arguments=["--cpu"]) as server:
        shown = server.run(demo_workflow("a yellow triangle on green", engine="auto"))
    return describe(np.asarray(Image.open(server.saved_file(shown["save"]["images"][0]))) / 255)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, REPOSITORY, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    """Where the wheel is installed."""
    folder = tmp_path_factory.mktemp("site").resolve()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", folder, wheel)
    return folder


def test_the_metadata_follows_the_registrys_rules():
    project = CONFIG.project
    assert re.fullmatch(r"(?!.*comfyui)[a-z](?:[-_.]?[a-z0-9])*", project.name)
    assert len(project.name) < 100
    assert re.fullmatch(r"\d+\.\d+\.\d+", project.version)
    assert (REPOSITORY / project.license.file).is_file()
    assert project.supported_os == ["OS Independent"]
    assert project.supported_comfyui_version == f">={REQUIRED_COMFYUI}"
    assert CONFIG.tool_comfy.display_name == "QwenBridge"
    assert CONFIG.tool_comfy.web is None, "With WEB_DIRECTORY too, each script would run twice."


@pytest.mark.parametrize(
    ("platform", "machine", "beyond_comfyui"),
    [("darwin", "arm64", {"mlx"}), ("darwin", "x86_64", set()), ("linux", "aarch64", set()), ("win32", "AMD64", set())],
)
def test_only_apple_silicon_gets_a_package_that_comfyui_lacks(platform, machine, beyond_comfyui):
    lines = (comfyui_folder() / "requirements.txt").read_text().lower().splitlines()
    of_comfyui = {Requirement(line).name for line in lines if line and not line.startswith("#")}
    environment = {"sys_platform": platform, "platform_machine": machine}
    for requirements in (REQUIREMENTS, list(map(Requirement, CONFIG.project.dependencies))):
        wanted = [each for each in requirements if not each.marker or each.marker.evaluate(environment)]
        assert {each.name for each in wanted} - of_comfyui == beyond_comfyui
        # A lower bound could move a package that an older ComfyUI has.
        for each in (each for each in wanted if each.name in of_comfyui):
            assert {bound.operator for bound in each.specifier} <= {"<"}
            assert metadata.version(each.name) in each.specifier


def test_the_registrys_zip_and_the_wheel_both_hold_the_whole_pack_and_no_more(wheel):
    pack = {name for name in tracked() if not re.match(r"\.|(docs|tests|tools)/|[^/]*\.md$", name)} - PROJECT_FILES
    assert {"demo/shapes.safetensors", "tokenizer_data/tokenizer.json", "py.typed"} <= pack
    assert pack | PROJECT_FILES == {name for name in registry_files() if name in pack | PROJECT_FILES or "/" in name}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name.removeprefix("qwenbridge/") for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped - tracked("--others", "--exclude-standard") == pack


def test_the_installed_wheel_gives_the_api_without_comfyui(site):
    script = "import qwenbridge as q; print(q.__file__, q.PromptTokenizer('z_image').encode('Swift', raw=True).ids)"
    printed = run(sys.executable, "-c", script, cwd=site)
    assert printed.strip() == f"{site / 'qwenbridge' / '__init__.py'} (55336,)"


def test_after_link_comfyui_runs_the_demo_from_the_wheel(site, tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    run(site / "bin" / "qwenbridge", "link", tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, cwd=tmp_path)
    assert [path.resolve() for path in (tmp_path / "custom_nodes").iterdir()] == [site / "qwenbridge"]
    assert drawn_by_the_pack_in(tmp_path) == ("yellow", "triangle", "green")


def test_the_manager_changes_no_package_and_the_registrys_files_run_under_any_folder_name(tmp_path):
    target = tmp_path / "custom_nodes" / "Qwen Bridge-0.1 (copy)"
    environment = {**os.environ, "PIP_NO_INDEX": "1"}
    environment |= dict.fromkeys(["COMFYUI_PATH", "PYTHONPATH"], str(comfyui_folder()))
    url = REPOSITORY.as_uri().replace("file://", "file://localhost")  # the Manager wants a host name
    before = installed_versions()
    printed = run(sys.executable, "-c", MANAGER_INSTALL, url, target, tmp_path / "user", cwd=tmp_path, env=environment)
    assert "Requirement already satisfied: tokenizers" in printed
    assert installed_versions() == before

    for name in tracked() - registry_files():
        (target / name).unlink(missing_ok=True)
    assert drawn_by_the_pack_in(tmp_path) == ("yellow", "triangle", "green")


def test_a_comfyui_that_lacks_a_feature_is_told_what_to_update_to(monkeypatch, caplog):
    monkeypatch.delattr(io, "Autogrow")
    monkeypatch.setattr(nodes, "EXTENSION_WEB_DIRS", {})
    monkeypatch.setattr(nodes, "LOADED_MODULE_DIRS", {})
    assert not asyncio.run(nodes.load_custom_node(str(REPOSITORY)))
    assert "it lacks growing inputs. Update ComfyUI to 0.30.0 or newer" in caplog.text


def test_tokenizers_1_is_kept_out_by_pip_and_named_by_comfyui(monkeypatch):
    (tokenizers,) = (each for each in map(Requirement, CONFIG.project.dependencies) if each.name == "tokenizers")
    assert "1.0.1" not in tokenizers.specifier
    monkeypatch.setattr(metadata, "version", lambda name: "1.0.1")
    with pytest.raises(qwenbridge.QwenBridgeError, match=r"has 1\.0\.1.*tokenizers<1"):
        qwenbridge.comfy_entrypoint()


def test_an_old_comfyui_is_told_even_from_before_the_v3_api(monkeypatch):
    assert not hasattr(qwenbridge, "NODE_CLASS_MAPPINGS")
    monkeypatch.setitem(sys.modules, "comfy_api.latest", None)
    for way_in in (qwenbridge.comfy_entrypoint, lambda: hasattr(qwenbridge, "NODE_CLASS_MAPPINGS")):
        with pytest.raises(qwenbridge.QwenBridgeError, match=r"lacks the V3 node API.*Update ComfyUI to 0\.30\.0"):
            way_in()
