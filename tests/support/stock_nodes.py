"""ComfyUI's own nodes, listed and called in this process, with inputs that make each of them do something."""

import asyncio
from functools import cache
from types import SimpleNamespace

import comfy.clip_vision
import comfy.ops
import nodes
import torch
from comfy.ldm.lumina.controlnet import ZImage_Control
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from comfy_extras import nodes_model_patch

from qwenbridge.families import FAMILIES
from support import calls, loras, tiny

asyncio.run(nodes.init_builtin_extra_nodes())
NODES = dict(nodes.NODE_CLASS_MAPPINGS)

SIDE = 64
# By an input's name, in any node. At their defaults many nodes would change nothing in a run this short.
BY_NAME = {
    "steps": 2, "cfg": 2.0, "start_percent": 0.0, "end_percent": 1.0, "width": SIDE, "height": SIDE, "length": 1,
    "layers": "0", "double_layers": "0", "single_layers": "0",
}  # fmt: skip
_CACHE = {"reuse_threshold": 100.0}
BY_NODE = {
    "ARVideoI2V": {"width": 32, "height": 32},
    "APG": {"eta": 0.5},
    "CFGOverride": {"cfg": 3.0},
    "ContextWindowsManual": {"context_length": 2, "context_overlap": 0, "dim": 2},
    "EasyCache": _CACHE,
    "Epsilon Scaling": {"scaling_factor": 1.2},
    "FreSca": {"freq_cutoff": 1},
    "LazyCache": _CACHE,
    "ModelComputeDtype": {"dtype": "fp32"},
    "ModelNoiseScale": {"noise_scale": 2.0},
    "ModelSamplingSD3": {"shift": 5.0},
    "RenormCFG": {"renorm_cfg": 0.5},
    "SAM3_Detect": {"positive_coords": '[{"x": 1, "y": 1}]'},
    "SUPIRApply": {"restore_cfg": 0.0},
    "SamplerSASolver": {"use_pece": False, "simple_order_2": False},
    "SamplingPercentToSigma": {"sampling_percent": 0.5},
    "SelectModelDevice": {"device": "cpu"},
    "TrainLoraNode": {"steps": 1},
    "WanInfiniteTalkToVideo": {"mode": {"mode": "single_speaker"}},
}
# KSampler's settings after a node.
SAMPLING = {
    "RescaleCFG": {"cfg": 8.0},
    # The caches learn from some steps before they skip one.
    **{name: {"steps": 4} for name in ("EasyCache", "LazyCache")},
    # These count time to 1000, which the models multiply by 1000 again. In float32 the sine of a million is noise.
    **{name: {"denoise": 0.002} for name in ("MiniMaxH3SigmaShift", "ModelSamplingDiscrete", "ModelSamplingSD3")},
}


def sockets(node_type, kind):
    """The names of a node's inputs of one type."""
    return [name for name, (found, *_) in _inputs(node_type, "required", "optional").items() if found == kind]


def _inputs(node_type, *groups):
    declared = NODES[node_type].INPUT_TYPES()
    return {name: spec for group in groups for name, spec in declared.get(group, {}).items()}


def call(node_type, **inputs):
    """A node's outputs. Inputs that are not given take their defaults."""
    node = NODES[node_type]
    for name, (kind, *rest) in _inputs(node_type, "required").items():
        if name not in inputs:
            settings = rest[0] if rest else {}
            choices = settings.get("options") if isinstance(kind, str) else kind
            assert "default" in settings or choices, f"{node_type} needs a value for {name}: give it one here."
            inputs[name] = settings["default"] if "default" in settings else choices[0]
    if getattr(node, "INPUT_IS_LIST", False):
        inputs = {name: [value] for name, value in inputs.items()}
    if issubclass(node, io.ComfyNode):
        return node.PREPARE_CLASS_CLONE(None).EXECUTE_NORMALIZED(**inputs).args
    return getattr(node(), node.FUNCTION)(**inputs)


def _patch(module):
    return ModelPatcher(module, torch.device("cpu"), torch.device("cpu"))


@cache
def _model_patch(node_type):
    """What Load Model Patch gives. Most hold no weights, since they are refused before they would run."""
    empty = {"device": "meta", "operations": comfy.ops.manual_cast}
    if node_type == "SUPIRApply":
        return _patch(comfy.ldm.supir.supir_modules.SUPIR(**empty))
    if node_type == "WanInfiniteTalkToVideo":
        sizes = {"intermediate_dim": 8, "in_dim": 40, "out_dim": 8, "num_layers": 1}
        return _patch(nodes_model_patch.MultiTalkModelPatch(**sizes, operations=comfy.ops.manual_cast))
    if node_type == "WanUni3CControlnetApply":
        return _patch(comfy.ldm.wan.uni3c.WanUni3CControlnet(**empty))
    if node_type == "AnimaLLLiteApply":
        shapes = {f"lllite_conditioning1.{name}": (8, 3) for name in ("conv1", "conv3", "proj")}
        shapes |= {f"lllite_dit_blocks_0_self_attn_q_proj.{name}": (8, 8) for name in ("down", "cond_to_film")}
        tensors = {f"{name}.weight": torch.empty(shape) for name, shape in shapes.items()}
        return _patch(comfy.ldm.anima.lllite.AnimaLLLite(tensors, {}, **empty))
    return _patch(ZImage_Control(**empty))


