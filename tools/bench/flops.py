"""FLOPs of a whole real-size picture, from the prompt to the latent, counted with nothing run.

Ours are those of the default files under the pack's own memory plan. The peer has 16-bit weights and no budget.
"""

from collections.abc import Iterator
from typing import Any

from qwenbridge.encoders.positions import text_positions
from qwenbridge.engine import text_encoder

from . import flops_of_peers, graph, measure
from .host import Setting
from .measure import GIGA
from .pictures import BUDGETS_GB, PICTURES, PROMPT, TERA, Picture
from .planned import Planned, unread_weights
from .rows import Row, figures_row, row


def rows(setting: Setting) -> list[Row]:
    with graph.unfused():
        return [each for picture in PICTURES for each in _compared(setting, picture)]


def _compared(setting: Setting, picture: Picture) -> Iterator[Row]:
    peer, theirs = flops_of_peers.count(picture)
    # For a second seed ComfyUI keeps the conditioning.
    encodes = [] if picture.second_seed else list(_encodes(setting, picture))
    path = picture.file.write(setting.folder / "models" / "diffusion_models")
    for budget in BUDGETS_GB:
        with measure.budget_of(budget):
            planned = Planned(picture, path)
            ours = planned.tflop() + sum(encodes)
        plan, job = planned.run.arrangement.plan, planned.run.job
        figures: dict[str, Any] = {"steps": picture.steps, "ours_tflop": ours, f"{peer}_tflop": theirs}
        figures["ratio"] = ours / theirs
        if encodes and len(picture.prompts) == 1:
            # The encoder remembers the negative, so only the first picture pays for one that is never read.
            figures |= {"unused_negative_tflop": encodes[1], "ratio_for_the_next_prompt": (ours - encodes[1]) / theirs}
        figures |= {
            "file": picture.file.name,
            "quantize": plan.quantize,
            "kept_gb": job.weight_bytes(plan) / GIGA,
            "streamed_gb": job.streamed_bytes(plan) / GIGA,
            "cache_kept_between_steps": planned.keeps_prefix,
            "cache_kept_for_the_next_seed_gb": planned.cached_bytes / GIGA,
            "the_peer": f"16-bit weights and no budget{'; encodes again for each seed' * picture.second_seed}",
        }
        name = f"flops.{picture.name}_at_{budget:g}_gb"
        if (saving := picture.savings.get(budget)) is None:
            yield figures_row(name, budget_gb=budget, **figures)
        else:
            target = f"{saving:.0%} fewer than {peer}" if saving else f"no more than {peer}"
            yield row(name, target, ours <= (1 - saving) * theirs, budget_gb=budget, **figures)


def _encodes(setting: Setting, picture: Picture) -> Iterator[float]:
    """TFLOP for the prompt and the negative. The Encode node makes both, since it cannot know the sampler's cfg."""
    use, file = picture.job.architecture.family.encoder, picture.encoder_file
    if file is None or use is None:
        return
    model = text_encoder.Model(unread_weights(file.write(setting.folder)))
    for prompt in (PROMPT, ""):
        ids, layers = picture.ids(prompt), model.architecture.layer_numbers(use.layers)
        states = model(ids, text_positions(ids), layers, picture.padded(prompt))
        yield graph.flops([states]) / TERA
