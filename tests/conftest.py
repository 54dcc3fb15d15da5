"""Makes the real ComfyUI importable, loads the checkout as `qwenbridge`, and offers one shared server."""

import gc
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent

if "PYTEST_XDIST_WORKER" in os.environ:  # a core for each worker and its server
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# The pack's `nodes/` must not shadow ComfyUI's `nodes.py`.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
sys.path[:0] = [str(TESTS), str(ROOT / "tools")]

from comfy_server import PACK_FOLDER, ComfyServer, comfyui_folder  # noqa: E402

sys.path.insert(0, str(comfyui_folder()))
sys.dont_write_bytecode = "COMFYUI_DIR" in os.environ

from comfy.cli_args import args  # noqa: E402

# This process and the shared server use one base folder, so both see the same model files.
BASE = Path(tempfile.mkdtemp(prefix="qwenbridge-tests-"))
args.cpu = True
args.base_directory = str(BASE)

import probe_nodes.blas  # noqa: E402, F401
import utils.install_util  # noqa: E402, F401  (claims the name before ComfyUI puts comfy/utils.py ahead of it)

_spec = importlib.util.spec_from_file_location("qwenbridge", ROOT / "__init__.py")
sys.modules["qwenbridge"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["qwenbridge"])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


class RootIsNoPackage:
    """Keeps pytest from importing the root `__init__.py` under the checkout's name."""

    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == ROOT else None


def pytest_configure(config):
    config.pluginmanager.register(RootIsNoPackage())


def pytest_collection_modifyitems(items):
    """The file that takes the most memory goes first, while the workers are small. Then come the other slow ones."""
    items.sort(key=lambda item: (item.path.name != "test_browser_templates.py", item.path.parent.name != "web"))


def pytest_collection_finish():
    """What the libraries made on import stays to the end, so no garbage collection need walk through it again."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    shutil.rmtree(BASE)


@pytest.fixture
def exact_memory():
    """Without its cache, MLX gives no array a larger buffer that another has left."""
    import mlx.core as mx

    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(limit)


@pytest.fixture
def reads(monkeypatch):
    """The name of each tensor that is read from a file, or some rows of it, in order."""
    from qwenbridge.checkpoints.source import FileTensor

    names = []

    def noting(read, counts=lambda *_: True):
        def noted(tensor, *arguments):
            names.extend([tensor.name] * counts(*arguments))
            return read(tensor, *arguments)

        return noted

    monkeypatch.setattr(FileTensor, "read", noting(FileTensor.read, lambda *rows: bool(rows)))
    for method in ("read_into", "read_uncached"):
        monkeypatch.setattr(FileTensor, method, noting(getattr(FileTensor, method)))
    return names


@pytest.fixture(scope="session")
def models():
    """ComfyUI's `models` folder, for this process and for `server`."""
    for folder in ("checkpoints", "diffusion_models", "text_encoders", "vae", "loras", "model_patches", "LLM"):
        (BASE / "models" / folder).mkdir(parents=True, exist_ok=True)
    return BASE / "models"


@pytest.fixture(scope="session")
def files(models):
    """Tiny files of every family in `models`, by family name."""
    from support.files import write_files

    return write_files(models)


@pytest.fixture(scope="session")
def steered(models, files):
    """Tiny ControlNets in `models`, and by family the files of the models that they fit."""
    from support.control import write_all

    return write_all(models)


@pytest.fixture(scope="session")
def server(models):
    """A real ComfyUI server with the pack and the probe nodes."""
    with ComfyServer(
        BASE,
        packs={PACK_FOLDER: ROOT, "probe_nodes": TESTS / "probe_nodes"},
        arguments=["--cpu", "--preview-method", "latent2rgb"],
        environment={"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "2")},
    ) as running:
        yield running
