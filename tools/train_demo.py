"""Trains the built-in demo with ComfyUI's own torch model, so that it owes nothing to the engine it helps to test.

To be learnt in minutes, the task has one right answer at every noise level. The prompt gives the colours and the
shape, and the shape goes to the corner where the noisy picture leans most towards its colour. What a prompt leaves
out is mid grey, which is zero, so guidance against an empty prompt only strengthens the colours.

Run `.venv/bin/python tools/train_demo.py` after set-up. It replaces demo/shapes.safetensors.
"""

import argparse
import itertools
import random
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from comfy_server import REPOSITORY, comfyui_folder
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch.nn import functional

DEMO = runpy.run_path(str(REPOSITORY / "demo" / "__init__.py"))
COLOURS, SHAPES = DEMO["COLOURS"], DEMO["SHAPES"]

SIDE, PATCH = 128, 32
RADIUS = 36
# One patch apart, so that few enough distinct patches occur for a width of 128 to draw them all sharply.
CENTRES = list(itertools.product((48, 80), repeat=2))
NOISE_SCALE = 8.0
STRONGEST_GUIDANCE = 10
BATCH = 16
DECODER = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}

# Row 0 stays zero. It stands for the fillers and for every word that the demo does not know.
BLANK = ""
FILLERS = ("a", "an", "the", "background", ".", ",", " ", "\n\n", ".\n")
OPENING = ["<|im_start|>", "user", "\n"]
CLOSING = ["<|im_end|>", "\n", "<|im_start|>", "assistant", "\n", "<|boi_token|>", "<|tms_token|>"]
WORDS = list(dict.fromkeys([BLANK, *OPENING, *CLOSING, *COLOURS, *SHAPES, "on"]))

METADATA = {
    "qwenbridge.recipe": "hidream_o1_dev",
    "qwenbridge.size": f"{SIDE}x{SIDE}",
    "qwenbridge.note": (
        f'A tiny demo, not HiDream-O1 itself. It draws "a COLOUR SHAPE on COLOUR" at {SIDE} x {SIDE}. '
        f"Colours: {', '.join(COLOURS)}. Shapes: {', '.join(SHAPES)}."
    ),
}


def draw_mask(shape: str, x: int, y: int) -> torch.Tensor:
    """[1, SIDE, SIDE], 1 inside the shape."""
    zoom = 4
    x, y, radius = zoom * x, zoom * y, zoom * RADIUS
    image = Image.new("L", (zoom * SIDE, zoom * SIDE))
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.circle((x, y), radius, fill=255)
    else:
        pen.regular_polygon((x, y, 1.2 * radius), n_sides={"triangle": 3, "square": 4}[shape], fill=255)
    return torch.tensor(np.array(image.reduce(zoom)))[None] / 255


def draw_masks() -> torch.Tensor:
    """[shape, centre, 1, SIDE, SIDE]"""
    return torch.stack([torch.stack([draw_mask(shape, *centre) for centre in CENTRES]) for shape in SHAPES])


def build_model(masks: torch.Tensor) -> Any:
    import comfy.ops
    from comfy.ldm.hidream_o1.model import HiDreamO1Transformer

    model = HiDreamO1Transformer(
        dtype=torch.float32,
        operations=comfy.ops.disable_weight_init,
        text_config_overrides={**DECODER, "vocab_size": len(WORDS)},
        vision_config_overrides={"depth": 0, "hidden_size": 16, "num_heads": 1},
    )
    del model.visual
    model.tms_token_id = WORDS.index("<|tms_token|>")  # training numbers the words by row
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.5 * weight.shape[1] ** -0.5)
        else:
            torch.nn.init.constant_(weight, 0 if name.endswith("bias") else 1)
    torch.nn.init.normal_(model.language_model.embed_tokens.weight, std=0.5)
    model.language_model.embed_tokens.padding_idx = WORDS.index(BLANK)
    model.language_model.embed_tokens.weight.data[WORDS.index(BLANK)] = 0

    # The model sees each patch's mean colour and paints with the patches' principal components. Both stay fixed.
    patches = functional.unfold(masks.flatten(0, 1), PATCH, stride=PATCH).mT.flatten(0, 1)
    _, strengths, components = torch.linalg.svd(patches, full_matrices=False)
    brushes = (components * strengths[:, None].sqrt())[strengths > 0.01].T  # [PATCH * PATCH, brushes]
    for layer, weight in (
        (model.x_embedder.proj1, torch.eye(3).repeat_interleave(PATCH**2, dim=1) / PATCH**2),
        (model.final_layer2.linear, torch.block_diag(brushes, brushes, brushes)),
    ):
        layer.requires_grad_(False)
        layer.weight.zero_()[: weight.shape[0], : weight.shape[1]] = weight
    return model


