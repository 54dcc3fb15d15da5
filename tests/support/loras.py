"""Seeded LoRA files of each kind, for modules of the tiny checkpoints."""

import json
import uuid

import comfy.lora
import torch

from support import tiny

RANK = 4


def plain(draw, rows, columns):
    return {"lora_up.weight": draw(rows, RANK), "lora_down.weight": draw(RANK, columns), "alpha": torch.tensor(2.0)}


KINDS = {
    "lora": plain,
    "peft": lambda draw, rows, columns: {"lora_B.weight": draw(rows, RANK), "lora_A.weight": draw(RANK, columns)},
    "dora": lambda draw, rows, columns: plain(draw, rows, columns) | {"dora_scale": 1 + draw(rows, 1) / 4},
    "lokr": lambda draw, rows, columns: {
        "lokr_w1": draw(4, 2), "lokr_w2": draw(rows // 4, columns // 2) / 2, "alpha": torch.tensor(7.0),
    },
    "lokr_split": lambda draw, rows, columns: {
        "lokr_w1": draw(4, 2), "lokr_w2_a": draw(rows // 4, RANK), "lokr_w2_b": draw(RANK, columns // 2),
        "alpha": torch.tensor(2.0),
    },
    "loha": lambda draw, rows, columns: {
        "hada_w1_a": draw(rows, RANK), "hada_w1_b": 4 * draw(RANK, columns), "hada_w2_a": draw(rows, RANK),
        "hada_w2_b": 4 * draw(RANK, columns), "alpha": torch.tensor(2.0),
    },
    "diff": lambda draw, *shape: {"diff": draw(*shape) / 4},
}  # fmt: skip


def lora(shapes, kind="lora", seed=0):
    """A LoRA's tensors, for modules given as {name in the LoRA: shape of the weight}."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return 0.15 * torch.randn(shape, generator=generator)

    return {
        f"{name}.{ending}": tensor
        for name, shape in shapes.items()
        for ending, tensor in KINDS[kind](draw, *shape).items()
    }


def matrices(architecture, prefix="diffusion_model.", within=""):
    """The shapes of all linear layers whose names hold `within`, outside the vision tower."""
    return {
        prefix + name.removesuffix(".weight"): shape
        for name, shape in architecture.shapes().items()
        if len(shape) == 2 and name.endswith(".weight") and within in name
        if not any(word in name for word in ("visual", "embed_tokens", "lm_head"))
    }


def write(models, tensors, metadata=None):
    """Put a LoRA among the models and return its name there."""
    return tiny.save(tensors, models / "loras" / f"{uuid.uuid4().hex}.safetensors", metadata=metadata).name


def write_adapter(models, tensors, config, name="adapter_model.safetensors"):
    """The same in a folder of its own, as PEFT saves it. `config` is the options, or the bytes of their file."""
    path = tiny.save(tensors, models / "loras" / uuid.uuid4().hex / name)
    if config is not None:
        text = config if isinstance(config, bytes) else json.dumps(config).encode()
        path.with_name("adapter_config.json").write_bytes(text)
    return str(path.relative_to(models / "loras"))


def changed_weights(patcher, weights, prefix="diffusion_model."):
    """Those of `weights` that a patcher changes, with its patches merged in by ComfyUI."""
    return {
        key.removeprefix(prefix): comfy.lora.calculate_weight(patches, weights[key.removeprefix(prefix)].clone(), key)
        for key, patches in patcher.patches.items()
    }
