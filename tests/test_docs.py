"""The manual tells the truth: its links, and its tables of memory and recipes."""

import re
from pathlib import Path

import pytest
from bench import synthetic

from qwenbridge.checkpoints.memory import Plan, weight_bytes
from qwenbridge.checkpoints.qwen import Decoder, TextEncoder
from qwenbridge.models import all_recipes, open_checkpoint
from qwenbridge.models.flux2_klein.tensors import Flux2Klein
from qwenbridge.models.hidream_o1.tensors import HiDreamO1
from qwenbridge.models.qwen_image_21.tensors import QwenImage21
from qwenbridge.models.z_image.tensors import ZImage

ROOT = Path(__file__).resolve().parent.parent
PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", text)):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page


@pytest.mark.parametrize(
    ("title", "architecture"),
    [
        ("HiDream-O1", HiDreamO1()),
        ("Z-Image", ZImage()),
        ("FLUX.2 klein 4B", Flux2Klein()),
        ("FLUX.2 klein 9B", Flux2Klein(4096, 12288, 8, 24, 12288)),
        ("Qwen-Image 2.1", QwenImage21()),
        ("Qwen3-4B encoder", TextEncoder(Decoder(2560, 9728))),
        ("Qwen3-8B and Qwen3-VL-8B encoders", TextEncoder()),
    ],
)
def test_the_memory_table_is_what_the_loader_counts(tmp_path, title, architecture):
    bf16, int8 = (
        open_checkpoint(synthetic.write(architecture, tmp_path / f"{int8}.safetensors", int8=int8, hollow=True))
        for int8 in (False, True)
    )
    columns = [(bf16, "none"), (int8, "none"), (bf16, "8bit"), (bf16, "6bit"), (bf16, "4bit")]
    sizes = [weight_bytes(checkpoint, Plan(quantize=bits)) for checkpoint, bits in columns]
    sizes += [architecture.family.reserve_bytes] if hasattr(architecture, "family") else []
    assert f"| {title} | {' | '.join(f'{size / 1e9:.1f}' for size in sizes)} |" in PAGES[ROOT / "docs" / "models.md"]


def test_the_recipe_table_has_each_recipes_steps_and_cfg():
    for recipe in all_recipes().values():
        assert f"| `{recipe.name}` | {recipe.steps} | {recipe.cfg} |" in PAGES[ROOT / "docs" / "nodes.md"]