def draw_prompts() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Embedding rows [BATCH, T], shapes [BATCH], and their colours and backgrounds [BATCH, 3, 1, 1] in -1..1."""
    length = random.choice([4, 4, *[5] * 6, 6, 6, 7, 7, 8, 10] * 3 + [0, 1, 2, 3])
    prompts, shapes, palettes = [], [], []
    for _ in range(BATCH):
        (colour, background), shape = random.sample(list(COLOURS), 2), random.choice(SHAPES)
        said = min(random.choices([4, 2, 0], [0.9, 0.07, 0.03])[0], length // 2 * 2)
        words = [colour, shape, "on", background][:said]
        palettes.append([COLOURS[name] if name in words else (127.5,) * 3 for name in (colour, background)])
        shapes.append(SHAPES.index(shape))
        while len(words) < length:
            words.insert(random.choice([0, random.randint(0, len(words))]), BLANK)
        prompts.append([WORDS.index(word) for word in OPENING + words + CLOSING])
    colours, backgrounds = (torch.tensor(palettes)[..., None, None] / 127.5 - 1).unbind(1)
    return torch.tensor(prompts), torch.tensor(shapes), colours, backgrounds


def loss_on_a_batch(model: Any, masks: torch.Tensor) -> torch.Tensor:
    from comfy.ldm.hidream_o1.conditioning import build_extra_conds

    rows, shapes, colours, backgrounds = draw_prompts()
    sigma, gain, blend = torch.rand(3, BATCH, 1, 1, 1)
    sigma = sigma.clamp(min=0.002)
    gain = STRONGEST_GUIDANCE ** (4 * gain - 3).clamp(min=0)  # a quarter of the pictures arrive too strong
    # Patch means, [BATCH, 3, 4, 4], of a picture that may still waver between two places.
    first, second = functional.avg_pool2d(masks.flatten(0, 1), PATCH).unflatten(0, masks.shape[:2])[
        shapes, torch.randint(len(CENTRES), (2, BATCH))
    ]
    picture = torch.lerp(backgrounds, colours, torch.lerp(first, second, (blend - 0.5).clamp(min=0)))
    noisy = (1 - sigma) * gain * picture + sigma * NOISE_SCALE / PATCH * torch.randn_like(picture)

    leaning = (noisy * (colours - backgrounds)).sum(1)
    ramp = torch.linspace(-1, 1, SIDE // PATCH)
    right, low = leaning.sum(1) @ ramp > 0, leaning.sum(2) @ ramp > 0
    answer = torch.lerp(backgrounds, colours, masks[shapes, 2 * right + low])

    noisy = functional.interpolate(noisy, scale_factor=PATCH)
    model.clear_kv_cache()
    velocity = model(noisy, 1000 * sigma.flatten(), transformer_options={}, **build_extra_conds(rows, noisy))
    errors = torch.linalg.vector_norm((noisy - answer).addcmul(velocity, -sigma).flatten(1), dim=1)
    # Not squared: the close calls between two places would drown out the edges.
    return errors.mean() / answer[0].numel() ** 0.5


def orthogonalise(update: torch.Tensor) -> torch.Tensor:
    """Muon's Newton-Schulz iteration. torch's own runs in bfloat16, which most CPUs only emulate."""
    if update.shape[0] > update.shape[1]:
        return orthogonalise(update.T).T
    update = update / (update.norm() + 1e-12)
    for _ in range(4):
        gram = update @ update.T
        update = update.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445)
    return update


def train(model: Any, masks: torch.Tensor, steps: int) -> None:
    matrices = [weight for weight in model.language_model.layers.parameters() if weight.ndim == 2]
    momenta = [torch.zeros_like(weight) for weight in matrices]
    others = [w for w in model.parameters() if w.requires_grad and not any(w is matrix for matrix in matrices)]
    adam = torch.optim.Adam(others, betas=(0.9, 0.98))
    losses = []
    for step in range(1, steps + 1):
        rate = min(step / 30, 1, 2 * (1 - step / steps) + 0.02)
        # Noise as large as the rounding to 4 bits, so that the model survives it.
        jitters = [(torch.rand_like(w) - 0.5) * (0.3 * w.data.std() * step / steps) for w in matrices]
        for weight, jitter in zip(matrices, jitters, strict=True):
            weight.data += jitter
        model.zero_grad()
        loss = loss_on_a_batch(model, masks)
        loss.backward()
        for weight, jitter, momentum in zip(matrices, jitters, momenta, strict=True):
            momentum.lerp_(weight.grad, 0.1)
            weight.data -= jitter + 0.01 * rate * orthogonalise(weight.grad.lerp(momentum, 0.9))
        adam.param_groups[0]["lr"] = 0.004 * rate
        adam.step()
        losses.append(loss.item())
        if step % 100 == 0:
            print(f"step {step} of {steps}: error {np.mean(losses[-100:]):.4f}", flush=True)


def rows_by_id() -> dict[int, int]:
    """The embedding row of each known token id. A word's spellings share one row."""
    from comfy.text_encoders import hidream_o1

    tokenizer = hidream_o1.HiDreamO1QwenTokenizer().tokenizer
    rows = {
        hidream_o1.BOI_TOKEN_ID: WORDS.index("<|boi_token|>"),
        hidream_o1.TMS_TOKEN_ID: WORDS.index("<|tms_token|>"),
    }
    for word in (*FILLERS, *WORDS):
        for space, spelling in itertools.product(("", " "), (word, word.capitalize(), word.upper())):
            if len(ids := tokenizer.encode(space + spelling)) == 1:
                rows.setdefault(ids[0], WORDS.index(word if word in WORDS else BLANK))
    return rows


def save(model: Any, path: Path) -> None:
    tensors = {f"model.{key}": weight.half() for key, weight in model.state_dict().items()}
    rows = rows_by_id()
    tensors[DEMO["EMBEDDING_KEY"]] = tensors[DEMO["EMBEDDING_KEY"]][list(rows.values())]
    save_file({**tensors, DEMO["KNOWN_IDS_KEY"]: torch.tensor(list(rows))}, path, METADATA)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1800)
    parser.add_argument("--output", type=Path, default=DEMO["STORED"])
    options = parser.parse_args()

    sys.path.insert(0, str(comfyui_folder()))
    from comfy.cli_args import args

    args.cpu = args.use_pytorch_cross_attention = True
    import comfy.model_management

    comfy.model_management.in_training = True
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    masks = draw_masks()
    model = build_model(masks)
    train(model, masks, options.steps)
    save(model, options.output)


if __name__ == "__main__":
    main()
