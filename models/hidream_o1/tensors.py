"""HiDream-O1: Qwen3-VL with pixel patches in and out."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from ...checkpoints.architecture import TIME_FEATURES, Denoiser, Shapes, linear, under
from ...checkpoints.config import Config
from ...checkpoints.qwen import Decoder, Tower, settings_of
from ...checkpoints.source import Shape
from ...families import HIDREAM_O1

PATCH_VALUES = 3 * HIDREAM_O1.token_side**2


@dataclass(frozen=True)
class HiDreamO1(Denoiser):
    decoder: Decoder = field(default_factory=Decoder)
    tower: Tower | None = field(default_factory=Tower)  # without one, the model takes no references
    bottleneck: int = 1024

    family = HIDREAM_O1
    signature = ("t_embedder1.mlp.0.weight", "x_embedder.proj1.weight")
    renames = (  # mlx-community's
        (r"^language_model\.model\.", "language_model."),
        (r"^vision_tower\.", "visual."),
        (r"^t_embedder1\.fc1", "t_embedder1.mlp.0"),
        (r"^t_embedder1\.fc2", "t_embedder1.mlp.2"),
    )
    ignored_prefixes = ("lm_head.", "language_model.lm_head.")
    released_depths: ClassVar = {4096: 36}
    lookalikes = ((("double_stream_blocks.", "caption_projection."), "HiDream-I1, not HiDream-O1"),)
    text_width = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", self.decoder.width)
        object.__setattr__(self, "mlp_width", self.decoder.mlp_width)

    @classmethod
    def from_shapes(cls, shapes: Shapes, config: Config) -> "HiDreamO1":
        return cls(
            Decoder.from_shapes(shapes, "language_model", config),
            Tower.from_shapes(shapes, "visual", config),
            shapes["x_embedder.proj1.weight"][0],
        )

    def shapes(self) -> dict[str, Shape]:
        return (
            under("language_model", self.decoder.shapes())
            | (under("visual", self.tower.shapes(self.width)) if self.tower else {})
            | linear("t_embedder1.mlp.0", self.width, TIME_FEATURES, bias=True)
            | linear("t_embedder1.mlp.2", self.width, self.width, bias=True)
            | linear("x_embedder.proj1", self.bottleneck, PATCH_VALUES)
            | linear("x_embedder.proj2", self.width, self.bottleneck, bias=True)
            | linear("final_layer2.linear", PATCH_VALUES, self.width, bias=True)
        )

    @property
    def fault(self) -> str | None:
        return self.tower.fault if self.tower else None

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.decoder, self.tower)

    def is_resident(self, name: str) -> bool:
        return not name.startswith(("visual.", "language_model.embed_tokens."))

    def cached_values(self, text_tokens: int, reference_tokens: int) -> int:
        return self.decoder.cache_values(text_tokens) + reference_tokens * self.width


ARCHITECTURE = HiDreamO1
SMALL = (HiDreamO1(Decoder(128, 384, depth=3, heads=4, key_heads=1, vocabulary=256), tower=None, bottleneck=64),)
