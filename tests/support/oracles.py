"""Other people's models, built from tensors named as in ComfyUI's single files. Their own converters rename them.

With `tensors=None` a model stays on the meta device, which is enough to read its names and shapes at any size.
"""

import comfy.ops
import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.krea2.model import SingleStreamDiT
from comfy.ldm.lumina.model import NextDiT
from comfy.ldm.qwen_image import model as core_qwen
from comfy.model_detection import detect_unet_config
from diffusers import (
    Flux2Transformer2DModel,
    Flux3Transformer2DModel,
    Krea2Transformer2DModel,
    QwenImage21Transformer2DModel,
    QwenImageTransformer2DModel,
    ZImageTransformer2DModel,
)
from diffusers.loaders import single_file_utils as converters
from diffusers.models.transformers import transformer_flux2, transformer_z_image
from transformers import (
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
)

HEAD = 128


def _filled(build, tensors):
    with torch.device("meta" if tensors is None else "cpu"):
        model = build()
    if tensors is not None:
        model.load_state_dict(tensors, assign=True)
    return model.eval().requires_grad_(False)


def _renamed(converter, tensors):
    return None if tensors is None else converter(dict(tensors))


def core_z_image(architecture, tensors):
    """Core knows Z-Image by its width of 3840, so it cannot detect a smaller one."""
    heads = architecture.width // HEAD
    return _filled(
        lambda: NextDiT(
            in_channels=16,
            dim=architecture.width,
            n_layers=architecture.depth,
            n_heads=heads,
            n_kv_heads=heads,
            ffn_dim_multiplier=architecture.mlp_width / architecture.width,
            qk_norm=True,
            cap_feat_dim=architecture.text_width,
            axes_dims=[32, 48, 48],
            rope_theta=256.0,
            z_image_modulation=True,
            time_scale=1000.0,
            pad_tokens_multiple=32,
            operations=comfy.ops.disable_weight_init,
        ),
        tensors,
    )


def core_flux2_klein(architecture, tensors):
    headers = {name: torch.empty(shape, device="meta") for name, shape in architecture.shapes().items()}
    return _filled(lambda: Flux(**detect_unet_config(headers, ""), operations=comfy.ops.disable_weight_init), tensors)


def diffusers_z_image(architecture, tensors):
    def build():
        heads = architecture.width // HEAD
        model = ZImageTransformer2DModel(
            dim=architecture.width,
            n_layers=architecture.depth,
            n_heads=heads,
            n_kv_heads=heads,
            cap_feat_dim=architecture.text_width,
        )
        # diffusers has no settings for these two widths.
        model.t_embedder = transformer_z_image.TimestepEmbedder(256, architecture.time_width)
        for block in (*model.context_refiner, *model.noise_refiner, *model.layers):
            block.feed_forward = transformer_z_image.FeedForward(architecture.width, architecture.mlp_width)
        return model

    return _filled(build, _renamed(converters.convert_z_image_transformer_checkpoint_to_diffusers, tensors))


def diffusers_flux2_klein(architecture, tensors):
    model = _filled(
        lambda: Flux2Transformer2DModel(
            num_layers=architecture.double_depth,
            num_single_layers=architecture.single_depth,
            num_attention_heads=architecture.width // HEAD,
            joint_attention_dim=architecture.text_width,
            guidance_embeds=False,
        ),
        _renamed(converters.convert_flux2_transformer_checkpoint_to_diffusers, tensors and with_scales(tensors)),
    )
    # These follow the KV variant's rule when asked to, and are the plain ones otherwise.
    for block in model.transformer_blocks:
        block.attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    for block in model.single_transformer_blocks:
        block.attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())
    return model


def with_scales(tensors):
    """klein's tensors as Black Forest Labs name them."""
    return {name.replace("_norm.weight", "_norm.scale"): tensor for name, tensor in tensors.items()}


def diffusers_qwen_image_21(architecture, tensors):
    return _filled(
        lambda: QwenImage21Transformer2DModel(
            num_layers=architecture.depth,
            num_attention_heads=architecture.width // HEAD,
            context_in_dim=architecture.text_width,
        ),
        _renamed(converters.convert_qwen_image21_transformer_checkpoint_to_diffusers, tensors),
    )


def core_krea_2(architecture, tensors):
    fusion_heads = architecture.fusion_width // architecture.fusion_head_width
    return _filled(
        lambda: SingleStreamDiT(
            features=architecture.width,
            txtdim=architecture.fusion_width,
            heads=architecture.width // HEAD,
            kvheads=architecture.key_heads,
            layers=architecture.depth,
            txtheads=fusion_heads,
            txtkvheads=fusion_heads,
            operations=comfy.ops.disable_weight_init,
        ),
        tensors,
    )


