"""Calls a CLIP, VAE and MODEL as ComfyUI 0.37's two Qwen-Image 2.1 nodes do, for a ComfyUI that lacks them."""

import math

import comfy.utils
import node_helpers
import torch
from comfy_api.latest import io

GRID = 32
LATENT_CHANNELS, LATENT_RATIO = 64, 16
PICTURE_NAMES = [f"image_{number}" for number in range(1, 17)]


def _fitted(picture, resolution):
    """[1, H, W, C] with about `resolution` squared pixels, or its own number for 0, and sides on the grid."""
    sides = picture.shape[1:3]
    scale = resolution / math.sqrt(math.prod(sides)) if resolution else 1
    height, width = (max(1, round(side * scale / GRID)) * GRID for side in sides)
    if (height, width) == sides:
        return picture
    return comfy.utils.common_upscale(picture.movedim(-1, 1), width, height, "lanczos", "disabled").movedim(1, -1)


def _over_white(picture):
    return torch.lerp(torch.ones(3), picture[..., :3], picture[..., 3:]) if picture.shape[-1] == 4 else picture


class TextEncodeQwenImage21(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        pictures = io.Autogrow.TemplateNames(io.Image.Input("image"), names=PICTURE_NAMES, min=0)
        return io.Schema(
            node_id=cls.__name__,
            inputs=[
                io.Clip.Input("clip"),
                io.String.Input("prompt"),
                io.String.Input("negative_prompt"),
                io.Vae.Input("vae", optional=True),
                io.Int.Input("resolution", default=1024, min=0, max=4096, step=GRID),
                io.Autogrow.Input("images", template=pictures),
            ],
            outputs=[io.Conditioning.Output("positive"), io.Conditioning.Output("negative"), io.Latent.Output()],
        )

    @classmethod
    def execute(cls, clip, prompt, negative_prompt, resolution, images, vae=None):
        pictures = [_fitted(images[name][:1], resolution) for name in PICTURE_NAMES if images.get(name) is not None]
        latents = [] if vae is None else [vae.encode(picture) for picture in pictures]
        seen = [_over_white(picture) for picture in pictures]

        def encode(text):
            tokens = clip.tokenize(text, images=seen, keep_vision=not latents, prevent_empty_text=True)
            references = {"reference_latents": latents} if latents else {}
            encoded = clip.encode_from_tokens_scheduled(tokens)
            return node_helpers.conditioning_set_values(encoded, references, append=True)

        height, width = pictures[0].shape[1:3] if pictures else (resolution or 1024,) * 2
        empty = torch.zeros(1, LATENT_CHANNELS, height // LATENT_RATIO, width // LATENT_RATIO)
        return io.NodeOutput(encode(prompt), encode(negative_prompt), {"samples": empty})


class QwenImage21Cache(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        return io.Schema(
            node_id=cls.__name__,
            inputs=[
                io.Model.Input("model"),
                io.Combo.Input("device", options=["auto", "gpu", "cpu", "off"]),
                io.Combo.Input("dtype", options=["default", "int8", "int4"]),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model, device, dtype):
        model = model.clone()
        model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": device, "dtype": dtype}
        return io.NodeOutput(model)