def _vision_output():
    output = comfy.clip_vision.Output()
    output.all_hidden_states, output.penultimate_hidden_states = torch.ones(1, 20, 4, 8), torch.ones(1, 4, 8)
    return output


class Workbench:
    """One family's tiny model on one engine, with all that stock nodes ask for beside a model."""

    def __init__(self, models, files, engine, prompts):
        self.models, self.files, self.prompts = models, files, prompts
        self.model, self.clip, self.vae = calls.load(files, engine)
        family = FAMILIES[files.family]
        side = SIDE // family.latent_scale
        seeded = torch.Generator().manual_seed(0)
        self.latent = {"samples": torch.randn(1, family.latent_channels, side, side, generator=seeded)}
        self.latent["noise_mask"] = torch.linspace(0.3, 1, SIDE).expand(1, 1, SIDE, SIDE)
        self.image = torch.rand(1, SIDE, SIDE, 3, generator=seeded)
        self.lora = loras.lora(loras.matrices(files.architecture))

    def inputs(self, node_type):
        """Values for the inputs that have no default, or one that would leave the node idle."""
        positive, negative, empty = self.prompts
        makers = {
            "VAE": lambda: self.vae,
            "LATENT": lambda: self.latent,
            "IMAGE": lambda: self.image,
            "CONDITIONING": lambda: positive,
            "negative": lambda: negative,
            "empty_conditioning": lambda: empty,
            "SAMPLER": lambda: call("KSamplerSelect")[0],
            "SIGMAS": lambda: torch.tensor([0.9, 0.5, 0]),
            "NOISE": lambda: call("RandomNoise")[0],
            "LATENT_OPERATION": lambda: call("LatentOperationTonemapReinhard", multiplier=0.2)[0],
            "LORA_MODEL": lambda: self.lora,
            "lora_name": lambda: loras.write(self.models, self.lora),
            "hypernetwork_name": self._hypernetwork,
            "control_net_name": self._controlnet,
            "MODEL_PATCH": lambda: _model_patch(node_type),
            "CLIP_VISION": lambda: SimpleNamespace(get_sd=dict),
            "CLIP_VISION_OUTPUT": _vision_output,
            "AUDIO": lambda: {"waveform": torch.zeros(1, 2, 64), "sample_rate": 44100},
            "AUDIO_ENCODER_OUTPUT": lambda: {"encoded_audio_all_layers": [torch.ones(1, 50, 768)] * 13},
        }
        values = dict.fromkeys(sockets(node_type, "MODEL"), self.model)  # optional ones too
        values |= dict.fromkeys(sockets(node_type, "CLIP"), self.clip)
        values |= dict.fromkeys(sockets(node_type, "IMAGE")[:1], self.image)
        for name, (kind, *_) in _inputs(node_type, "required").items():
            if maker := makers.get(name) or makers.get(str(kind)):
                values[name] = maker()
            elif name in BY_NAME:
                values[name] = BY_NAME[name]
            elif "Merge" in node_type and kind == "FLOAT":
                values[name] = 0.5
        if "negative" in sockets(node_type, "CONDITIONING"):
            values["negative"] = negative
        return values | BY_NODE.get(node_type, {})

    def _hypernetwork(self):
        path = self.models / "hypernetworks" / "empty.pt"
        path.parent.mkdir(exist_ok=True)
        torch.save({"activation_func": "linear"}, path)
        return path.name

    def _controlnet(self):
        return tiny.save({"weight": torch.ones(1)}, self.models / "controlnet" / "unknown.safetensors").name

    def sample(self, model, **changes):
        return self.result("KSampler", model=model, **changes)

    @torch.inference_mode()
    def result(self, node_type, **changes):
        """What comes of a node's first output: a sampled latent, or the output itself."""
        outputs = call(node_type, **self.inputs(node_type) | changes)
        kind = next(iter(NODES[node_type].RETURN_TYPES), None)
        if kind == "MODEL":
            return self.sample(outputs[0], **SAMPLING.get(node_type, {}))
        if kind == "GUIDER":
            return self.result("SamplerCustomAdvanced", guider=outputs[0])
        if kind == "SAMPLER":
            return self.result("SamplerCustom", sampler=outputs[0])
        if kind is None:
            return None
        return outputs[0]["samples"] if kind == "LATENT" else outputs[0]
