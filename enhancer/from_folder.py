"""Words from a chat model in models/LLM, which ComfyUI's memory manager loads and unloads like any other model."""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Protocol

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ..bridge import machine
from ..checkpoints.memory import gigabytes
from ..errors import QwenBridgeError
from .chat import Chat, OnToken, Request
from .chat_families import recognise
from .chat_tokenizer import ChatTokenizer
from .decoding import IncrementalTranscript
from .llm_folder import LlmFolder, folder_stamp
from .reply import lead_in


class TokenGenerator(Protocol):
    def generate(self, ids: list[int], request: Request, on_token: OnToken) -> None: ...


class ChatModel(torch.nn.Module):
    """What the memory manager lists. Unloading drops the weights: a copy in RAM would free nothing on a Mac."""

    def __init__(self, read: Callable[[], TokenGenerator]) -> None:
        super().__init__()
        self.read = read
        self.generator: TokenGenerator | None = None


class _Patcher(ModelPatcher):
    def load(self, device_to: torch.device | None = None, *args: Any, **options: Any) -> None:
        self.model.generator = self.model.read()
        self.model.device = device_to
        self.model.model_loaded_weight_memory = self.model_size()

    def partially_unload(self, *args: Any, **options: Any) -> int:
        return 0  # which makes ComfyUI unload all of it

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.model.generator = None
        super().unpatch_model(device_to, unpatch_weights)


class FolderSource:
    def __init__(self, folder: LlmFolder) -> None:
        self.folder = folder
        self.family = recognise(folder.config, folder.name)
        self.tokenizer = ChatTokenizer(folder)
        ids, embeddings = max(self.tokenizer.vocabulary.tokenizer.get_vocab().values()) + 1, folder.size("vocab_size")
        if embeddings is not None and ids > embeddings:
            raise QwenBridgeError(
                f"The tokenizer in {folder.name} has {ids:,} ids, and the model only {embeddings:,}. "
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
            generate=self._generate,
            context=self.folder.size("max_position_embeddings"),
        )

    def _generate(self, ids: list[int], request: Request, on_token: OnToken) -> None:
        model_management.load_models_gpu([self.patcher], force_full_load=True)
        self.patcher.model.generator.generate(ids, request, on_token)


def folder_source(name: str) -> FolderSource:
    """The same object for as long as the same files are asked for. Asking for others lets go of its model."""
    return _latest_source(name, folder_stamp(name))


@lru_cache(maxsize=1)
def _latest_source(name: str, stamp: object) -> FolderSource:
    return FolderSource(LlmFolder.named(name))


def _patcher(folder: LlmFolder) -> ModelPatcher:
    device = model_management.get_torch_device()
    read: Callable[[], TokenGenerator]
    if folder.is_mlx:
        try:
            from .mlx_lm_generator import MlxLmGenerator
        except ImportError as error:
            raise QwenBridgeError(
                f"{folder.name} is quantised for MLX, and the optional package mlx-lm does not load ({error}). On a "
                f'Mac, run "{sys.executable}" -m pip install -U mlx mlx-lm. Elsewhere, use the model\'s bf16 folder.'
            ) from error
        read, size, room = partial(MlxLmGenerator, folder), folder.stored_bytes, machine.memory_budget()
    else:
        from .transformers_generator import TransformersGenerator

        dtype = torch.bfloat16 if model_management.should_use_bf16(device) else torch.float32  # as core generates text
        read, size = partial(TransformersGenerator, folder, device, dtype), folder.parameters * dtype.itemsize
        room = model_management.get_total_memory(device)
    if size > room:
        raise QwenBridgeError(
            f"{folder.name} needs {gigabytes(size)}, and there is room for {gigabytes(room)} at most. "
            "Use a smaller model, or connect a CLIP."
        )
    return _Patcher(ChatModel(read), device, torch.device("cpu"), size=size)
