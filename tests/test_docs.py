"""The manual tells the truth: its links, and its tables of memory and recipes."""

import re
from pathlib import Path

from bench import official

from qwenbridge.models import all_recipes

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


def test_the_table_of_macs_is_what_the_loader_decides(tmp_path):
    table = official.table(tmp_path)
    assert table in PAGES[ROOT / "docs" / "models.md"], f"docs/models.md should have:\n{table}"


def test_the_recipe_table_has_each_recipes_steps_and_cfg():
    for recipe in all_recipes().values():
        assert f"| `{recipe.name}` | {recipe.steps} | {recipe.cfg} |" in PAGES[ROOT / "docs" / "nodes.md"]
