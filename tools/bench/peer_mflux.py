"""mflux's own models at our dimensions and on our weights, called as its pipelines call them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from comfy_server import REPOSITORY
from mflux.models.common.config import ModelConfig
from mflux.models.common.config.config import Config
from mflux.models.common.tokenizer import LanguageTokenizer
from mflux.models.common.weights.mapping.weight_mapper import WeightMapper
from mflux.models.flux2.latent_creator.flux2_latent_creator import Flux2LatentCreator
from mflux.models.flux2.model.flux2_text_encoder.prompt_encoder import Flux2PromptEncoder
from mflux.models.flux2.model.flux2_transformer.transformer import Flux2Transformer
from mflux.models.flux2.variants.txt2img.flux2_klein import Flux2Klein
from mflux.models.flux2.weights.flux2_weight_mapping import Flux2WeightMapping
from mflux.models.flux3.latent_creator.flux3_latent_creator import Flux3LatentCreator
from mflux.models.flux3.model.flux3_text_encoder.prompt_encoder import Flux3PromptEncoder
from mflux.models.flux3.model.flux3_transformer.flux3_transformer import Flux3Transformer
from mflux.models.flux3.weights.flux3_weight_mapping import Flux3WeightMapping
from mflux.models.krea2.model.krea2_transformer.transformer import Krea2Transformer
from mflux.models.krea2.weights.krea2_weight_mapping import Krea2WeightMapping
from mflux.models.qwen.model.qwen_transformer.qwen_transformer import QwenTransformer
from mflux.models.qwen.weights.qwen_weight_mapping import QwenWeightMapping
from mflux.models.qwen21.model.qwen21_transformer.qwen21_transformer import Qwen21Transformer
from mflux.models.qwen21.weights.qwen21_weight_mapping import Qwen21WeightMapping
from mflux.models.z_image.model.z_image_text_encoder.text_encoder import TextEncoder
from mflux.models.z_image.model.z_image_transformer.transformer import ZImageTransformer
from mflux.models.z_image.variants.z_image import ZImage
from mflux.models.z_image.weights.z_image_weight_mapping import ZImageWeightMapping
from transformers import PreTrainedTokenizerFast

from qwenbridge.checkpoints.architecture import HEAD_WIDTH, other_names_of, translate
from qwenbridge.checkpoints.qwen import Decoder
from qwenbridge.engine.patches import from_patches

from .jobs import Job

Step = Callable[[mx.array, float, mx.array], mx.array]  # latent [C, H, W], sigma and text [1, T, width] to velocity

MAPPINGS = {
    "z_image": ZImageWeightMapping,
    "flux2_klein": Flux2WeightMapping,
    "qwen_image_21": Qwen21WeightMapping,
    "krea_2": Krea2WeightMapping,
    "flux3_klein": Flux3WeightMapping,
    "qwen_image": QwenWeightMapping,
}


def set_precision(precision: str) -> mx.Dtype:
    ModelConfig.precision = getattr(mx, precision)
    return ModelConfig.precision


def transformer(architecture: Any) -> nn.Module:
    heads = architecture.width // HEAD_WIDTH
    if architecture.family.name == "z_image":
        return ZImageTransformer(
            dim=architecture.width,
            n_layers=architecture.depth,
            n_refiner_layers=architecture.refiner_depth,
            n_heads=heads,
            cap_feat_dim=architecture.text_width,
        )
    if architecture.family.name == "flux2_klein":
        return Flux2Transformer(
            num_layers=architecture.double_depth,
            num_single_layers=architecture.single_depth,
            num_attention_heads=heads,
            joint_attention_dim=architecture.text_width,
        )
    if architecture.family.name == "krea_2":
        fusion_heads = architecture.fusion_width // architecture.fusion_head_width
        return Krea2Transformer(
            features=architecture.width,
            txtdim=architecture.fusion_width,
            heads=heads,
            kvheads=architecture.key_heads,
            layers=architecture.depth,
            txtheads=fusion_heads,
            txtkvheads=fusion_heads,
        )
    if architecture.family.name == "flux3_klein":
        return Flux3Transformer(
            num_layers=architecture.early_depth,
            num_single_layers=architecture.joint_depth,
            num_attention_heads=heads,
            joint_attention_dim=architecture.text_width,
            flow_map=architecture.is_flow_map,
        )
    if architecture.family.name == "qwen_image":
        return QwenTransformer(
            num_layers=architecture.depth, num_attention_heads=heads, joint_attention_dim=architecture.text_width
        )
    return Qwen21Transformer(
        num_layers=architecture.depth, num_attention_heads=heads, context_in_dim=architecture.text_width
    )


def loaded_transformer(architecture: Any, path: Path) -> nn.Module:
    """Its weights stay lazy until they are used, as with mflux's loader."""
    mapping = MAPPINGS[architecture.family.name].get_transformer_mapping()
    return _filled(transformer(architecture), dict(_diffusers_named(architecture, _tensors(path))), mapping)


