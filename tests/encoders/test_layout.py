"""Layout boxes as people paste them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import QwenBridgeError, notices, parse_layout
from qwenbridge.encoders.layout_drawing import box_corners, draw_layout
from qwenbridge.nodes.layout import LayoutBoxes

BOXES = ((0.1, 0.45, 0.2, 0.9), (50, 95, 5, 95))
PLAIN = "[[0.1, 0.45, 0.2, 0.9], [50, 95, 5, 95]]"
NUMBER = st.integers(-5000, 5000) | st.floats(allow_nan=False, allow_infinity=False)
BOX = st.tuples(NUMBER, NUMBER, NUMBER, NUMBER)


def is_in_one_unit(box):
    return (max(map(abs, box[:2])) <= 1) == (max(map(abs, box[2:])) <= 1)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        f"\ufeff {PLAIN}\r\n",
        f"```json\n{PLAIN}\n```",
        f"`{PLAIN}`",
        f"// from the storyboard\n{PLAIN} // girl, dog",
        PLAIN.replace(" ", "\u00a0"),
        "[[0.1, 0.45, 0.2, 0.9,],\n [50, 95, 5, 95],\n]",
        "[[0.1, 0.45, 0.2, 0.9], // girl\n [50, 95, 5, 95] , // dog\n]",
        "[(0.1, 0.45, 0.2, 0.9), (50, 95, 5, 95)]",
        "【［0.1，0.45，0.2，0.9］，［50，95，5，95］】",
        '[["0.1", "0.45", "0.2", "0.9"], [5e1, 95.0, 5, 95]]',
        f"{{“layout_bboxes”: {PLAIN}}}",
        f"{{'boxes': {PLAIN}}}",
        '[{"bbox": [0.1, 0.45, 0.2, 0.9], "text": "it\'s “her” (left),] // `"}, {"label": 2, "box": [50, 95, 5, 95]}]',
    ],
)
def test_pasted_forms_give_the_same_boxes(text):
    assert parse_layout(text).boxes == BOXES


@pytest.mark.parametrize("text", ["[50, 95, 5, 95]", '{"bbox": [50, 95, 5, 95]}', '{"boxes": [50, 95, 5, 95]}'])
def test_one_box_needs_no_list_around_it(text):
    assert parse_layout(text).boxes == BOXES[1:]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "The layout is empty"),
        ("[]", "holds no boxes"),
        (f'{{"regions": {PLAIN}}}', "holds no boxes.*layout_bboxes"),
        ("[[0, 1, 0, 1]\n [0, 1, 0, 1]]", r"line 2, column 2, at '\[0, 1, 0, 1\]\]'"),
        ("```json\n[[0，1，0，x]]```", "line 2, column 9, at 'x"),
        ("[[0, 1, 0, 1]", r"line 1, column 14, where it ends: it lacks the closing \]\."),
        ('{"boxes": [[0, 1, 0, 1\n```', r"it lacks the closing \]\]\}\."),
        ("[[0.1, 45, 0.2, 0.9], [0.5, 0.95, 0.05, 0.95]]", "Box 1 has 45, so all its numbers count as percent"),
        ("[[0, 1, 0, 1], [0.55, 1.05, 0.2, 0.9]]", "Box 2 has 1.05,"),
        ("[[0.1, 0.45, 200, 900]]", "Box 1 has 900, so all its numbers count as pixels"),
        ("[0, 1, 0, 1], [0, 1, 0, 1]", "line 1, column 13"),
        (f"Here are the boxes: {PLAIN}", "line 1, column 1, at 'Here"),
        ("[[0,1, 0,45, 0,2, 0,9]]", "Box 1 is .*decimal points"),
        ("[[0, 1, 0, 1], [0, 1, 0]]", "Box 2 is .*four numbers"),
        ("[[0, 1, 0, NaN]]", "Box 1 is"),
        ("[[0, 1, 0, 1e999]]", "Box 1 is"),
        ("[[0, true, 0, 1]]", "Box 1 is"),
        ('[{"bbox_2d": [0, 0, 500, 500]}]', "Box 1 is .*x1, x2, y1, y2"),
        ('{"bbox": [0, 1, 0, 1], "bbox": [0, 1, 0, 1]}', "both 'bbox' and 'bbox'"),
        pytest.param(json.dumps([[0, 1, 0, 1]] * 65), "65 boxes. The limit is 64", id="65 boxes"),
        pytest.param("[" * 100_000, "nest too deeply", id="deep"),
        pytest.param("“" * 100_001, "100,001 characters", id="long"),
    ],
)
def test_a_fault_is_named_with_its_place(text, message):
    with pytest.raises(QwenBridgeError, match=message):
        parse_layout(text)


@given(
    st.lists(
        st.tuples(BOX.filter(is_in_one_unit), st.sampled_from([None, "bbox", "box"]), st.text()), min_size=1, max_size=5
    ),
    st.sampled_from([None, "layout_bboxes", "bboxes", "boxes", "bbox_list"]),
    st.sampled_from([None, 2, "\t"]),
    st.booleans(),
)
def test_valid_json_is_read_as_it_is_whatever_its_labels(items, list_key, indent, ascii_only):
    listed = [{"text": label, key: box} if key else box for box, key, label in items]
    text = json.dumps({list_key: listed} if list_key else listed, indent=indent, ensure_ascii=ascii_only)
    assert parse_layout(text).boxes == tuple(box for box, _, _ in items)


@given(st.integers(0, len(PLAIN)), st.integers(0, 3), st.text("[]{}(),:\"'“”`/\\\n -.e019，\ud800", max_size=3))
def test_any_slip_gives_boxes_or_a_message(place, lost, typed):
    try:
        layout = parse_layout(PLAIN[:place] + typed + PLAIN[place + lost :])
    except QwenBridgeError as error:
        assert b"[0.1, 0.45, 0.2, 0.9]" in str(error).encode()
    else:
        assert {len(box) for box in layout.boxes} == {4}


@given(BOX)
def test_any_box_lies_inside_the_picture_or_is_refused(box):
    try:
        left, top, right, bottom = box_corners(box, (640, 480))
    except QwenBridgeError as error:
        assert "covers no area of a 640 x 480 picture" in str(error)
    else:
        assert 0 <= left < right < 640 and 0 <= top < bottom < 480


@pytest.mark.parametrize("box", [(0.25, 0.5, 0.1, 0.75), (25, 50, 10, 75), (160, 320, 48, 360)])
def test_fractions_percent_and_pixels(box):
    assert box_corners(box, (640, 480)) == (160, 48, 320, 360)


def test_what_the_drawing_changes_or_leaves_out_is_mentioned():
    boxes = [[0.9, 0.1, 0, 1], [0, 0.1, 0, 0.1], [0, 900, 0, 200], *[[0, 0.5, 0, 0.5]] * 3]
    with notices.collect() as given_notices:
        _, colours = draw_layout(parse_layout(json.dumps(boxes)), (640, 480))
    swapped, cut, left_out = given_notices
    assert swapped.startswith("Box 1") and "swapped" in swapped
    assert cut.startswith("Box 3") and "cut to the 640 x 480" in cut
    assert left_out.endswith("Left out: 2.")
    assert list(colours) == [0, 2, 3, 4, 5]


def test_a_fraction_just_over_the_edge_is_read_as_the_authors_do_with_a_notice():
    with notices.collect() as given:
        assert box_corners((0.55, 1.05, 0.2, 0.9), (2048, 2048)) == (11, 4, 22, 18)
    assert "read as percent" in given[0]


@pytest.mark.parametrize("boxes", [BOXES, np.array(BOXES), {"layout_bboxes": [{"bbox": list(box)} for box in BOXES]}])
def test_boxes_need_not_be_text(boxes):
    assert parse_layout(boxes).boxes == BOXES


def test_the_node_shows_each_boxs_unit():
    with notices.collect() as shown:
        LayoutBoxes.run("[[0, 0.5, 0, 1], [50, 95, 5, 95], [10, 450, 20, 90]]")
    assert [line.partition(":")[0] for line in shown] == [
        "Box 1, in fractions",
        "Box 2, in percent",
        "Box 3, in pixels",
    ]
