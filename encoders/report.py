"""What a conditioning's tokens say, piece by piece. The inspector node gives this as JSON:

    {"entries": [                        one for each entry of the conditioning; Conditioning (Combine) makes several
      {"family": "its_name",             or null, when the ids come from elsewhere and do not tell
       "title": "Its Title",             or null
       "token_count": 10,                template and images included, padding not: the sum of the pieces' counts
       "trained_length": 512,            or null, where the authors set none
       "raw": false,                     no template was added, and typed markers are live
       "trimmed": "",                    the end of the user's text, where it was cut off
       "pieces": [                       in order
         {"role": "template",            "template", "prompt" or "image"
          "text": "<|im_start|>",        whole characters, so an emoji that takes four tokens is one piece
          "ids": [151644],
          "count": 1},                   how many tokens: the length of `ids`, except in an image
         {"role": "image", "text": "<|image_pad|>", "ids": [151655], "count": 144}],       one piece for each image
       "notes": ["..."]}]}               sentences on what the model may read otherwise than it was meant

`text`, `trimmed` and `notes` hold what the user typed. Show them as text, never as markup.
"""

import re
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ..errors import QwenBridgeError
from ..families import FAMILIES, IMAGE_PAD_ID, Family
from .prepared import CONDITIONING_KEY
from .prompt import opening_text
from .vocabulary import character_boundaries, qwen_vocabulary

if TYPE_CHECKING:
    import torch

# Syntax from other tools, and what to write instead. Bounded repeats keep the search linear in the prompt's length.
_HABITS = (
    (r"\([^()\n]{1,80}:(?: ?-?\d?\.\d{1,3}|(?<!\d:)\d)\)", "sets no weight. Say in words what matters most"),
    (r"\(\([^()\n]{1,80}\)\)", "adds no emphasis. Say in words what matters most"),
    (r"\\[()]", "keeps its backslash. Brackets need no escaping"),
    (r"\bembedding:\S{1,80}", "loads no embedding. Describe it in words"),
    (r"<lora:[^<>\n]{1,200}>", "loads no LoRA. Use QwenBridge LoRA"),
    (r"\{[^{}|\n]{0,80}\|[^{}\n]{0,200}\}", "picks no alternative. Write the one you want"),
    (r"\bBREAK\b", "starts no new chunk. Use a full stop"),
    (r"--(?:ar|no|v|stylize) \S{1,20}", "sets no option. Use the nodes' own settings"),
    (r"<\|\w{1,30}\|>|</?think>", "is no control token. Only raw makes the model's own markers live"),
)


class Piece(TypedDict):
    role: Literal["template", "prompt", "image"]
    text: str
    ids: list[int]
    count: int


def conditioning_report(conditioning: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """The report for a ComfyUI conditioning, as this module's docstring lays it out."""
    entries = []
    for number, (tensor, extras) in enumerate(conditioning, start=1):
        if extras.get("text_input_ids") is None:
            which = "This conditioning" if len(conditioning) == 1 else f"Entry {number} of this conditioning"
            raise QwenBridgeError(
                f"{which} has no token ids (text_input_ids): its encoder kept only embeddings. "
                "Make it with QwenBridge Encode, or with the CLIP of a QwenBridge node."
            )
        entries.append(_entry_report(tensor, extras))
    return {"entries": entries}


def _entry_report(tensor: "torch.Tensor", extras: dict[str, Any]) -> dict[str, Any]:
    prepared = extras.get(CONDITIONING_KEY)
    prompt = prepared.prompt if prepared else None
    ids = list(prompt.ids) if prompt else extras["text_input_ids"].flatten().tolist()
    family = FAMILIES[prompt.family] if prompt else _family_by_ending(ids)
    pieces = _pieces(ids)
    if family is not None:
        _mark_template(pieces, family)

    notes = _habit_notes("".join(piece["text"] if piece["role"] == "prompt" else "\n" for piece in pieces))
    trained = family.trained_length_with(sum(piece["role"] == "image" for piece in pieces)) if family else None
    if trained and len(ids) > trained:
        notes.append(f"{len(ids) - trained:,} tokens lie past the length that the model was trained on.")
    if not tensor.any():
        notes.append("This conditioning has been zeroed out. The tokens are those from before.")
    elif tensor.shape[-1] == 1 and tensor.flatten().tolist() != extras["text_input_ids"].flatten().tolist():
        notes.append("A node such as Conditioning (Concat) or (Average) came between. It cannot change these tokens.")
    if family is not None and family.encoder is None and extras.get("reference_latents") and IMAGE_PAD_ID not in ids:
        notes.append("The reference images get their tokens at sampling time, so those are not shown.")
    return {
        "family": family and family.name,
        "title": family and family.title,
        "token_count": len(ids),
        "trained_length": trained,
        "raw": bool(prompt and prompt.raw),
        "trimmed": prompt.trimmed if prompt else "",
        "pieces": pieces,
        "notes": notes,
    }


def _family_by_ending(ids: list[int]) -> Family | None:
    """Of stock conditionings, only those for a denoiser that reads ids have any, and they end in its cue."""
    return next((family for family in FAMILIES.values() if ids[-1:] == [family.template.cue_id]), None)


def _pieces(ids: list[int]) -> list[Piece]:
    """Each image, each marker, and the text between them in whole characters."""
    vocabulary = qwen_vocabulary()
    pieces: list[Piece] = []
    for marker, grouped in groupby(ids, key=vocabulary.markers.get):
        run = list(grouped)
        if marker is None:
            pieces += [Piece(role="prompt", text=text, ids=part, count=len(part)) for text, part in _characters(run)]
        elif run[0] == IMAGE_PAD_ID:
            pieces.append(Piece(role="image", text=marker, ids=run[:1], count=len(run)))
        else:
            pieces += [Piece(role="template", text=marker, ids=[token], count=1) for token in run]
    return pieces


def _characters(ids: list[int]) -> list[tuple[str, list[int]]]:
    """The smallest groups of text tokens that spell whole characters."""
    decode = qwen_vocabulary().decode
    groups: list[list[int]] = []
    for token in ids:
        # A token that goes on with a code point's bytes decodes differently when alone. At most three came before.
        before = groups[-1][-3:] if groups else []
        if decode([*before, token]) == decode(before) + decode([token]):
            groups.append([])
        groups[-1].append(token)

    texts = [decode(group) for group in groups]
    boundaries = character_boundaries("".join(texts))
    whole: list[list[int]] = []
    for group, start in zip(groups, accumulate(map(len, texts), initial=0), strict=False):
        if start in boundaries:
            whole.append([])
        whole[-1] += group
    return [(decode(group), group) for group in whole]


def _mark_template(pieces: list[Piece], family: Family) -> None:
    """Tell the template's own words, such as "user", from the prompt. A token that holds some of both is prompt."""
    text = "".join(piece["text"] for piece in pieces)
    images = sum(piece["role"] == "image" for piece in pieces)
    start = len(next(filter(text.startswith, (opening_text(each.template, images) for each in family.editions)), ""))
    end = len(text.removesuffix(family.template.closing))
    for piece, piece_end in zip(pieces, accumulate(len(piece["text"]) for piece in pieces), strict=True):
        if piece["role"] == "prompt" and (piece_end <= start or piece_end - len(piece["text"]) >= end):
            piece["role"] = "template"


def _habit_notes(text: str) -> list[str]:
    found = ((re.search(pattern, text), advice) for pattern, advice in _HABITS)
    return [f"{match[0]} is read literally and {advice}." for match, advice in found if match]
