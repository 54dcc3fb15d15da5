"""The stock nodes that a model on MLX is known to refuse. The switch leaves a model on torch that meets one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..encoders.clip_tokenizer import encoder_sees_images
from ..families import METHOD_KEY, Family


@dataclass(frozen=True)
class Refusal:
    inputs: tuple[str, ...] = ()  # where only some of the node's inputs refuse a model: those
    # The node does not take the model. It makes conditioning or hooks, which are refused where they meet one.
    by_conditioning: bool = False
    except_values: Mapping[str, Any] = field(default_factory=dict)  # inputs with which the node asks for nothing new
    only_with: str = ""  # the start of the names of optional inputs, without which it asks for nothing new
    # Whether a family's model or encoder takes the node after all. A family's row may also name nodes that it does.
    model_takes: Callable[[Family, Mapping[str, Any]], bool] = lambda family, inputs: False
    encoder_takes: Callable[[Family], bool] = lambda family: False

    def applies(self, inputs: Mapping[str, Any]) -> bool:
        is_idle = any(inputs.get(name) == value for name, value in self.except_values.items())
        return not is_idle and (not self.only_with or any(name.startswith(self.only_with) for name in inputs))


def _takes_references(family: Family, inputs: Mapping[str, Any]) -> bool:
    return family.reference_rule is not None


def _takes_method(family: Family, inputs: Mapping[str, Any]) -> bool:
    return inputs.get(METHOD_KEY) in family.other_reference_methods


_PATCHES_INSIDE_THE_MODEL = (
    "AnimaLLLiteApply", "HyperTile", "HypernetworkLoader", "NAGuidance",
    "PatchModelAddDownscale", "PerturbedAttentionGuidance",
    "SUPIRApply", "ScaleROPE", "SelfAttentionGuidance", "SkipLayerGuidanceDiT",
    "SkipLayerGuidanceDiTSimple", "SkipLayerGuidanceSD3", "TomePatchModel", "USOStyleReference",
    "WanInfiniteTalkToVideo",
)  # fmt: skip
# These are refused unless their model_patch is a ControlNet that runs on MLX. Some call their image control_image.
CONTROL_NODES = ("QwenImage21FunControlNetApply", "QwenImageDiffsynthControlnet", "ZImageFunControlnet")
_NEED_TORCH_LAYERS = ("LoraLoaderBypass", "LoraLoaderBypassModelOnly", "TorchCompileModel", "TrainLoraNode")
_SAVE_WEIGHTS = ("CLIPSave", "CheckpointSave", "ImageOnlyCheckpointSave", "LoraSave", "ModelSave")
# A merge reads the weights of its second input, and adds them to the first as patches.
_MODEL_MERGES = (
    "ModelMergeAdd", "ModelMergeAuraflow", "ModelMergeBlocks", "ModelMergeCosmos14B", "ModelMergeCosmos7B",
    "ModelMergeCosmosPredict2_14B", "ModelMergeCosmosPredict2_2B", "ModelMergeFlux1", "ModelMergeKrea2",
    "ModelMergeLTXV", "ModelMergeMochiPreview", "ModelMergeQwenImage", "ModelMergeSD1", "ModelMergeSD2",
    "ModelMergeSD35_Large", "ModelMergeSD3_2B", "ModelMergeSDXL", "ModelMergeSimple", "ModelMergeSubtract",
    "ModelMergeWAN2_1",
)  # fmt: skip
_CLIP_MERGES = ("CLIPMergeAdd", "CLIPMergeSimple", "CLIPMergeSubtract")
_CONDITIONING = (
    "ControlNetApply", "ControlNetApplyAdvanced", "ControlNetApplySD3", "ControlNetInpaintingAliMamaApply",
    "CreateHookLora", "CreateHookLoraModelOnly", "CreateHookModelAsLora", "CreateHookModelAsLoraModelOnly",
    "GLIGENTextBoxApply", "StyleModelApply", "TextEncodeZImageOmni", "unCLIPConditioning",
)  # fmt: skip

REFUSED_NODES: dict[str, Refusal] = {
    **dict.fromkeys((*_PATCHES_INSIDE_THE_MODEL, *_NEED_TORCH_LAYERS, *_SAVE_WEIGHTS, "SetClipHooks"), Refusal()),
    **dict.fromkeys(CONTROL_NODES, Refusal()),
    **dict.fromkeys(_MODEL_MERGES, Refusal(inputs=("model2",))),
    **dict.fromkeys(_CLIP_MERGES, Refusal(inputs=("clip2",))),
    **dict.fromkeys(_CONDITIONING, Refusal(by_conditioning=True)),
    "FluxKVCache": Refusal(),
    "LoraModelLoader": Refusal(except_values={"bypass": False}),
    "FluxKontextMultiReferenceLatentMethod": Refusal(
        by_conditioning=True, except_values={METHOD_KEY: "index"}, model_takes=_takes_method
    ),
    "ReferenceLatent": Refusal(by_conditioning=True, only_with="latent", model_takes=_takes_references),
    **dict.fromkeys(
        ("TextEncodeQwenImageEdit", "TextEncodeQwenImageEditPlus"),
        Refusal(
            by_conditioning=True, only_with="image", model_takes=_takes_references, encoder_takes=encoder_sees_images
        ),
    ),
}
