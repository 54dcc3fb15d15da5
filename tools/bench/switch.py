"""What the switch adds to queueing a large graph. It runs on the server's event loop, so all clients wait for it."""

import asyncio
from typing import Any

import nodes
from server import PromptServer

from qwenbridge.checkpoints.qwen import TextEncoder, Tower
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.qwen_image_21.tensors import QwenImage21
from qwenbridge.models.qwen_image_21_vae.tensors import QwenImage21Vae
from qwenbridge.models.z_image.tensors import ZImage
from qwenbridge.switch.hook import on_prompt
from qwenbridge.switch.settings import save_settings

from . import jobs, measure, synthetic
from .host import Setting
from .rows import Row, row, spread

ROUNDS = 101
SETS = 10  # of three loaders, twelve LoRAs and five other nodes
MODELS = ((ZImage(), jobs.QWEN3_4B), (Flux2Klein(), jobs.QWEN3_4B), (QwenImage21(), TextEncoder(tower=Tower())))


def rows(setting: Setting) -> list[Row]:
    server = PromptServer(asyncio.new_event_loop())
    asyncio.run(nodes.init_builtin_extra_nodes())
    save_settings({"enabled": True})
    graph = {key: node for number in range(SETS) for key, node in _loader_set(setting, number).items()}

    def queue() -> None:
        moved = on_prompt(server, {"prompt": graph})["prompt"]
        if sum(moved[key] != graph[key] for key in graph) != 3 * SETS:
            raise RuntimeError("The switch did not move every loader.")

    first = measure.seconds(queue)
    known = spread([measure.seconds(queue) for _ in range(ROUNDS)])
    target = "under 20 ms once the headers are known"
    return [row("switch.queue", target, known["median"] < 0.02, nodes=len(graph), seconds=known, first_seconds=first)]


def _loader_set(setting: Setting, number: int) -> dict[str, Any]:
    """From real-size files of its own, which hold no data, to a saved picture."""
    graph: dict[str, Any] = {}

    def add(class_type: str, **inputs: Any) -> str:
        key = f"{number}:{len(graph)}"
        graph[key] = {"class_type": class_type, "inputs": inputs}
        return key

    denoiser, encoder = MODELS[number % len(MODELS)]
    for folder, architecture in (("diffusion_models", denoiser), ("text_encoders", encoder), ("vae", QwenImage21Vae())):
        name = synthetic.write(architecture, setting.model_file(folder, str(number)), blocks="I8", hollow=True).name
    model = [add("UNETLoader", unet_name=name, weight_dtype="default"), 0]
    clip = [add("CLIPLoader", clip_name=name, type=denoiser.family.clip_type), 0]
    vae = [add("VAELoader", vae_name=name), 0]
    for _ in range(12):
        lora = add("LoraLoader", model=model, clip=clip)
        model, clip = [lora, 0], [lora, 1]
    text, size = [add("CLIPTextEncode", clip=clip), 0], [add("EmptyLatentImage"), 0]
    latent = [add("KSampler", model=model, positive=text, negative=text, latent_image=size), 0]
    add("SaveImage", images=[add("VAEDecode", samples=latent, vae=vae), 0])
    return graph
