"""The tiny HiDream-O1 that the authors' code was recorded on, and the forms that the recordings take."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from support import tiny

DATA = Path(__file__).parent.parent / "data" / "hidream-o1"
CASES = json.loads((DATA / "cases.json").read_text("utf-8"))


def authors_tensors(deepstack=True):
    rows = np.load(DATA / "embed_rows.npz")
    table = torch.zeros(151936, 64, dtype=torch.bfloat16)
    table[rows["ids"]] = torch.from_numpy(rows["rows"]).bfloat16()
    tensors = load_file(DATA / "weights.safetensors") | {"model.language_model.embed_tokens.weight": table}
    return {name: tensor for name, tensor in tensors.items() if deepstack or "deepstack" not in name}


def write_model(path, deepstack=True):
    tiny.save(authors_tensors(deepstack), path)
    shutil.copy(DATA / "config.json", path.parent)
    return path


def picture(patches, rows):
    """[count, 3072] patches to [3, H, W]."""
    cells = patches.reshape(rows, -1, 3, 32, 32).transpose(2, 0, 3, 1, 4)
    return cells.reshape(3, rows * 32, -1)


def images(case):
    """A case's references as ComfyUI's images."""
    opened = (Image.open(DATA / name).convert("RGB") for name in case["references"])
    return [torch.from_numpy(np.asarray(image, dtype=np.float32) / 255)[None] for image in opened]
