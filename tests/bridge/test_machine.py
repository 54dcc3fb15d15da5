"""Which engine each kind of machine gets, and what it is told."""

import nodes
import pytest
from comfy_server import ComfyServer, JobError

from qwenbridge import QwenBridgeError, demo
from qwenbridge.bridge import machine
from qwenbridge.bridge.on_mlx.patcher import MlxPatcher
from support import calls
from support.compare import relative_error
from support.files import FILES, encode, sample
from support.graph import Graph
from support.machines import APPLE_SILICON, INTEL_MAC, LINUX, NO_MLX, ROSETTA, steer


@pytest.mark.parametrize(
    ("identity", "problem", "wanted", "engine", "told"),
    [
        (APPLE_SILICON, None, "auto", "mlx", ""),
        (APPLE_SILICON, NO_MLX, "auto", "torch", "pip install -U mlx and restart"),
        (APPLE_SILICON, None, "torch", "torch", "set it to auto for MLX"),
        (ROSETTA, NO_MLX, "auto", "torch", "runs under Rosetta"),
        (INTEL_MAC, NO_MLX, "auto", "torch", "has an Intel processor"),
        (LINUX, None, "auto", "torch", ""),
        (LINUX, None, "mlx", "mlx", ""),
    ],
)
def test_the_sampler_runs_on_the_machines_engine_and_says_so(
    monkeypatch, files, identity, problem, wanted, engine, told
):
    steer(monkeypatch, identity, problem)
    model, clip, _ = calls.load(files["hidream_o1"], wanted)
    assert isinstance(model, MlxPatcher) == (engine == "mlx")
    line = calls.shown(calls.sample, model, calls.encode(clip)).splitlines()[0]
    assert line.startswith(f"Engine: {engine}.")
    assert told in line if told else line == f"Engine: {engine}."


@pytest.mark.parametrize(
    ("identity", "remedy"),
    [(APPLE_SILICON, "pip install -U mlx "), (LINUX, r'pip install -U "mlx\[cpu\]"'), (INTEL_MAC, "Intel processor")],
)
def test_asking_for_mlx_without_it_names_the_remedy(monkeypatch, files, identity, remedy):
    steer(monkeypatch, identity, NO_MLX)
    with pytest.raises(QwenBridgeError, match=f"engine is mlx, but .*{remedy}.*Or set engine to auto"):
        calls.load(files["hidream_o1"])


def test_a_stock_model_runs_on_torch_and_a_mac_is_told_how_to_get_mlx(monkeypatch, files):
    steer(monkeypatch, APPLE_SILICON)
    klein = files["flux2_klein"]
    (stock,) = nodes.UNETLoader().load_unet(klein.model_name, "default")
    ours, clip, _ = calls.load(klein, "torch")
    prompts = calls.encode(clip)
    shown = calls.shown(calls.sample, stock, prompts)
    assert 'Engine: torch. The model is from a stock loader. For MLX, turn on "Run stock loaders on MLX"' in shown
    assert "Recipe: flux2_klein_distilled" in shown
    assert relative_error(calls.sample(stock, prompts), calls.sample(ours, prompts)) < 1e-5


def test_the_pack_loads_and_draws_on_torch_when_mlx_is_broken(tmp_path):
    # As after a failed upgrade, importing it raises.
    (tmp_path / "path" / "mlx").mkdir(parents=True)
    (tmp_path / "path" / "mlx" / "__init__.py").write_text("raise ImportError('libmlx is damaged')")
    with ComfyServer(tmp_path, arguments=["--cpu"], environment={"PYTHONPATH": str(tmp_path / "path")}) as server:

        def draw(engine):
            graph = Graph(server)
            loader = graph.add("QwenBridgeLoader", **FILES["hidream_o1"].loader_inputs(engine, model_name=demo.NAME))
            sampler = sample(graph, loader[0], encode(graph, loader[1], "a red circle on blue"))
            preview = graph.add("PreviewImage", images=graph.add("VAEDecode", samples=sampler[0], vae=loader[2])[0])
            assert server.saved_file(graph.run()[preview.id]["images"][0]).is_file()
            return graph.shown(sampler)

        with pytest.raises(JobError, match=r"MLX does not load \(libmlx is damaged\)"):
            draw("mlx")
        assert "Engine: torch" in draw("auto")


@pytest.mark.parametrize("text", ["lots", "0", "-4", "nan", "12 GB"])
def test_a_memory_figure_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, text)
    with pytest.raises(QwenBridgeError, match=f"QWENBRIDGE_MEMORY_GB is '{text}'"):
        machine.memory_budget()
