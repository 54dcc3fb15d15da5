"""QwenBridge Check, mostly through the real server. tests/selfcheck/ has what it checks."""

import time

import mlx.core as mx
import pytest
from comfy_server import JobError

from qwenbridge import QwenBridgeError
from qwenbridge.nodes.check import Check
from support.machines import APPLE_SILICON, NO_MLX, steer


def workflow(**inputs):
    return {"1": {"class_type": "QwenBridgeCheck", "inputs": inputs}}


def test_it_lists_every_kind_of_file_and_runs_each_time(server, files):
    names = files["qwen_image_21"]
    _, options = server.get("/object_info/QwenBridgeCheck")["QwenBridgeCheck"]["input"]["optional"]["model_name"]
    assert {"none", names.model_name, names.text_encoder_name, names.vae_name} <= set(options["options"])
    for _ in range(2):
        job = server.submit(workflow(model_name=names.vae_name))
        (table,) = server.wait(job)["1"]["qwenbridge_table"]
        assert dict(server.get(f"/history/{job}")[job]["status"]["messages"])["execution_cached"]["nodes"] == []
    assert "ComfyUI 0." in table
    assert "All 2 passed" in table
    assert "tiny" not in table


def test_a_file_outside_the_model_folders_is_refused(server):
    with pytest.raises(JobError, match=r"is not in models/diffusion_models or .*Or choose none"):
        server.run(workflow(model_name="../server.log"))


def test_cancel_stops_the_whole_check(server):
    start = len(server.log.read_text())
    job, deadline = server.submit(workflow()), time.monotonic() + 60
    while "attention, picture" not in server.log.read_text()[start:] and time.monotonic() < deadline:
        time.sleep(0.02)
    server.post("/interrupt", {})
    with pytest.raises(JobError, match="interrupted"):
        server.wait(job)
    assert "attention, picture" in server.log.read_text()[start:]
    assert "FAILED" not in server.log.read_text()[start:]


def test_a_failure_is_a_warning_beside_the_table(monkeypatch, files):
    convolve = mx.conv2d
    monkeypatch.setattr(mx, "conv2d", lambda *given, **options: 2 * convolve(*given, **options))
    output = Check.execute(model_name=files["qwen_image_21"].vae_name)
    assert "2 of 2 FAILED" in output.result[0]
    assert output.ui["qwenbridge_table"] == [output.result[0]]
    assert "The check failed" in output.ui["qwenbridge_warnings"][0]


def test_without_mlx_it_names_the_remedy(monkeypatch):
    steer(monkeypatch, APPLE_SILICON, NO_MLX)
    with pytest.raises(QwenBridgeError, match=r"The check runs on MLX.*pip install -U mlx"):
        Check.execute()
