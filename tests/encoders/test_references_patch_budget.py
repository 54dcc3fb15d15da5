"""HiDream-O1's reference sizes and pixels against vectors from the authors' code."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qwenbridge.encoders.image_processor import ImageProcessor
from qwenbridge.encoders.layout import parse_layout
from qwenbridge.encoders.layout_drawing import box_corners
from qwenbridge.encoders.references import nearest_trained_size, prepare_references
from qwenbridge.encoders.references_patch_budget import budgets, patch_copy_size, vision_copy_size
from qwenbridge.families import HIDREAM_O1

DATA = Path(__file__).parent.parent / "data" / "hidream-o1"
CASES = json.loads((DATA / "cases.json").read_text(encoding="utf-8"))
SIZES = json.loads((DATA / "sizes.json").read_text(encoding="utf-8"))


def images_of(case):
    return [np.asarray(Image.open(DATA / name).convert("RGB"), np.float32) / 255 for name in case["references"]]


def size_of(picture):
    return [picture.shape[1], picture.shape[0]]


def test_every_reference_size_is_the_authors():
    for row in SIZES["references"]:
        side, vision_side = budgets(row["count"], row["target_wh"])
        patch_copy = patch_copy_size(tuple(row["image_wh"]), side)
        vision_copy = vision_copy_size(patch_copy, vision_side)
        assert list(patch_copy) == row["patch_size_wh"], row
        assert list(vision_copy) == row["vision_lanczos_wh"], row
        assert list(ImageProcessor().resized_size(vision_copy)) == row["vision_final_wh"], row


def test_one_image_and_no_size_keeps_its_aspect_and_shares_its_grid_with_the_target():
    for row in SIZES["keep_original_aspect"]:
        references = prepare_references(HIDREAM_O1, [np.zeros((*row["image_wh"][::-1], 3), np.uint8)])
        assert [references.width, references.height] == size_of(references.pictures[0]) == row["patch_size_wh"]
        assert size_of(references.vision_pictures[0]) == row["vision_final_wh"]


def test_the_nearest_trained_size_is_the_authors():
    for row in SIZES["snap"]:
        assert list(nearest_trained_size(HIDREAM_O1, *row["requested_wh"])) == row["snapped_wh"]


@pytest.mark.parametrize(("count", "layout"), [(2, None), (1, parse_layout("[[0, 1, 0, 1]]"))])
def test_several_images_or_a_layout_get_the_trained_size_nearest_the_first(count, layout):
    images = [np.zeros((90, 160, 3), np.float32), np.zeros((160, 90, 3), np.float32)][:count]
    references = prepare_references(HIDREAM_O1, images, layout=layout)
    assert (references.width, references.height) == (2560, 1440)


def test_nine_images_get_vision_copies_enlarged_to_the_processors_minimum():
    references = prepare_references(HIDREAM_O1, [np.zeros((8, 8, 3), np.float32)] * 9, width=256, height=256)
    assert references.vision.token_counts == [64] * 9
    assert size_of(references.vision_pictures[0]) == [256, 256]


@pytest.mark.parametrize("name", ["ref1", "ref3"])
def test_patches_and_vision_input_have_the_authors_pixels(name):
    case, expected = CASES["forward"][name], np.load(DATA / f"forward_{name}.npz")
    references = prepare_references(HIDREAM_O1, images_of(case), width=case["width"], height=case["height"])
    patches = [
        picture.reshape(len(picture) // 32, 32, -1, 32, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 3072)
        for picture in references.pictures
    ]
    assert (references.width, references.height, references.has_layout) == (case["width"], case["height"], False)
    np.testing.assert_array_equal(np.concatenate(patches), expected["ref_patches_u8"])
    np.testing.assert_array_equal(references.vision.image_grid_thw, expected["image_grid_thw"])
    np.testing.assert_allclose(references.vision.pixel_values, expected["pixel_values_u8"] / 127.5 - 1, atol=1e-6)


def test_vision_grids_at_full_size_are_the_authors():
    case = CASES["positions_full_size"]
    images = [np.zeros((height, width, 3), np.uint8) for width, height in case["reference_sizes"]]
    references = prepare_references(HIDREAM_O1, images, width=case["width"], height=case["height"])
    expected = np.load(DATA / "positions_full_size.npz")["image_grid_thw"]
    np.testing.assert_array_equal(references.vision.image_grid_thw, expected)


def test_a_layout_has_the_authors_boxes_borders_and_pixels():
    case, expected = CASES["layout"], np.load(DATA / "layout.npz")
    layout, (width, height) = parse_layout(json.dumps(case["boxes"])), (case["width"], case["height"])
    references = prepare_references(HIDREAM_O1, images_of(case), width=width, height=height, layout=layout)
    assert references.has_layout
    assert [list(box_corners(box, (width, height))) for box in layout.boxes] == expected["boxes_xyxy"].tolist()
    for source, name in zip(references.sources, ["bordered_0", "bordered_1", "bordered_2", "canvas"], strict=True):
        np.testing.assert_array_equal(source, expected[name])
    assert len(references.pictures) == len(references.vision.token_counts) == 4
    for index, picture in enumerate(references.pictures):
        np.testing.assert_array_equal(picture, expected[f"final_{index}"])
