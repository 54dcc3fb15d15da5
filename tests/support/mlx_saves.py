"""Folders as mflux saves them, by its own models, renaming and saver."""

import sys
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from dev_setup import PEERS
from mlx.utils import tree_flatten

from support import oracles
from support.tiny_flux_vae import tiny_flux_vae
from support.tiny_qwen_vae import tiny_qwen_vae
from support.tiny_wan_vae import tiny_wan_vae

_VAES = {
    "z_image": partial(tiny_flux_vae, "z_image"),
    **dict.fromkeys(("flux2_klein", "flux3_klein"), partial(tiny_flux_vae, "flux2_klein")),
    "qwen_image_21": tiny_qwen_vae,
    **dict.fromkeys(("krea_2", "qwen_image"), tiny_wan_vae),
}

sys.path.append(str(PEERS))
needs_mflux = pytest.mark.skipif(sys.version_info < (3, 11), reason="mflux needs Python 3.11")


def rounded(tensors, bits, group=64, mode="affine"):
    """What is left of float32 tensors after `nn.quantize`, which takes every linear layer and embedding table."""

    def through_mlx(tensor):
        parts = mx.quantize(mx.array(tensor.numpy()), group, bits, mode)
        return torch.tensor(np.array(mx.dequantize(*parts, group_size=group, bits=bits, mode=mode, dtype=mx.float32)))

    chosen = (name for name, each in tensors.items() if name.endswith(".weight") and _is_quantised(each, group))
    return tensors | {name: through_mlx(tensors[name]) for name in chosen}


def _is_quantised(weight, group):
    return weight.ndim == 2 and weight.shape[1] % group == 0


def arrays(tensors):
    return {name: mx.array(tensor.numpy()) for name, tensor in tensors.items()}


def save(module, folder, bits):
    """`folder` gets 0.safetensors and the index."""
    from mflux.models.common.weights.saving.model_saver import ModelSaver

    if bits:
        nn.quantize(
            module,
            64,
            bits,
            class_predicate=lambda _, layer: hasattr(layer, "to_quantized") and _is_quantised(layer.weight, 64),
        )
    ModelSaver._save_weights(str(folder.parent), bits, module, folder.name)


def filled(module, model, mapping):
    from mflux.models.common.weights.mapping.weight_mapper import WeightMapper

    module.update(WeightMapper.apply_mapping(arrays(model.state_dict()), mapping, 36, 36), strict=False)
    return module


def _loaded(module, model):
    """Where the names are the same."""
    wanted = dict(tree_flatten(module.parameters()))
    return module.load_weights([each for each in arrays(model.state_dict()).items() if each[0] in wanted], strict=False)


