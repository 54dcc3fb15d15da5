"""The node that prepares reference images and the canvas."""

import torch
from comfy.sd import CLIP, VAE
from comfy_api.latest import io, ui

from ..encoders.clip_tokenizer import family_of
from ..encoders.layout import Layout
from ..encoders.prepared import References
from ..encoders.reference_names import reference_name
from ..encoders.reference_tensors import crop_region, empty_latent, encode_references, previews
from ..encoders.references import DEFAULT_RESOLUTION, reference_rule
from ..families import FAMILIES, MAX_PICTURE_SIDE, MAX_REFERENCES
from ..notices import warn
from . import family_titles
from .base import CATEGORY, LayoutSocket, Node, ReferencesSocket

IMAGE_NAMES = [f"image_{number}" for number in range(1, MAX_REFERENCES + 1)]


def _side(name: str, default: int, tooltip: str) -> io.Int.Input:
    return io.Int.Input(name, default=default, min=0, max=MAX_PICTURE_SIDE, step=32, tooltip=tooltip)


class Images(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        image = io.Image.Input("image", tooltip="An image to edit or draw from. A batch counts as several.")
        editors = [family for family in FAMILIES.values() if family.reference_rule]
        return io.Schema(
            node_id="QwenBridgeImages",
            display_name="QwenBridge Images",
            category=CATEGORY,
            description="Sizes images for editing as the model's authors do, makes a canvas to match, "
            "and shows each image as the model gets it, its name in a prompt and its cost in tokens.",
            has_intermediate_output=True,
            inputs=[
                io.Clip.Input("clip", tooltip="The CLIP that also goes to QwenBridge Encode. It tells the family."),
                io.Vae.Input("vae", optional=True, tooltip=f"Needed for {family_titles.EDITING_WITH_VAE}."),
                io.Autogrow.Input(
                    "images",
                    template=io.Autogrow.TemplateNames(image, names=IMAGE_NAMES, min=1),
                    tooltip=f"1 to {MAX_REFERENCES} images of any sizes, in the order that the prompt names them.",
                ),
                _side("width", 0, "Of the new picture. With width and height both 0, it follows the first image."),
                _side("height", 0, "Of the new picture. With width and height both 0, it follows the first image."),
                _side(
                    "resolution",
                    DEFAULT_RESOLUTION,
                    "Each image gets the area of a square with this side; 0 keeps its own size. "
                    + " ".join(f"{each.title} {reference_rule(each).sizing}." for each in editors),
                ),
                io.Int.Input("batch_size", default=1, min=1, max=64, tooltip="How many pictures to make in one run."),
                LayoutSocket.Input(
                    "layout",
                    optional=True,
                    tooltip=f"{family_titles.WITH_LAYOUT} only: where each image goes, from QwenBridge Layout.",
                ),
                io.Boolean.Input(
                    "first_edition",
                    default=False,
                    optional=True,
                    tooltip=f"On only for the first {family_titles.FIRST_EDITIONS}, without a date in its name. "
                    "It takes one image, and sees it larger than its successors do.",
                ),
            ],
            outputs=[
                ReferencesSocket.Output(display_name="references", tooltip="For QwenBridge Encode."),
                io.Latent.Output(display_name="latent", tooltip="An empty canvas of the new picture's size."),
                io.Image.Output(
                    display_name="preview", is_output_list=True, tooltip="Each image exactly as the model gets it."
                ),
                io.BoundingBox.Output(
                    display_name="crop_region",
                    tooltip="For Crop Image after VAE Decode. It cuts off a margin that was added to a single image.",
                ),
            ],
        )

    @classmethod
    def run(
        cls,
        clip: CLIP,
        images: dict[str, torch.Tensor | None],
        width: int,
        height: int,
        resolution: int,
        batch_size: int,
        vae: VAE | None = None,
        layout: Layout | None = None,
        first_edition: bool = False,
    ) -> io.NodeOutput:
        connected = {name: batch for name in IMAGE_NAMES if (batch := images.get(name)) is not None}
        batches = list(connected.values())
        references = encode_references(
            family_of(clip),
            batches,
            vae,
            width=width,
            height=height,
            resolution=resolution,
            layout=layout,
            first_edition=first_edition,
        )
        _mention_renumbering(connected)
        pictures = previews(references)
        shown = [
            {**ui.PreviewImage(picture).values[0], "caption": caption}
            for picture, caption in zip(pictures, _captions(references), strict=True)
        ]
        # Not under "images": the page draws those on whichever tab is open, and API clients take them for results.
        outputs = references, empty_latent(references, batch_size), pictures, crop_region(references)
        return io.NodeOutput(*outputs, ui={"qwenbridge_pictures": shown})


def _captions(references: References) -> list[str]:
    family, count = FAMILIES[references.family], len(references.pictures) - references.has_layout
    names = [reference_name(family, number, count) or f"Image {number}" for number in range(1, count + 1)]
    return names + ["Layout"] * references.has_layout


def _mention_renumbering(connected: dict[str, torch.Tensor]) -> None:
    moved, number = [], 1
    for name, batch in connected.items():
        if len(batch) and name != f"image_{number}":
            moved.append(f"{name} is image {number}")
        number += len(batch)
    if moved:
        warn(f"An input is empty, bypassed or a batch, so {', '.join(moved)}. Use these numbers in the prompt.")
