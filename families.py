"""What sets each model family apart, as one table, and the limits that hold for all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal

from .errors import QwenBridgeError

MAX_PROMPT_TOKENS = 8192
MAX_REFERENCES = 16
MAX_REFERENCE_PIXELS = 100_000_000
MAX_REFERENCE_ASPECT = 200
MAX_PICTURE_SIDE = 4096
MAX_LAYOUT_BOXES = 64

PAD_ID = 151643  # <|endoftext|>
TURN_START_ID = 151644  # <|im_start|>
TURN_END_ID = 151645  # <|im_end|>
IMAGE_PAD_ID = 151655
TIMESTEP_ID = 151673  # HiDream-O1's <|tms_token|>

NAG_NODE = "NAGuidance"  # the stock Normalized Attention Guidance
# In ComfyUI's conditionings: the key of a reference method, and the method that puts references at sigma 0.
METHOD_KEY, CLEAN_REFERENCES = "reference_latents_method", "index_timestep_zero"

_EXTENSION = ".safetensors"
_USER_TURN = "<|im_start|>user\n"
_ASSISTANT_TURN = "<|im_end|>\n<|im_start|>assistant\n"
_DRAW = "<|boi_token|><|tms_token|>"
_VISION_BLOCK = "<|vision_start|><|image_pad|><|vision_end|>"
_DESCRIBE = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)
_DESCRIBE_AN_EDIT = (
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain "
    "how the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consistency with the original input where appropriate."
)


@dataclass(frozen=True)
class Template:
    """The chat text around a prompt: `opening`, a marker for each image, the prompt, `closing`."""

    opening: str
    closing: str
    empty_prompt: str = ""  # what stands in for no text at all
    image_marker: str | None = None  # `{number}` counts from 1; None where images never enter the text
    image_separator: str = ""
    # For a denoiser that reads ids: the end of `closing` that tells it to draw, and that text's last id.
    cue: str = ""
    cue_id: int | None = None
    opening_with_images: str | None = None  # where that is another


@dataclass(frozen=True)
class EncoderUse:
    """How a family turns a Qwen decoder's hidden states into conditioning."""

    kind: Literal["Qwen3", "Qwen3-VL", "Qwen2.5-VL"]
    # Layers whose outputs are joined per token: counted from 1, or from the end as in a list.
    layers: tuple[int, ...]
    other_kind: str | None = None  # that ComfyUI takes in its place: the same decoder, with or without a tower
    final_norm: bool = False  # whether the decoder's last norm is applied to them
    padded_length: int = 0  # pad tokens up to this length are encoded and kept, while their keys are masked
    # Hidden states that are cut from the front: those of so many whole chat turns, then of so many more tokens.
    dropped_turns: int = 0
    dropped_tokens: int = 0
    padded_multiple: int = 1  # as `padded_length`, up to the next multiple
    pad_position: int | None = None  # that all pads share; None where each has its index
    drops_image_rows: bool = False  # the denoiser puts each reference's latent in their place
    resample: Literal["BICUBIC", "BILINEAR"] = "BICUBIC"  # how a stock node's image is brought to whole tokens

    @property
    def vision(self) -> bool:
        return self.kind != "Qwen3"

    @property
    def reads_pads(self) -> bool:
        return self.padded_length > 0 or self.padded_multiple > 1


@dataclass(frozen=True)
class HandOver:
    """For a family that ComfyUI 0.30.0 lacks. On torch, a newer ComfyUI loads its files by itself."""

    model_class: str  # in comfy.supported_models
    first_version: str


