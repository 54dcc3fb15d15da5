"""A tiny model in a real architecture that draws "a COLOUR SHAPE on COLOUR", so a new install runs at once.

A full embedding table would be thirty times the rest, so the stored file holds only the rows in use.
"""

import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from ..errors import QwenBridgeError

NAME = "built-in demo (shapes)"

COLOURS = {
    "red": (235, 30, 30),
    "green": (30, 215, 45),
    "blue": (25, 50, 240),
    "yellow": (250, 230, 30),
    "white": (245, 245, 245),
    "black": (15, 15, 15),
}
SHAPES = ("circle", "square", "triangle")

STORED = Path(__file__).with_name("shapes.safetensors")
KNOWN_IDS_KEY = "known_ids"  # [N]: the token id of each stored embedding row
EMBEDDING_KEY = "model.language_model.embed_tokens.weight"
VOCABULARY_SIZE = 151936


def path_in(folder: Path) -> Path:
    return folder / f"qwenbridge-demo-{_digest(STORED.stat().st_mtime_ns)}.safetensors"


@cache
def _digest(changed: int) -> str:
    """Taken again only when the stored file has changed."""
    return hashlib.sha256(STORED.read_bytes()).hexdigest()[:12]


def expand(folder: Path) -> Path:
    """The demo as an ordinary float32 checkpoint in `folder`, written unless it is already there."""
    path = path_in(folder)
    if path.exists():
        return path

    import numpy as np
    from safetensors import safe_open
    from safetensors.numpy import load_file, save

    stored = load_file(STORED)
    known_ids = stored.pop(KNOWN_IDS_KEY)
    tensors = {key: tensor.astype(np.float32) for key, tensor in stored.items()}
    rows = tensors[EMBEDDING_KEY]
    # Every other word gets a row of zeros, which the model has learnt to pass over.
    tensors[EMBEDDING_KEY] = np.zeros((VOCABULARY_SIZE, rows.shape[1]), dtype=np.float32)
    tensors[EMBEDDING_KEY][known_ids] = rows

    unfinished = path.with_suffix(f".{os.getpid()}.part")
    with safe_open(STORED, "numpy") as file:
        content = save(tensors, file.metadata())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(content)
        return unfinished.replace(path)
    except OSError as error:
        raise QwenBridgeError(
            f"The demo needs {len(content) / 1e6:.0f} MB in {folder}, and cannot write there ({error.strerror}). "
            "Make room or allow writing, or start ComfyUI with --temp-directory and another folder."
        ) from error


def unknown_words(ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[str]:
    """The words among a prompt's `ids` that the demo never learnt, in order and each once."""
    runs = (list(run) for known, run in itertools.groupby(ids, _known_ids().__contains__) if not known)
    return list(dict.fromkeys(word for run in runs for word in decode(run).split()))


@cache
def _known_ids() -> frozenset[int]:
    from safetensors import safe_open

    with safe_open(STORED, "numpy") as file:
        return frozenset(file.get_tensor(KNOWN_IDS_KEY).tolist())
