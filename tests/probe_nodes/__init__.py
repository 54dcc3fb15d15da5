"""Nodes that let tests put tensors into a running server and take them out, and two that only a newer ComfyUI has."""

import gc
import sys
import time
from pathlib import Path

import folder_paths
import nodes
import numpy as np
import torch

from . import blas  # noqa: F401
from .qwen_image_21 import QwenImage21Cache, TextEncodeQwenImage21

gc.freeze()  # ComfyUI collects garbage between jobs, and need not walk through its libraries each time


def _read(name):
    return torch.from_numpy(np.load(Path(folder_paths.get_input_directory()) / name))


class ProbeLoad:
    """A .npy file from the input folder as a LATENT, IMAGE, MASK, SIGMAS or NOISE."""

    FUNCTION = "run"
    RETURN_TYPES = ("LATENT", "IMAGE", "MASK", "SIGMAS", "NOISE")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": ("STRING", {})}}

    def run(self, name):
        tensor = _read(name)
        return {"samples": tensor}, tensor, tensor, tensor, FixedNoise(tensor)


class FixedNoise:
    seed = 0

    def __init__(self, noise):
        self.noise = noise

    def generate_noise(self, latent):
        return self.noise


class ProbeSave:
    """Writes a LATENT, a tensor or the tensor of a CONDITIONING to a .npy file in the output folder."""

    FUNCTION = "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), "name": ("STRING", {})}}

    def run(self, value, name):
        tensor = value["samples"] if isinstance(value, dict) else value[0][0] if isinstance(value, list) else value
        folder = Path(folder_paths.get_output_directory())
        folder.mkdir(exist_ok=True)
        np.save(folder / name, tensor.float().numpy())
        return ()


class ProbeMemory:
    """Shows MLX's active and cached bytes, after `value` has been computed."""

    FUNCTION = "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": ("STRING", {})}, "optional": {"value": ("*", {})}}

    def run(self, name, value=None):
        import mlx.core as mx

        return {"ui": {"bytes": [mx.get_active_memory(), mx.get_cache_memory()]}}


class ProbeMachine:
    """Tells the pack that it runs on this system and processor, from now on."""

    FUNCTION = "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {name: ("STRING", {}) for name in ("system", "processor", "kernel", "name")}}

    def run(self, system, processor, kernel, name):
        pack = nodes.NODE_CLASS_MAPPINGS["QwenBridgeLoader"].__module__.removesuffix(".nodes.loader")
        sys.modules[f"{pack}.bridge.machine"].identity = lambda: (system, processor, kernel)
        return ()


class ProbePatch:
    """Patches a model's blocks as another pack might, to no effect."""

    FUNCTION = "run"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model):
        patched = model.clone()
        patched.set_model_post_input_patch(lambda values: values)
        return (patched,)


class ProbeMetadata:
    """Looks up another node's value and the canvas, as other packs' savers do."""

    FUNCTION = "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        required = {"node": ("STRING", {}), "name": ("STRING", {})}
        return {"required": required, "hidden": {"prompt": "PROMPT", "extras": "EXTRA_PNGINFO"}}

    def run(self, node, name, prompt, extras):
        return {"ui": {"value": [prompt[node]["inputs"][name]], "extras": [extras]}}


class ProbeWait:
    """Holds up the queue for as long as a file lies in the input folder."""

    FUNCTION = "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": ("STRING", {})}}

    def run(self, name):
        while Path(folder_paths.get_input_directory(), name).exists():
            time.sleep(0.05)
        return ()


class ProbeAfter:
    """Gives `value` once `after` has been computed."""

    FUNCTION = "run"
    RETURN_TYPES = ("*",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), "after": ("*", {})}}

    def run(self, value, after):
        return (value,)


class ProbeHold(ProbeWait):
    """Gives a model whose steps wait as ProbeWait does."""

    RETURN_TYPES = ("MODEL",)
    OUTPUT_NODE = False

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {}), "name": ("STRING", {})}}

    def run(self, model, name):
        def wait(apply_model, arguments):
            ProbeWait.run(self, name)
            return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(wait)
        return (model,)


# ComfyUI lets no pack replace a node of its own, so one that has the last two keeps the real ones.
NODES = (
    ProbeLoad,
    ProbeSave,
    ProbeMemory,
    ProbeMachine,
    ProbeMetadata,
    ProbePatch,
    ProbeWait,
    ProbeAfter,
    ProbeHold,
    TextEncodeQwenImage21,
    QwenImage21Cache,
)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in NODES}
