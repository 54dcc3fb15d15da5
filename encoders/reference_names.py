"""How a prompt names a reference image, and prompts that name one wrongly."""

import re

from ..families import MAX_REFERENCES, Family
from ..notices import warn

# "<image2>", "image 2", "Picture 2" or "图2", but not "image 2x", "image 4:3" or "image 3 times".
_MENTION = re.compile(
    r"<?(?:(?<![a-z])(?:image|picture|figure)[ _]?|图片?)([0-9]{1,2})(?![0-9a-z%°]|[.:/][0-9]| ?(?:times|x)\b)>?",
    re.IGNORECASE,
)
_TAG_FROM_0 = re.compile(r"<?ref_image_([0-9]{1,2})\b>?", re.IGNORECASE)
_LETTERING = re.compile(r'"[^"]*"|“[^”]*”')


def reference_name(family: Family, number: int, count: int) -> str | None:
    """What to call image `number` of `count` in a prompt. None where the family's authors describe it instead."""
    if family.reference_name is None:
        return None
    return "the image" if count == 1 else family.reference_name.format(number=number, index=number - 1)


def named_images(prompt: str) -> dict[str, int]:
    """Each wording with which the prompt names an image, and its number. Text in quotes is to be drawn."""
    prompt = _LETTERING.sub(" ", prompt)
    found = {match[0]: int(match[1]) + 1 for match in _TAG_FROM_0.finditer(prompt)}
    found |= {match[0]: int(match[1]) for match in _MENTION.finditer(_TAG_FROM_0.sub(" ", prompt))}
    return {wording: number for wording, number in found.items() if number <= MAX_REFERENCES}


def check_named_images(family: Family, prompt: str, count: int, name: str = "prompt") -> None:
    """Warn of each image that the prompt names and that is not among the `count`, or lacks the family's tag."""
    if family.reference_rule is None:
        return
    for wording, number in named_images(prompt).items():
        if count == 0:
            warn(f"The {name} names {wording}, but this node gets no references. Connect QwenBridge Images.")
        elif not 1 <= number <= count:
            there = "there is only image 1" if count == 1 else f"the images are 1 to {count}"
            which = f", which is image {number}" if _TAG_FROM_0.match(wording) else ""
            warn(f"The {name} names {wording}{which}, but {there}. QwenBridge Images shows the number of each.")
        elif (tag := reference_name(family, number, count)) and _is_label(family, tag) and wording != tag:
            warn(f"The {name} says {wording}, but {family.title} knows that image as {tag}. Write that instead.")


def _is_label(family: Family, tag: str) -> bool:
    """Whether the model knows the image by this very text, so that another wording is not the same to it."""
    return tag.startswith("<") or re.sub("[0-9]+", "{number}", tag) in (family.template.image_marker or "")