def mflux_parts(files, denoiser, encoder):
    """mflux's denoiser, text encoder and VAE with these tensors. Qwen-Image 2.1's are those for text to image."""
    from bench.peer_mflux import MAPPINGS, set_precision, transformer
    from mflux.models.flux2.model.flux2_text_encoder.qwen3_text_encoder import Qwen3TextEncoder
    from mflux.models.flux2.model.flux2_vae.vae import Flux2VAE
    from mflux.models.krea2.model.krea2_text_encoder.text_encoder import Krea2TextEncoder
    from mflux.models.qwen21.model.qwen21_text_encoder.qwen21_text_encoder import Qwen21TextEncoder
    from mflux.models.qwen21.model.qwen21_vae.qwen21_vae import Qwen21VAE
    from mflux.models.z_image.model.z_image_text_encoder.text_encoder import TextEncoder
    from mflux.models.z_image.model.z_image_vae.vae import VAE

    set_precision("float32")
    mapping, sizes = MAPPINGS[files.family], files.encoder.decoder.config()
    theirs = diffusers_parts(files, denoiser, encoder)
    decoder = theirs["text_encoder"].model
    if files.family == "krea_2":
        return {
            "transformer": filled(
                transformer(files.architecture), theirs["transformer"], mapping.get_transformer_mapping_diffusers()
            ),
            "text_encoder": _loaded(Krea2TextEncoder(**sizes), decoder.language_model),
            "vae": mflux_wan_vae(theirs["vae"]),
        }
    if files.family == "qwen_image":
        return {
            "transformer": filled(
                transformer(files.architecture), theirs["transformer"], mapping.get_transformer_mapping()
            ),
            "text_encoder": _mflux_qwen25_vl(files.encoder, encoder, mapping.get_text_encoder_mapping()),
            "vae": mflux_wan_vae(theirs["vae"]),
        }
    if files.family == "flux3_klein":
        pruned = Qwen3TextEncoder(**sizes | {"num_hidden_layers": 32, "rope_theta": 5e6})
        return {
            "transformer": filled(
                transformer(files.architecture), theirs["transformer"], mapping.get_transformer_mapping()
            ),
            "text_encoder": _loaded(pruned, decoder.language_model),
            "vae": filled(Flux2VAE(), theirs["vae"], mapping.get_vae_mapping()),
        }
    encoder_class, vae_class = {
        "z_image": (TextEncoder, VAE),
        "flux2_klein": (Qwen3TextEncoder, Flux2VAE),
        "qwen_image_21": (Qwen21TextEncoder, Qwen21VAE),
    }[files.family]
    return {
        "transformer": filled(
            transformer(files.architecture), theirs["transformer"], mapping.get_transformer_mapping()
        ),
        "text_encoder": filled(encoder_class(**sizes), theirs["text_encoder"], mapping.get_text_encoder_mapping()),
        "vae": filled(vae_class(), theirs["vae"], mapping.get_vae_mapping()),
    }


def _mflux_qwen25_vl(encoder, tensors, mapping):
    """Its sizes are fixed, but only the number of its blocks has to fit the weights that replace its own."""
    from mflux.models.common.weights.mapping.weight_mapper import WeightMapper
    from mflux.models.qwen.model.qwen_text_encoder.qwen_encoder import QwenEncoder
    from mflux.models.qwen.model.qwen_text_encoder.qwen_vision_transformer import VisionTransformer

    module = nn.Module()
    module.encoder = QwenEncoder(num_hidden_layers=encoder.decoder.depth)
    module.encoder.visual = VisionTransformer(depth=encoder.tower.depth)
    named = arrays({name.replace("model.visual.", "visual."): each for name, each in tensors.items()})
    return module.update(WeightMapper.apply_mapping(named, mapping, 36, 36), strict=False)


def mflux_wan_vae(vae):
    """mflux's VAE for Krea 2 and Qwen-Image, with the tensors of diffusers' `vae`."""
    from mflux.models.krea2.weights.krea2_weight_mapping import Krea2WeightMapping
    from mflux.models.qwen.model.qwen_vae.qwen_vae import QwenVAE

    return filled(QwenVAE(), vae, Krea2WeightMapping.get_vae_mapping())


def mflux_editing_encoder(encoder, tensors):
    """Qwen3-VL with its tower, as mflux has it for editing with Qwen-Image 2.1."""
    from mflux.models.qwen21.model.qwen21_text_encoder.text_encoder import QwenImage21TextEncoder
    from mflux.models.qwen21.weights.qwen_image21_weight_definition import QwenImage21WeightDefinition as definition

    theirs = oracles.transformers_qwen3_vl(encoder, tensors)
    config = theirs.config.to_dict()
    rope = config["text_config"]["rope_parameters"]
    config["text_config"] |= {"rope_theta": rope["rope_theta"], "rope_scaling": rope}
    renamed = {definition.text_key(name): array for name, array in arrays(theirs.state_dict()).items()}
    weights = [(name, definition.text_weight(name, array)) for name, array in renamed.items()]
    return QwenImage21TextEncoder(config).load_weights(weights, strict=False)


def diffusers_parts(files, denoiser, encoder):
    """diffusers' and transformers' models, by the folders that a pipeline saves them in."""
    return {
        "transformer": getattr(oracles, f"diffusers_{files.family}")(files.architecture, denoiser),
        "text_encoder": oracles.transformers_encoder(files.encoder, encoder),
        "vae": _VAES[files.family](),
    }
