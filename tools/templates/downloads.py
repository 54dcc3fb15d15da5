"""The official files that the workflows use, at the addresses that ComfyUI's own templates give."""

_Z_CONTROL = "Z-Image-Turbo-Fun-Controlnet-Union"


def _download(repository: str, path: str, owner: str = "Comfy-Org", directory: str = "") -> tuple[str, dict[str, str]]:
    *folders, name = path.split("/")
    url = f"https://huggingface.co/{owner}/{repository}/resolve/main/{path}"
    return name, {"name": name, "url": url, "directory": directory or folders[-1]}


DOWNLOADS = dict(
    [
        _download("HiDream-O1-Image", "checkpoints/hidream_o1_image_dev_fp8_scaled.safetensors"),
        _download("HiDream-O1-Image", "checkpoints/hidream_o1_image_bf16.safetensors"),
        _download("z_image_turbo", "split_files/diffusion_models/z_image_turbo_bf16.safetensors"),
        _download("z_image_turbo", "split_files/text_encoders/qwen_3_4b.safetensors"),
        _download("z_image_turbo", "split_files/vae/ae.safetensors"),
        _download("flux2-klein", "split_files/diffusion_models/flux-2-klein-4b.safetensors"),
        _download("flux2-dev", "split_files/vae/flux2-vae.safetensors"),
        _download("Qwen-Image-2.1", "diffusion_models/qwen_image_2.1_int8_convrot.safetensors"),
        _download("Qwen-Image-2.1", "text_encoders/qwen3vl_8b_int8_convrot.safetensors"),
        _download("Qwen-Image-2.1", "vae/qwen_image_2.1_vae_bf16.safetensors"),
        _download("Qwen-Image-2.1", "model_patches/qwen_image_2.1_fun_controlnet_union_int8_convrot.safetensors"),
        _download(_Z_CONTROL, f"{_Z_CONTROL}.safetensors", owner="alibaba-pai", directory="model_patches"),
        _download("Krea-2", "diffusion_models/krea2_turbo_fp8_scaled.safetensors"),
        _download("Krea-2", "text_encoders/qwen3vl_4b_fp8_scaled.safetensors"),
        _download("Qwen-Image_ComfyUI", "split_files/vae/qwen_image_vae.safetensors"),
        _download("Krea-2", "loras/krea2_style_reference.safetensors"),
        _download("Qwen-Image_ComfyUI", "split_files/diffusion_models/qwen_image_2512_fp8_e4m3fn.safetensors"),
        _download("Qwen-Image_ComfyUI", "split_files/text_encoders/qwen_2.5_vl_7b_fp8_scaled.safetensors"),
        _download("Qwen-Image-Edit_ComfyUI", "split_files/diffusion_models/qwen_image_edit_2511_fp8mixed.safetensors"),
        *(
            _download(name, f"{name}-4steps-V1.0-{numbers}.safetensors", owner="lightx2v", directory="loras")
            for name, numbers in (("Qwen-Image-2512-Lightning", "fp32"), ("Qwen-Image-Edit-2511-Lightning", "bf16"))
        ),
        *(
            _download("flux-3-image-klein-comfy", path, owner="black-forest-labs")
            for path in (
                "diffusion_models/flux3-image-klein-int8-convrot.safetensors",
                "text_encoders/qwen3vl_4b_int8_convrot.safetensors",
            )
        ),
    ]
)