def diffusers_krea_2(architecture, tensors):
    fusion_heads = architecture.fusion_width // architecture.fusion_head_width
    return _filled(
        lambda: Krea2Transformer2DModel(
            num_layers=architecture.depth,
            num_attention_heads=architecture.width // HEAD,
            num_key_value_heads=architecture.key_heads,
            intermediate_size=architecture.mlp_width,
            text_hidden_dim=architecture.fusion_width,
            text_num_attention_heads=fusion_heads,
            text_num_key_value_heads=fusion_heads,
            text_intermediate_size=architecture.fusion_mlp_width,
        ),
        _renamed(converters.convert_krea2_transformer_checkpoint_to_diffusers, tensors),
    )


def diffusers_flux3_klein(architecture, tensors):
    return _filled(
        lambda: Flux3Transformer2DModel(
            num_layers=architecture.early_depth,
            num_single_layers=architecture.joint_depth,
            num_attention_heads=architecture.width // HEAD,
            joint_attention_dim=architecture.text_width,
            flow_map=architecture.is_flow_map,
        ),
        _renamed(converters.convert_flux3_transformer_checkpoint_to_diffusers, tensors and with_split_qkv(tensors)),
    )


def with_split_qkv(tensors):
    """FLUX 3 klein's tensors as its authors store them."""
    split = {}
    for name, tensor in with_scales(tensors).items():
        names = [name.replace(".qkv.", f".{part}_proj.") for part in "qkv"] if ".qkv." in name else [name]
        split |= zip(names, (each.clone() for each in tensor.chunk(len(names))), strict=True)
    return split


def _qwen_image_sizes(architecture):
    heads = architecture.width // HEAD
    return {
        "num_layers": architecture.depth,
        "num_attention_heads": heads,
        "joint_attention_dim": architecture.text_width,
    }


def core_qwen_image(architecture, tensors):
    sizes = _qwen_image_sizes(architecture)
    return _filled(
        lambda: core_qwen.QwenImageTransformer2DModel(**sizes, operations=comfy.ops.disable_weight_init), tensors
    )


def diffusers_qwen_image(architecture, tensors):
    sizes = _qwen_image_sizes(architecture)
    return _filled(lambda: QwenImageTransformer2DModel(**sizes, zero_cond_t=architecture.has_clean_references), tensors)


def _decoder_settings(decoder, **rope):
    return decoder.config() | {"head_dim": HEAD, "rope_parameters": {"rope_type": "default", **rope}}


def transformers_qwen3(architecture, tensors):
    """Without a head of its own, it uses the embedding table, as Qwen3-4B does."""
    config = Qwen3Config(**_decoder_settings(architecture.decoder, rope_theta=1e6))
    tied = tensors and {"lm_head.weight": tensors["model.embed_tokens.weight"], **tensors}
    return _filled(lambda: Qwen3ForCausalLM(config), tied)


def transformers_qwen3_vl(architecture, tensors):
    tower = architecture.tower
    config = Qwen3VLConfig(
        text_config=_decoder_settings(
            architecture.decoder, rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True
        ),
        vision_config={
            "depth": tower.depth,
            "hidden_size": tower.width,
            "intermediate_size": tower.mlp_width,
            "num_heads": tower.heads,
            "num_position_embeddings": tower.positions,
            "out_hidden_size": architecture.decoder.width,
            "deepstack_visual_indexes": list(tower.deepstack_blocks),
        },
    )
    tied = tensors and {"lm_head.weight": tensors["model.embed_tokens.weight"], **with_language_model(tensors)}
    return _filled(lambda: Qwen3VLForConditionalGeneration(config), tied)


def transformers_qwen25_vl(architecture, tensors):
    tower = architecture.tower
    config = Qwen2_5_VLConfig(
        text_config=_decoder_settings(architecture.decoder, rope_theta=1e6, mrope_section=[16, 24, 24])
        | {"rms_norm_eps": 1e-6},
        vision_config={
            "depth": tower.depth,
            "hidden_size": tower.width,
            "intermediate_size": tower.mlp_width,
            "num_heads": tower.heads,
            "out_hidden_size": architecture.decoder.width,
        },
    )
    tied = tensors and {"lm_head.weight": tensors["model.embed_tokens.weight"], **with_language_model(tensors)}
    return _filled(lambda: Qwen2_5_VLForConditionalGeneration(config), tied)


def transformers_encoder(architecture, tensors):
    kinds = {"Qwen3": transformers_qwen3, "Qwen3-VL": transformers_qwen3_vl, "Qwen2.5-VL": transformers_qwen25_vl}
    return kinds[architecture.kind](architecture, tensors)


def with_language_model(tensors):
    """A VL model's tensors as transformers names them."""

    def renamed(name):
        is_decoder = name.startswith("model.") and not name.startswith("model.visual.")
        return name.replace("model.", "model.language_model.", 1) if is_decoder else name

    return {renamed(name): tensor for name, tensor in tensors.items()}
