"""QwenBridge Paste, called in this process. test_editing_workflows.py runs it in the workflows that ship."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError
from qwenbridge.nodes.paste import Paste
from support import calls

BLACK, WHITE = torch.zeros(1, 40, 60, 3), torch.ones(1, 32, 32, 3)
sides = st.integers(1, 40)


def mask_of(columns):
    mask = torch.zeros(1, 40, 60)
    mask[..., columns] = 1
    return mask


@given(sides, sides, sides, sides, st.sampled_from([3, 4]), st.sampled_from([3, 4]), st.integers(0, 50))
def test_the_size_and_all_outside_the_mask_stay(width, height, new_width, new_height, channels, new_channels, edge):
    torch.manual_seed(width * height)
    original, inpainted = torch.rand(1, height, width, channels), torch.rand(2, new_height, new_width, new_channels)
    mask = (torch.rand(height, width) * 2 - 1).clamp(min=0)
    result = Paste.run(inpainted, original, mask, edge)[0]
    assert result.shape == (2, height, width, channels)
    assert (result == original)[:, mask == 0].all()
    assert 0 <= result.min() <= result.max() <= 1


@pytest.mark.parametrize(
    ("columns", "soft_edge", "row"),
    [
        (slice(2, 60), 3, [0, 0, 0.25, 0.5, 0.75, *[1] * 55]),  # the picture's own border is no edge
        (slice(2, 60), 0, [0, 0, *[1] * 58]),
        (slice(0, 60), 16, [1] * 60),
        ([1, 2, 3, *range(57, 60)], 16, [0, 0.5, 1, 0.5, *[0] * 53, 1 / 3, 2 / 3, 1]),
    ],
)
def test_the_edge_fades_inside_the_mask_and_thin_strokes_still_count(columns, soft_edge, row):
    result = Paste.run(WHITE, BLACK, mask_of(columns), soft_edge)[0]
    np.testing.assert_allclose(result[0, ..., 0], np.broadcast_to(row, (40, 60)), atol=1e-6)


def test_transparency_is_white_in_an_original_without_alpha_and_a_missing_alpha_is_opaque():
    clear, everywhere = torch.zeros(1, 40, 60, 4), mask_of(slice(None))
    assert Paste.run(clear, BLACK, everywhere, 0)[0].unique().tolist() == [1]
    assert Paste.run(BLACK, clear, everywhere, 0)[0][0, 0, 0].tolist() == [0, 0, 0, 1]


def test_the_mask_of_a_picture_without_alpha_gives_the_original_and_a_warning():
    unpainted = torch.zeros(1, 64, 64)
    assert torch.equal(Paste.run(WHITE, BLACK, unpainted, 16)[0], BLACK)
    assert "The mask is empty" in calls.shown(Paste.run, WHITE, BLACK, unpainted, 16)
    assert "60 x 40: 50.0% is new" in calls.shown(Paste.run, WHITE, BLACK, mask_of(slice(30)), 16)


@pytest.mark.parametrize(
    ("inpainted", "message"),
    [(torch.ones(3, 8, 8, 3), "batches of 2, 3 and 1"), (torch.ones(1, 8, 8), r"inpainted has the shape \[1, 8, 8\]")],
)
def test_pictures_that_do_not_fit_are_refused(inpainted, message):
    with pytest.raises(QwenBridgeError, match=message):
        Paste.run(inpainted, BLACK.expand(2, -1, -1, -1), mask_of(0), 16)