def loaded_z_image_encoder(decoder: Decoder, path: Path) -> nn.Module:
    mapping = ZImageWeightMapping.get_text_encoder_mapping()
    return _filled(TextEncoder(**decoder.config()), _tensors(path), mapping)


def tokenizer(template: str = "{}", pad: str = "<|endoftext|>") -> LanguageTokenizer:
    """With the settings of mflux's Z-Image: padded to 512 tokens."""
    vocabulary = str(REPOSITORY / "tokenizer_data" / "tokenizer.json")
    return LanguageTokenizer(PreTrainedTokenizerFast(tokenizer_file=vocabulary, pad_token=pad), 512, template=template)


def quantised(module: nn.Module, bits: int) -> nn.Module:
    def is_quantised(_: str, layer: nn.Module) -> bool:
        return hasattr(layer, "to_quantized") and layer.weight.shape[1] % 64 == 0

    nn.quantize(module, bits=bits, class_predicate=is_quantised)
    return module


@contextmanager
def stepping(job: Job, model: Any) -> Iterator[Step]:
    """Text to image with all that mflux has for speed, such as Qwen-Image 2.1's packed weights and cache."""
    if job.family == "z_image":
        predict = ZImage._predict(model)
        yield lambda latent, sigma, text: predict(
            latent[:, None], mx.array([1 - sigma]), mx.array([sigma]), text.squeeze(0), None, 0.0
        ).squeeze(1)
    elif job.family == "flux2_klein":
        predict = Flux2Klein._predict(model)
        cells, words = klein_positions(job)
        yield (
            lambda latent, sigma, text: (
                predict(tokens(latent), cells, text, words, None, None, 1.0, mx.array(1000 * sigma))
                .squeeze(0)
                .T.reshape(latent.shape)
            )
        )
    elif job.family == "krea_2":
        yield lambda latent, sigma, text: model(latent[None], mx.array([sigma]), text).squeeze(0)
    elif job.family == "flux3_klein":
        cells = Flux3LatentCreator.prepare_ids(*job.latent().shape[1:])
        words = Flux3PromptEncoder.prepare_text_ids(job.text_tokens)
        yield (
            lambda latent, sigma, text: (
                model(
                    tokens(latent),
                    cells,
                    text,
                    words,
                    mx.array([sigma]),
                    mx.array([sigma / 2]) if model.flow_map else None,
                )
                .squeeze(0)
                .T.reshape(latent.shape)
            )
        )
    elif job.family == "qwen_image":
        config, mask = Config(ModelConfig.qwen_image(), width=job.side, height=job.side), mx.ones((1, job.text_tokens))
        mx.eval(mask)
        yield lambda latent, sigma, text: from_patches(
            model(float(sigma), config, _patches(latent)[None], text, mask).squeeze(0), latent.shape
        )
    else:
        config = Config(ModelConfig.qwen_image_21(), width=job.side, height=job.side)
        with model.inference_projections():
            yield (
                lambda latent, sigma, text: (
                    model(float(sigma), config, tokens(latent), text).squeeze(0).T.reshape(latent.shape)
                )
            )


def tokens(latent: mx.array) -> mx.array:
    return latent.flatten(1).T[None]


def _patches(latent: mx.array) -> mx.array:
    channels, height, _ = latent.shape
    return latent.reshape(channels, height // 2, 2, -1, 2).transpose(1, 3, 0, 2, 4).reshape(-1, 4 * channels)


def klein_positions(job: Job, time: int = 0) -> tuple[mx.array, mx.array]:
    """Of a picture's cells, and of the text's rows."""
    cells = Flux2LatentCreator.prepare_grid_ids(job.latent()[None], t_coord=time)
    return cells, Flux2PromptEncoder.prepare_text_ids(np.empty((1, job.text_tokens, 1)))


def _tensors(path: Path) -> dict[str, mx.array]:
    stored: Any = mx.load(str(path))
    return {name: array.astype(ModelConfig.precision) for name, array in stored.items()}


def _diffusers_named(architecture: Any, tensors: dict[str, mx.array]) -> Iterator[tuple[str, mx.array]]:
    for name, array in tensors.items():
        module, dot, ending = name.rpartition(".")
        swapped = [other for own, to in architecture.swapped_names.items() if (other := translate(module, own, to))]
        if swapped:
            array = mx.roll(array, len(array) // 2, axis=0)
        modules = swapped or [part.name for part in other_names_of(architecture, module, len(array))] or [module]
        parts = mx.split(array, len(modules)) if len(modules) > 1 else [array]
        yield from ((other + dot + ending, part) for other, part in zip(modules, parts, strict=True))


def _filled(module: nn.Module, tensors: dict[str, mx.array], mapping: list[Any]) -> nn.Module:
    module.update(WeightMapper.apply_mapping(tensors, mapping, num_blocks=36, num_layers=36), strict=False)
    return module
