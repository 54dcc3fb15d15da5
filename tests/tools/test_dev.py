"""tools/dev.py and its set-up."""

import socket
import subprocess
import sys

import dev
import dev_setup
import numpy as np
import pytest
from comfy_server import ComfyServer
from PIL import Image

from support.shapes import describe


def test_the_demo_command_needs_only_the_standard_library_and_writes_the_picture(tmp_path):
    picture = tmp_path / "new folder" / "picture.png"
    command = [sys.executable, "-S", dev.__file__, "demo", "a red circle on blue", "--output", picture]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=tmp_path).stdout
    assert printed.endswith(f"Engine: mlx\nPicture: {picture.resolve()}\n")
    assert describe(np.asarray(Image.open(picture)) / 255) == ("red", "circle", "blue")


def test_comfyui_may_come_before_or_after_the_command_and_the_rest_is_passed_on():
    for arguments in (
        ["--comfyui", "mine", "test", "-k", "a b", "--co"],
        ["test", "-k", "a b", "--comfyui=mine", "--co"],
    ):
        options = dev.parse(arguments)
        assert (options.command, options.comfyui.name, options.rest) == (dev.test, "mine", ["-k", "a b", "--co"])
    assert dev.parse(["bench", "--help"]).rest == ["--help"]


def test_a_prompt_without_quotes_is_not_cut_to_its_first_word(capsys):
    with pytest.raises(SystemExit):
        dev.parse(["demo", "a", "red", "circle"])
    assert "needs quotes" in capsys.readouterr().err


def test_a_folder_that_is_no_comfyui_is_refused_and_left_alone(tmp_path):
    result = subprocess.run([sys.executable, dev.__file__, "setup", "--comfyui", tmp_path], capture_output=True)
    assert result.returncode == 1
    assert b"is not a ComfyUI" in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_demo_installs_neither_test_packages_nor_the_stock_templates():
    for_demo, for_tests = dev_setup.requirements(for_tests=False), dev_setup.requirements(for_tests=True)
    assert {"torchsde", "tokenizers"} <= set(for_demo) < set(for_tests)
    assert "pytest" in set(for_tests) - set(for_demo)
    assert not [line for line in for_demo if "templates" in line]
    # The tests take the workflows alone, without their pictures and videos.
    assert [line.partition("==")[0] for line in for_tests if "templates" in line] == ["comfyui-workflow-templates-json"]


def test_an_archive_with_another_checksum_is_not_unpacked(tmp_path):
    archive = tmp_path / "source.tar.gz"
    archive.write_bytes(b"cut off")
    with pytest.raises(dev_setup.SetupError, match="SHA-256"):
        dev_setup.unpack_comfyui(archive, tmp_path / "ComfyUI")
    assert list(tmp_path.iterdir()) == [archive]


def test_a_port_that_is_taken_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(OSError, match="in use"):
        ComfyServer(tmp_path, port=other.getsockname()[1])
