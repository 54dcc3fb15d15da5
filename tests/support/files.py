"""Tiny model files of every family in ComfyUI's model folders, and the start of a graph that uses them."""

from dataclasses import dataclass

from qwenbridge.families import FAMILIES
from support import tiny
from support.tiny_flux_vae import write_flux_vae
from support.tiny_qwen_vae import tiny_qwen_vae, write_qwen_vae
from support.tiny_wan_vae import write_wan_vae


@dataclass(frozen=True)
class Files:
    family: str
    architecture: object
    encoder: object
    model_name: str  # an official name, in a subfolder, so that recipe=auto knows it
    text_encoder_name: str = "none"
    vae_name: str = "none"

    def loader_inputs(self, engine="mlx", **changes):
        names = {name: getattr(self, name) for name in ("model_name", "text_encoder_name", "vae_name")}
        return names | {"engine": engine, "quantize": "none", "precision": "float32"} | changes


FILES = {
    files.family: files
    for files in (
        Files("hidream_o1", tiny.HIDREAM_O1, None, "tiny/hidream_o1_image_bf16.safetensors"),
        Files(
            "z_image", tiny.Z_IMAGE, tiny.QWEN3,
            "tiny/z_image_turbo_bf16.safetensors", "tiny/qwen_3_4b.safetensors", "tiny/ae.safetensors",
        ),
        Files(
            "flux2_klein", tiny.FLUX2_KLEIN, tiny.QWEN3,
            "tiny/flux-2-klein-4b.safetensors", "tiny/qwen_3_4b.safetensors", "tiny/flux2-vae.safetensors",
        ),
        Files(
            "qwen_image_21", tiny.QWEN_IMAGE_21, tiny.QWEN3_VL,
            "tiny/qwen_image_2.1_bf16.safetensors", "tiny/qwen3vl_8b_bf16.safetensors",
            "tiny/qwen_image_2.1_vae_bf16.safetensors",
        ),
        Files(
            "krea_2", tiny.KREA_2, tiny.QWEN3_VL_4B,
            "tiny/krea2_turbo_bf16.safetensors", "tiny/qwen3vl_4b_bf16.safetensors", "tiny/qwen_image_vae.safetensors",
        ),
        Files(
            "flux3_klein", tiny.FLUX3_KLEIN, tiny.QWEN3_VL_4B,
            "tiny/flux3-image-klein-bf16.safetensors", "tiny/qwen3vl_4b_bf16.safetensors", "tiny/flux2-vae.safetensors",
        ),
        Files(
            "qwen_image", tiny.QWEN_IMAGE, tiny.QWEN25_VL,
            "tiny/qwen_image_edit_2509_bf16.safetensors", "tiny/qwen_2.5_vl_7b.safetensors",
            "tiny/qwen_image_vae.safetensors",
        ),
    )
}  # fmt: skip


def write_files(models):
    """Write them all under `models`. Their tensors are `tiny.weights(architecture)`."""
    (models / "vae" / "tiny").mkdir(parents=True, exist_ok=True)
    for files in FILES.values():
        prefix = "model." if files.family == "hidream_o1" else ""
        tiny.save(tiny.weights(files.architecture), models / "diffusion_models" / files.model_name, prefix)
        if files.encoder is not None:
            tiny.save(tiny.weights(files.encoder), models / "text_encoders" / files.text_encoder_name)
    for family in ("z_image", "flux2_klein"):
        write_flux_vae(FAMILIES[family], models / "vae" / FILES[family].vae_name)
    write_qwen_vae(tiny_qwen_vae(), models / "vae" / FILES["qwen_image_21"].vae_name)
    write_wan_vae(models / "vae" / FILES["krea_2"].vae_name)
    return FILES


def encode(graph, clip, prompt="a cat", negative="", **more):
    inputs = {"prompt": prompt, "negative_prompt": negative, "overflow": "keep", "raw": False}
    return graph.add("QwenBridgeEncode", clip=clip, **(inputs | more))


def empty(graph, width=64, height=64, batch=1):
    return graph.add("EmptyLatentImage", width=width, height=height, batch_size=batch)[0]


def sample(graph, model, prompts, latent=None, **changes):
    """A QwenBridgeSampler of two steps. `prompts` is a node or pair with the positive and the negative."""
    inputs = {"seed": 1, "recipe": "auto", "steps": 2, "cfg": 0, "denoise": 1} | changes
    latent = latent or empty(graph)
    return graph.add(
        "QwenBridgeSampler", model=model, positive=prompts[0], negative=prompts[1], latent_image=latent, **inputs
    )


def ksample(graph, model, prompts, latent=None, **changes):
    """The same with the stock KSampler."""
    inputs = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1} | changes
    latent = latent or empty(graph)
    return graph.add("KSampler", model=model, positive=prompts[0], negative=prompts[1], latent_image=latent, **inputs)
