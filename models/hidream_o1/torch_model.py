"""Core's HiDream-O1 transformer with the authors' deepstack features, fed the same context as the MLX model."""

from functools import partial
from typing import Any

import torch
from comfy.ldm.hidream_o1.model import BottleneckPatchEmbed, HiDreamO1Transformer
from comfy.text_encoders.qwen3vl import Qwen3VLVisionModel

from ...families import IMAGE_PAD_ID
from .context import Context, Pictures
from .tensors import HiDreamO1


class _Tower(Qwen3VLVisionModel):
    """Returns the tokens alone, as core's transformer expects, and keeps the features of the same images."""

    features: tuple[torch.Tensor, ...] = ()

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        result = super().forward(*inputs)
        tokens, features = result if isinstance(result, tuple) else (result, ())
        self.features = tuple(features)
        return tokens


class Transformer(HiDreamO1Transformer):
    def __init__(self, architecture: HiDreamO1, operations: Any, dtype: Any = None, device: Any = None, **config: Any):
        decoder, tower = architecture.decoder, architecture.tower
        text_config = decoder.config() | {
            "head_dim": decoder.head_width,
            "rms_norm_eps": decoder.eps,
            "rope_theta": decoder.theta,
            "rope_dims": list(decoder.rope_sections),
        }
        placement = {"dtype": dtype, "device": device}
        super().__init__(
            operations=operations, text_config_overrides=text_config, vision_config_overrides={"depth": 0}, **placement
        )
        self.x_embedder = BottleneckPatchEmbed(
            pca_dim=architecture.bottleneck, embed_dim=decoder.width, ops=operations, **placement
        )
        self.visual = None
        if tower is not None:
            self.vision_config: dict[str, Any] = self.vision_config | {
                "hidden_size": tower.width,
                "intermediate_size": tower.mlp_width,
                "depth": tower.depth,
                "num_heads": tower.heads,
                "patch_size": tower.patch,
                "num_position_embeddings": tower.positions,
                "deepstack_visual_indexes": tower.deepstack_blocks,
            }
            self.visual = _Tower(self.vision_config, ops=operations, **placement)
        self._reference_inputs: dict[Pictures, dict[str, torch.Tensor]] = {}

    def clear_kv_cache(self) -> None:
        super().clear_kv_cache()
        self._reference_inputs = {}
        if self.visual is not None:
            self.visual.features = ()

    def _forward(
        self, x: torch.Tensor, timesteps: torch.Tensor, text: Any, options: Any, *, prompt_context: Context, **_: Any
    ) -> torch.Tensor:
        ids = torch.tensor(prompt_context.ids, device=x.device)
        positions = torch.from_numpy(prompt_context.positions(*x.shape[-2:])).T[None].to(x.device)
        inputs = {"input_ids": ids.expand(len(x), -1), "position_ids": positions, "ar_len": len(ids) - 1}
        if prompt_context.pictures is None or self.visual is None:
            return super()._forward(x, timesteps, text, options, **inputs)

        references = self._references(prompt_context.pictures, x)
        inputs |= references | {"ref_patches": references["ref_patches"].expand(len(x), -1, -1)}
        pads = (ids == IMAGE_PAD_ID).nonzero()[:, 0]
        layers = self.language_model.layers[: len(self.visual.deepstack_visual_indexes)]
        hooks = [
            layer.register_forward_hook(partial(_add_features, self.visual, index, pads, positions.shape[-1]))
            for index, layer in enumerate(layers)
        ]
        try:
            return super()._forward(x, timesteps, text, options, **inputs)
        finally:
            for hook in hooks:
                hook.remove()

    def _references(self, pictures: Pictures, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """The same tensors at every step, since core's caches know them by identity."""
        if pictures not in self._reference_inputs and (vision := pictures.references.vision):
            side = self.patch_size
            patches = [
                torch.from_numpy(pixels).unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4).flatten(2)
                for pixels in pictures.pixels
            ]
            self._reference_inputs[pictures] = {
                "ref_patches": torch.cat([each.flatten(0, 1) for each in patches])[None].to(x),
                "ref_pixel_values": torch.from_numpy(vision.pixel_values).to(x),
                "ref_image_grid_thw": torch.from_numpy(vision.image_grid_thw),
            }
        return self._reference_inputs[pictures]


def _add_features(
    tower: _Tower, index: int, pads: torch.Tensor, length: int, layer: Any, inputs: Any, output: Any
) -> None:
    hidden = output[0]
    if hidden.shape[1] == length:  # a shorter pass starts after the cached prompt, which holds the pads
        hidden[:, pads] += tower.features[index].to(hidden)