@dataclass(frozen=True)
class ControlUse:
    """For a family whose ControlNet runs on MLX."""

    official_file: str
    # The class of the patch that a stock node makes of it. None where ComfyUI 0.30.0 has none, and our node stands in.
    stock_patch: str | None = None


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    template: Template
    token_key: str  # under which core's tokenizer for this family returns its tokens
    trained_length: int | None  # in tokens, template included, without images; None where the authors set no length
    padding_side: Literal["left", "right"]
    encoder: EncoderUse | None  # None where the denoiser reads ids itself
    reference_rule: str | None  # its name in encoders/references.py
    latent_channels: int
    latent_scale: int  # pixels per latent cell
    token_side: int  # pixels per image token
    trained_sizes: tuple[tuple[int, int], ...]  # width, height; the first is the usual one
    reserve_bytes: int  # what quantize=auto leaves free beside the weights, for a picture of the usual size
    # Of one among several, in a prompt, with `{number}` from 1 or `{index}` from 0. None where the authors describe it.
    reference_name: str | None = None
    official_encoders: tuple[tuple[int, str], ...] = ()  # hidden width, file name
    official_vae: str | None = None  # None for a model that works on pixels
    vae_kind: str | None = None  # its VAE's folder in models/. Channels alone do not tell Wan's from Flux's
    vae_has_alpha: bool = False
    latent_rank: int = 4  # axes of a batch of latents: batch, channels, height, width, and time in a video VAE's
    bf16_files: tuple[str, ...] = ()  # the official unquantised models and encoders, without their extension
    clip_type: str | None = None  # the `type` with which Load CLIP loads its encoder
    stock_tokenizers: tuple[str, ...] = ()  # the class names of ComfyUI's own, by which a stock CLIP is known
    other_token_keys: tuple[tuple[int, str], ...] = ()  # by hidden width, where core names an encoder by its size
    tolerated_nodes: tuple[str, ...] = ()  # stock nodes that other families refuse on MLX, and this one takes
    hand_over: HandOver | None = None
    # As "module:name", the newest part of ComfyUI that the family builds on. Without it, start-up asks for an update.
    newest_part: str | None = None
    max_references: int = MAX_REFERENCES
    reference_method: str | None = None  # core's `reference_latents_method`, where the model has no default
    other_reference_methods: tuple[str, ...] = ()  # that it follows on MLX beside index, unless it tolerates them all
    reference_note: str = ""  # what else its references need
    first_edition: "Family | None" = None  # this row for an earlier variant, which takes references otherwise
    control: ControlUse | None = None

    @property
    def takes_nag(self) -> bool:
        return NAG_NODE in self.tolerated_nodes

    @property
    def token_values(self) -> int:
        """How many of a latent's numbers make one token."""
        return self.latent_channels * (self.token_side // self.latent_scale) ** 2

    @property
    def editions(self) -> tuple["Family", ...]:
        return (self, self.first_edition) if self.first_edition else (self,)

    def trained_length_with(self, images: int) -> int | None:
        return None if images else self.trained_length

    def encoder_key(self, width: int) -> str:
        """Core's name for this family's encoder of that hidden width. LoRA keys start with it."""
        return dict(self.other_token_keys).get(width, self.token_key)

    def encoder_width(self, text_width: int) -> int:
        """The hidden width of the encoder whose layers, joined, are `text_width` wide."""
        return text_width // len(self.encoder.layers) if self.encoder else 0

    def fitting_encoder(self, text_width: int) -> str:
        width, official = self.encoder_width(text_width), dict(self.official_encoders)
        unusual = f"an encoder of width {width} (the released models take {' or '.join(official.values())})"
        return official.get(width, unusual)

    def is_latent(self, shape: Sequence[int]) -> bool:
        """Of pictures: a time axis must have one frame."""
        return len(shape) == self.latent_rank and shape[1] == self.latent_channels and set(shape[2:-2]) <= {1}

    def latent_shape(self, batch: int, width: int, height: int) -> tuple[int, ...]:
        frames = (1,) * (self.latent_rank - 4)
        return batch, self.latent_channels, *frames, height // self.latent_scale, width // self.latent_scale

    def bf16_file(self, name: str) -> str:
        """The official unquantised file whose name is the most like `name`."""
        return get_close_matches(name.lower().removesuffix(_EXTENSION), self.bf16_files, n=1, cutoff=0)[0] + _EXTENSION

    def check_size(self, width: int, height: int, step: int) -> None:
        """Refuse a picture past the limit, or with a side that is no multiple of `step`."""
        given = f"The size is {width} x {height}."
        if max(width, height) > MAX_PICTURE_SIDE:
            raise QwenBridgeError(f"{given} The limit is {MAX_PICTURE_SIDE} x {MAX_PICTURE_SIDE}: make it smaller.")
        if width % step or height % step:
            nearest = " x ".join(str(max(1, round(side / step)) * step) for side in (width, height))
            raise QwenBridgeError(f"{given} {self.title} needs multiples of {step}: the nearest is {nearest}.")


def _after_system(text: str) -> str:
    return f"<|im_start|>system\n{text}<|im_end|>\n{_USER_TURN}"


def _both_ways(*sizes: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    return tuple(size for width, height in sizes for size in ((width, height), (height, width)))


HIDREAM_O1 = Family(
    name="hidream_o1",
    title="HiDream-O1",
    template=Template(
        _USER_TURN,
        _ASSISTANT_TURN + _DRAW,
        empty_prompt=" ",
        image_marker=_VISION_BLOCK,
        cue=_DRAW,
        cue_id=TIMESTEP_ID,
    ),
    token_key="hidream_o1",
    trained_length=None,
    padding_side="left",
    encoder=None,
    reference_rule="patch_budget",
    latent_channels=3,
    latent_scale=1,
    token_side=32,
    trained_sizes=((2048, 2048), *_both_ways((2304, 1728), (2560, 1440), (2496, 1664), (3104, 1312), (2304, 1792))),
    reserve_bytes=2_500_000_000,
    bf16_files=("hidream_o1_image_bf16",),
    stock_tokenizers=("HiDreamO1Tokenizer",),
    newest_part="comfy.model_base:HiDreamO1",
    tolerated_nodes=("FluxKontextMultiReferenceLatentMethod",),
)
Z_IMAGE = Family(
    name="z_image",
    title="Z-Image",
    template=Template(_USER_TURN, _ASSISTANT_TURN),
    token_key="qwen3_4b",
    trained_length=512,
    padding_side="right",
    encoder=EncoderUse("Qwen3", layers=(-2,)),
    reference_rule=None,
    latent_channels=16,
    latent_scale=8,
    token_side=16,
    trained_sizes=((1024, 1024),),
    reserve_bytes=3_000_000_000,
    official_encoders=((2560, "qwen_3_4b.safetensors"),),
    official_vae="ae.safetensors",
    vae_kind="flux_vae",
    bf16_files=("z_image_turbo_bf16", "z_image_bf16", "qwen_3_4b"),
    clip_type="lumina2",
    stock_tokenizers=("ZImageTokenizer",),
    tolerated_nodes=("FluxKontextMultiReferenceLatentMethod", NAG_NODE),
    control=ControlUse("Z-Image-Turbo-Fun-Controlnet-Union.safetensors", stock_patch="ZImageControlPatch"),
)
FLUX2_KLEIN = Family(
    name="flux2_klein",
    title="FLUX.2 klein",
    template=Template(_USER_TURN, _ASSISTANT_TURN + "<think>\n\n</think>\n\n"),
    token_key="qwen3_4b",
    trained_length=512,
    padding_side="right",
    encoder=EncoderUse("Qwen3", layers=(9, 18, 27), other_kind="Qwen3-VL", padded_length=512),
    reference_rule="megapixel_cap",
    reference_name="image {number}",
    latent_channels=128,
    latent_scale=16,
    token_side=16,
    trained_sizes=((1024, 1024),),
    reserve_bytes=3_000_000_000,
    official_encoders=((2560, "qwen_3_4b.safetensors"), (4096, "qwen_3_8b_fp8mixed.safetensors")),
    official_vae="flux2-vae.safetensors",
    vae_kind="flux_vae",
    bf16_files=(
        *(f"flux-2-klein-{variant}" for variant in ("4b", "base-4b", "9b", "base-9b", "9b-kv")),
        "qwen_3_4b",
        "qwen_3_8b",
    ),
    clip_type="flux2",
    stock_tokenizers=("KleinTokenizer", "KleinTokenizer8B"),
    other_token_keys=((4096, "qwen3_8b"),),
    tolerated_nodes=("FluxKVCache", NAG_NODE),
)
QWEN_IMAGE_21 = Family(
    name="qwen_image_21",
    title="Qwen-Image 2.1",
    template=Template(
        _after_system("Comprehend and analyze the provided prompt."),
        _ASSISTANT_TURN,
        empty_prompt=" ",
        image_marker="<image{number}>" + _VISION_BLOCK,
        image_separator=" ",
    ),
    token_key="qwen3vl_8b",
    trained_length=None,
    padding_side="left",
    encoder=EncoderUse("Qwen3-VL", layers=(-1,), dropped_turns=1, drops_image_rows=True),
    reference_rule="common_area",
    reference_name="<image{number}>",
    latent_channels=64,
    latent_scale=16,
    token_side=16,
    trained_sizes=((1024, 1024), (2048, 2048)),
    reserve_bytes=3_500_000_000,
    official_encoders=((4096, "qwen3vl_8b_int8_convrot.safetensors"),),
    official_vae="qwen_image_2.1_vae_bf16.safetensors",
    vae_kind="qwen_image_21_vae",
    vae_has_alpha=True,
    bf16_files=("qwen_image_2.1_bf16", "qwen_image_2.1_turbo_bf16", "qwen3vl_8b_bf16"),
    clip_type="qwen_image",
    stock_tokenizers=("QwenImage21Tokenizer",),
    tolerated_nodes=(NAG_NODE,),
    hand_over=HandOver("QwenImage21", "0.37.0"),
    control=ControlUse("qwen_image_2.1_fun_controlnet_union_int8_convrot.safetensors"),
)
KREA_2 = Family(
    name="krea_2",
    title="Krea 2",
    template=Template(
        _after_system(_DESCRIBE),
        _ASSISTANT_TURN,
        image_marker="Picture {number}: " + _VISION_BLOCK,
        opening_with_images=_after_system(_DESCRIBE_AN_EDIT),
    ),
    token_key="qwen3vl_4b",
    trained_length=34 + 512,  # those that are cut, and those that stay
    padding_side="right",
    encoder=EncoderUse(
        "Qwen3-VL", layers=tuple(range(2, 36, 3)), dropped_turns=1, dropped_tokens=3, resample="BILINEAR"
    ),
    reference_rule="two_areas",
    reference_name="Picture {number}",
    reference_method=CLEAN_REFERENCES,
    reference_note="It follows references only with a LoRA for them, such as krea2_style_reference.safetensors.",
    latent_channels=16,
    latent_scale=8,
    latent_rank=5,
    token_side=16,
    trained_sizes=((1024, 1024), (2048, 2048)),
    reserve_bytes=3_500_000_000,
    official_encoders=((2560, "qwen3vl_4b_fp8_scaled.safetensors"),),
    official_vae="qwen_image_vae.safetensors",
    vae_kind="wan_vae",
    bf16_files=("krea2_turbo_bf16", "krea2_raw_bf16", "qwen3vl_4b_bf16"),
    clip_type="krea2",
    stock_tokenizers=("Krea2Tokenizer",),
    tolerated_nodes=("FluxKontextMultiReferenceLatentMethod", NAG_NODE),
    newest_part="comfy.model_base:Krea2",
)
FLUX3_KLEIN = Family(
    name="flux3_klein",
    title="FLUX 3 klein",
    template=Template(_USER_TURN, _ASSISTANT_TURN),
    token_key="qwen3vl_4b",
    trained_length=None,
    padding_side="right",
    encoder=EncoderUse("Qwen3-VL", layers=tuple(range(4, 33, 4)), padded_multiple=80, pad_position=1),
    reference_rule="whole_or_capped",
    reference_name="<ref_image_{index}>",
    max_references=10,
    latent_channels=128,
    latent_scale=16,
    token_side=16,
    trained_sizes=((1024, 1024), (2048, 2048)),
    reserve_bytes=3_000_000_000,
    official_encoders=((2560, "qwen3vl_4b_int8_convrot.safetensors"),),
    official_vae="flux2-vae.safetensors",
    vae_kind="flux_vae",
    bf16_files=("flux3-image-klein-bf16", "flux3-image-klein-base-bf16", "qwen3vl_4b_bf16"),
    clip_type="flux3",
    stock_tokenizers=("Flux3Tokenizer",),
    tolerated_nodes=("FluxKontextMultiReferenceLatentMethod",),
    hand_over=HandOver("Flux3", "0.41.0"),
)
_QWEN_IMAGE = Family(
    name="qwen_image",
    title="Qwen-Image",
    template=KREA_2.template,
    token_key="qwen25_7b",
    trained_length=KREA_2.trained_length,
    padding_side="right",
    encoder=EncoderUse(
        "Qwen2.5-VL",
        layers=(-1,),
        other_kind="Qwen2.5",
        final_norm=True,
        dropped_turns=1,
        dropped_tokens=3,
        resample="BILINEAR",
    ),
    reference_rule="seen_small",
    reference_name="Picture {number}",
    other_reference_methods=(CLEAN_REFERENCES,),
    latent_channels=16,
    latent_scale=8,
    latent_rank=5,
    token_side=16,
    trained_sizes=((1328, 1328), *_both_ways((1664, 928), (1472, 1104), (1584, 1056))),
    reserve_bytes=3_500_000_000,
    official_encoders=((3584, "qwen_2.5_vl_7b_fp8_scaled.safetensors"),),
    official_vae="qwen_image_vae.safetensors",
    vae_kind="wan_vae",
    bf16_files=(
        *(f"qwen_image{variant}_bf16" for variant in ("", "_2512", "_edit", "_edit_2509", "_edit_2511")),
        "qwen_2.5_vl_7b",
    ),
    clip_type="qwen_image",
    stock_tokenizers=("QwenImageTokenizer",),
    tolerated_nodes=(NAG_NODE,),
)
QWEN_IMAGE = replace(
    _QWEN_IMAGE,
    first_edition=replace(
        _QWEN_IMAGE,
        title="Qwen-Image-Edit",
        template=replace(_QWEN_IMAGE.template, image_marker=_VISION_BLOCK),
        reference_rule="seen_whole",
        max_references=1,
    ),
)

FAMILIES = {
    family.name: family for family in (HIDREAM_O1, Z_IMAGE, FLUX2_KLEIN, QWEN_IMAGE_21, KREA_2, FLUX3_KLEIN, QWEN_IMAGE)
}


def titles(where: Callable[[Family], object] = lambda family: True, joiner: str = "and") -> str:
    """The families of which `where` holds, for a sentence: "A, B and C"."""
    *others, last = (family.title for family in FAMILIES.values() if where(family))
    return f"{', '.join(others)} {joiner} {last}" if others else last


def get_family(family: str | Family) -> Family:
    """The table's row for a family name."""
    if isinstance(family, Family):
        return family
    if not isinstance(family, str) or family not in FAMILIES:
        raise QwenBridgeError(f"There is no model family {family!r}. Choose one of: {', '.join(FAMILIES)}.")
    return FAMILIES[family]
