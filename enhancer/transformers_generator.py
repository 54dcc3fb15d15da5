"""A chat model folder, run by transformers. Imported only when one is used."""

from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from transformers.generation.streamers import BaseStreamer
from transformers.models.auto import modeling_auto

from ..errors import QwenBridgeError
from .chat import TOP_K, TOP_P, OnToken, Request
from .llm_folder import LlmFolder

_BAD_SETTING = getattr(hub_errors, "StrictDataclassError", ValueError)  # transformers 5 checks a config's types
_LOADERS = (
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, transformers.AutoModelForImageTextToText),
)


class TransformersGenerator:
    def __init__(self, folder: LlmFolder, device: torch.device, dtype: torch.dtype) -> None:
        model_type = folder.config["model_type"]
        loader: Any = next((loader for known, loader in _LOADERS if model_type in known), None)
        if loader is None:
            raise QwenBridgeError(
                f"{folder.name} is of type {model_type}, which transformers {transformers.__version__} does not have "
                "as a chat model. Code in a model's folder is never run. Update transformers, or use another model."
            )
        dtype_keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
        with folder.loading_with("transformers", _BAD_SETTING):
            model, report = loader.from_pretrained(
                folder.path,
                local_files_only=True,
                trust_remote_code=False,
                use_safetensors=True,
                attn_implementation=None,  # a config may name a kernel to download
                ignore_mismatched_sizes=True,  # so that they are reported
                output_loading_info=True,
                **{dtype_keyword: dtype},
            )
        if faulty := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            raise QwenBridgeError(
                f"{folder.name} lacks {faulty[0]}, or has it in another shape than its config.json says. An encoder "
                "without its output head cannot generate text. Download the whole chat model."
            )
        # A folder's other settings are for its authors' own scripts: time limits, stop strings, other searches.
        saved = model.generation_config
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=saved.eos_token_id,
            pad_token_id=saved.pad_token_id,
            repetition_penalty=float(saved.repetition_penalty or 1),
        )
        self._name, self._model = folder.name, model.to(device)

    def generate(self, ids: list[int], request: Request, on_token: OnToken) -> None:
        steps = transformers.LogitsProcessorList([self._refuse_nan])
        if request.temperature > 0:
            steps += [
                transformers.TemperatureLogitsWarper(float(request.temperature)),
                transformers.TopKLogitsWarper(TOP_K),
                transformers.TopPLogitsWarper(TOP_P),
                _Draw(request.seed),
            ]
        inputs = torch.tensor([ids], device=self._model.device)
        self._model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=request.max_tokens,
            do_sample=False,
            use_cache=True,  # training often leaves it off in a config
            logits_processor=steps,
            streamer=_Relay(on_token),
        )

    def _refuse_nan(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if scores.isnan().any():
            raise QwenBridgeError(f"{self._name} gave NaN values while generating. Download the folder again.")
        return scores


class _Draw(transformers.LogitsProcessor):
    """Samples with a generator of its own, where transformers would use and disturb torch's global one."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        drawn = torch.multinomial(scores.softmax(-1).cpu(), 1, generator=self._generator)
        return torch.full_like(scores, -torch.inf).scatter(-1, drawn.to(scores.device), 0)


class _Relay(BaseStreamer):
    def __init__(self, on_token: OnToken) -> None:
        self._on_token = on_token
        self._is_past_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if self._is_past_prompt:
            for token in value.flatten().tolist():
                self._on_token(token)
        self._is_past_prompt = True

    def end(self) -> None:
        """Nothing is held back."""
