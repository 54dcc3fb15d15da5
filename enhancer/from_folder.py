"""Words from a chat model in models/LLM, which ComfyUI's memory manager loads and unloads like any other model."""

from collections.abc import Callable
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ..checkpoints.header import file_stamp
from ..checkpoints.memory import gigabytes
from ..errors import QwenBridgeError
from .chat import Chat, OnToken, Request
from .chat_families import recognise
from .chat_tokenizer import ChatTokenizer
from .decoding import IncrementalTranscript
from .llm_folder import LlmFolder
from .reply import lead_in


class Writer(Protocol):
    def write(self, ids: list[int], request: Request, on_token: OnToken) -> None: ...


class ChatModel(torch.nn.Module):
    """What the memory manager lists. Unloading drops the weights: a copy in RAM would free nothing on a Mac."""

    def __init__(self, read: Callable[[], Writer]) -> None:
        super().__init__()
        self.read = read
        self.writer: Writer | None = None


class _Patcher(ModelPatcher):
    def load(self, device_to: torch.device | None = None, *args: Any, **options: Any) -> None:
        self.model.writer = self.model.read()
        self.model.device = device_to
        self.model.model_loaded_weight_memory = self.model_size()

    def partially_unload(self, *args: Any, **options: Any) -> int:
        return 0  # which makes ComfyUI unload all of it

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.model.writer = None
        super().unpatch_model(device_to, unpatch_weights)


class FolderSource:
    def __init__(self, folder: LlmFolder) -> None:
        self.folder = folder
        self.family = recognise(folder.config, folder.name)
        self.tokenizer = ChatTokenizer(folder.path)
        ids, rows = max(self.tokenizer.vocabulary.tokenizer.get_vocab().values()) + 1, folder.setting("vocab_size")
        if rows is not None and ids > rows:
            raise QwenBridgeError(
                f"The tokenizer in {folder.name} has {ids:,} ids, and the model only {rows:,}. "
                "Use the tokenizer files that came with these weights."
            )
        self.patcher = _patcher(folder)

    def chat(self, request: Request) -> Chat:
        vocabulary, marks = self.tokenizer.vocabulary, self.family.marks
        parts = self.tokenizer.parts(
            request.instructions, request.prompt, self.family.template_options(request.thinking)
        )
        stop_tokens = {*self.family.stop_tokens, self.tokenizer.named_tokens.get("eos_token")}
        return Chat(
            ids=vocabulary.encode_parts(parts),
            lead_in=lead_in(parts[-1][0], marks),
            marks=marks,
            stop_ids=self.folder.stop_ids
            | {token for token, marker in vocabulary.markers.items() if marker in stop_tokens},
            transcript=IncrementalTranscript(vocabulary.tokenizer, kept=marks.tokens),
            write=self._write,
            context=self.folder.setting("max_position_embeddings"),
        )

    def _write(self, ids: list[int], request: Request, on_token: OnToken) -> None:
        model_management.load_models_gpu([self.patcher], force_full_load=True)
        self.patcher.model.writer.write(ids, request, on_token)


def folder_source(name: str) -> FolderSource:
    """The same object for as long as the same files are asked for. Asking for others lets go of its model."""
    folder = LlmFolder.named(name)
    return _latest_source(
        name, tuple((file, file_stamp(file)) for file in sorted(folder.path.iterdir()) if file.is_file())
    )


@lru_cache(maxsize=1)
def _latest_source(name: str, files: object) -> FolderSource:
    return FolderSource(LlmFolder.named(name))


def _patcher(folder: LlmFolder) -> ModelPatcher:
    device = model_management.get_torch_device()
    read: Callable[[], Writer]
    if folder.is_mlx:
        if find_spec("mlx_lm") is None or find_spec("mlx") is None:
            raise QwenBridgeError(
                f"{folder.name} is quantised for MLX, which takes a Mac with the optional package mlx-lm. "
                "Run `pip install mlx-lm` with ComfyUI's Python, or use the model's bf16 folder."
            )
        from .mlx_lm_model import MlxLmModel

        read, size = partial(MlxLmModel, folder), folder.stored_bytes
    else:
        from .transformers_model import TransformersModel

        dtype = torch.bfloat16 if model_management.should_use_bf16(device) else torch.float32  # as core writes text
        read, size = partial(TransformersModel, folder, device, dtype), folder.parameters * dtype.itemsize
    if size > (room := model_management.get_total_memory(device)):
        raise QwenBridgeError(
            f"{folder.name} needs {gigabytes(size)}, and the {device.type} device has {gigabytes(room)} in all. "
            "Use a smaller model, or connect a CLIP."
        )
    return _Patcher(ChatModel(read), device, torch.device("cpu"), size=size)
