"""What a model on MLX does about each key of `transformer_options`, where nodes leave things for torch code to read.

A key that is in no table here gets a notice. A test fails when ComfyUI itself has one.
"""

from comfy.patcher_extension import WrappersMP

from ...engine.step import Hook
from ...errors import USE_TORCH, refuse
from ...notices import warn
from ..family import Bridge, Options
from .guidance import NEGATIVE

# By what users know them as.
REFUSED = {"rope_options": "ScaleROPE", "optimized_attention_override": "A replacement for attention"}
# Read by the bridge, which follows or refuses what they hold. A family's bridge may read more.
READ = {"patches", "patches_replace", "wrappers", NEGATIVE}
# For the sampler and for wrappers, which run outside the model and so work on either engine.
AROUND_THE_MODEL = {
    "callbacks", "cond_or_uncond", "context_window", "easycache", "multigpu_thread_device", "sample_sigmas", "sigmas",
    "uuids",
}  # fmt: skip
# What a torch model is told about its own memory, or tells the patches in its blocks.
TORCH_BOOKKEEPING = {
    "block_index", "block_type", "img_slice", "prefetch_dynamic_vbars", "reference_image_num_tokens", "total_blocks",
}  # fmt: skip
# Our families ignore these on torch too.
FOR_OTHER_MODELS = {
    "activations_shape", "ar_config", "ar_state", "audio_embeds", "block", "chroma_radiance_options",
    "minimax_h3_sigma_shift_audio", "minimax_h3_sigma_shift_video", "transformer_index",
}  # fmt: skip
# RES4LYF's sampler sets these at every run, for its own replacements of models. Alone they ask for nothing.
FOR_OTHER_PACKS = {
    "ExtraOptions", "model_sampling", "regional_conditioning_floor", "regional_conditioning_weight", "row",
    "sigma_next", "update_cross_attn", "x_init", "x_tmp", "z_",
}  # fmt: skip
KNOWN_OPTIONS = {*REFUSED, *READ, *AROUND_THE_MODEL, *TORCH_BOOKKEEPING, *FOR_OTHER_MODELS, *FOR_OTHER_PACKS}

# `MlxDenoiser` runs the last kind, and ComfyUI runs the others. A new kind might belong inside the model.
KNOWN_WRAPPERS = {
    WrappersMP.OUTER_SAMPLE,
    WrappersMP.PREPARE_SAMPLING,
    WrappersMP.SAMPLER_SAMPLE,
    WrappersMP.PREDICT_NOISE,
    WrappersMP.CALC_COND_BATCH,
    WrappersMP.APPLY_MODEL,
    WrappersMP.DIFFUSION_MODEL,
}


def hooks_for(bridge: Bridge, options: Options) -> tuple[Hook, ...]:
    """Called before a run and again at each forward, since some nodes add their patches only while guiding."""
    for key, title in REFUSED.items():
        if options.get(key) is not None:
            refuse(title)
    return bridge.hooks(options)


def mention_unknown(bridge: Bridge, options: Options, mentioned: set[str]) -> None:
    """Name the options that are not yet in `mentioned`, and add them to it.

    They are not refused, because many packs keep state here for a wrapper of their own, which works.
    """
    unknown = {str(key) for key in options.keys() - KNOWN_OPTIONS - {*bridge.options_read} if options[key] is not None}
    unknown |= {f"wrappers.{kind}" for kind in options.get("wrappers", {}) if kind not in KNOWN_WRAPPERS}
    if new := unknown - mentioned:
        mentioned.update(new)
        warn(
            f"A node has set {', '.join(sorted(new))} in transformer_options, which a model on MLX does not read. "
            f"If that node has no effect, {USE_TORCH}."
        )
