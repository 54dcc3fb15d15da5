"""FLOPs of a whole real-size picture, from the prompt to the latent, counted with nothing run."""

from collections.abc import Iterator

import mlx.core as mx

from qwenbridge.checkpoints.memory import Plan, weight_bytes
from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import text_encoder

from . import flops_of_peers, graph, synthetic
from .host import Setting
from .measure import GIGA
from .pictures import PICTURES, PROMPT, TERA, Picture
from .rows import Row, row


def rows(setting: Setting) -> list[Row]:
    with graph.unfused():
        return [_compared(setting, picture) for picture in PICTURES]


def _compared(setting: Setting, picture: Picture) -> Row:
    weights = synthetic.lazy_weights(picture.job.architecture, setting.folder / "denoiser.safetensors")
    model = picture.job.model(weights)

    def step(sigma: float, seed: int) -> list[mx.array]:
        return [picture.job_for(prompt).step(model, sigma, seed) for prompt in picture.prompts]

    unused = 0.0
    if picture.second_seed:  # ComfyUI keeps the conditioning, and the engine what it made of it
        earlier = step(1, seed=0)
        model.memo.end_run(room=3 * GIGA)
        ours = picture.total(earlier + step(1, seed=1), step(0.5, seed=1)) - graph.flops(earlier) / TERA
    else:
        encodes = list(_encodes(setting, picture))
        ours = picture.total(step(1, seed=0), step(0.5, seed=0)) + sum(encodes)
        if encodes and len(picture.prompts) == 1:
            unused = encodes[1]
    peer, theirs = flops_of_peers.count(picture)
    # The encoder remembers the negative, so only the first picture pays for one that is never read.
    later = {"unused_negative_tflop": unused, "ratio_for_the_next_prompt": (ours - unused) / theirs} if unused else {}
    return row(
        f"flops.{picture.name}",
        f"{picture.saving:.0%} fewer than {peer}" if picture.saving else f"no more than {peer}",
        ours <= (1 - picture.saving) * theirs,
        steps=picture.steps,
        ours_tflop=ours,
        **{f"{peer}_tflop": theirs},
        ratio=ours / theirs,
        **later,
        denoiser_bfloat16_gb=weight_bytes(weights.checkpoint, Plan()) / GIGA,
    )


def _encodes(setting: Setting, picture: Picture) -> Iterator[float]:
    """TFLOP for the prompt and the negative. The Encode node makes both, since it cannot know the sampler's cfg."""
    use = picture.job.architecture.family.encoder
    if picture.encoder is None or use is None:
        return
    model = text_encoder.Model(synthetic.lazy_weights(picture.encoder, setting.folder / "encoder.safetensors"))
    for ids in map(picture.ids, (PROMPT, "")):
        states = model(ids, text_positions(ids), picture.encoder.layer_numbers(use.layers), use.padded_length)
        yield graph.flops([states]) / TERA
