import dataclasses
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vl_engine.frontend.regions import find_regions
from vl_engine.models.registry import family_of, parse_config
from vl_engine.outputs import Region
from vl_engine.protocol.request import Grid, Media, Prompt, Span


def prompt_of(*originals):
    """Each image was resized to 560x280."""
    return Prompt([], tuple(Span(0, Media(b"", "image", Grid(1, 20, 40), size, None)) for size in originals))


FAMILIES = {name: family_of(parse_config({"model_type": name})) for name in ("qwen2_vl", "qwen2_5_vl")}
PROMPT = prompt_of((2240, 1400))
BOX, DOT = (40, 100, 120, 200), (0, 0, 4, 5)  # what 10 20 30 40 and 0 0 1 1 become


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def found(text, family="qwen2_5_vl"):
    return [(region.kind, region.label, region.coordinates) for region in find_regions(text, PROMPT, FAMILIES[family])]


@pytest.mark.parametrize(
    "text, expected",
    [
        (
            "<|object_ref_start|>language switch<|object_ref_end|><|box_start|>(573,12),(591,39)<|box_end|>",
            [("box", "language switch", (1283.5, 16.8, 1323.8, 54.6))],
        ),
        ("<|box_start|>[[0, 500, 500, 1000]]<|box_end|>", [("box", None, (0, 700, 1120, 1400))]),
        ("click(start_box='<|box_start|>(500,250)<|box_end|>')", [("point", None, (1120, 350))]),
        (
            "<|object_ref_start|>a < b<|object_ref_end|><|quad_start|>(0,0),(500,0),(500,500),(0,500)<|quad_end|>",
            [("quad", "a < b", (0, 0, 1120, 0, 1120, 700, 0, 700))],
        ),
        (
            "<|object_ref_start|>cats<|object_ref_end|><|box_start|>(0,0)<|box_end|><|box_start|>(500,0)<|box_end|>"
            " and <|box_start|>(0,500)<|box_end|><|box_start|>(1,2",
            [("point", "cats", (0, 0)), ("point", "cats", (1120, 0)), ("point", None, (0, 700))],
        ),
    ],
)
def test_qwen2_vl_counts_in_thousandths(text, expected):
    assert found(text, "qwen2_vl") == expected


@pytest.mark.parametrize(
    "text, expected",
    [
        (
            '```json\n[\n\t{"bbox_2d": [10, 20, 30, 40], "label": "a {red} \\"box\\""},\n'
            '\t{"label": "点", "point_2d": [1.5, 2]},\n\t{"bbox_2d": [1, 2, 3',
            [("box", 'a {red} "box"', (40, 100, 120, 200)), ("point", "点", (6, 10))],
        ),
        ('{"found": [{"bbox_2d": [10, 20, 30, 40], "text_content": "EXIT"}]}', [("box", "EXIT", (40, 100, 120, 200))]),
        ("{'point_2d': ['1', '2'], 'label': 'cat'}", [("point", "cat", (4, 10))]),
        ('{"bbox_2d": [900, 40, -5, 20]}', [("box", None, (0, 100, 2240, 200))]),
        (
            '<points x1="1" y1="2" x2="3" y2="4" alt="eye">eyes</points>',
            [("point", "eye", (4, 10)), ("point", "eye", (12, 20))],
        ),
        ("<|box_start|>(10,20)<|box_end|>", [("point", None, (40, 100))]),
        ('{"bbox_2d": [1, 2, 3]} and {"size": [1, 2]} at (3, 4)', []),
        ('{"bbox_3d": [1, 2, 3, 4, 5, 6, 7, 8, 9], "label": "car"}, {"city": "Oslo", "coordinate": [59.9, 10.7]}', []),
        ('{"bbox_2d": [[10, 20, 30, 40], [0, 0, 1, 1]], "label": "a"}', [("box", "a", BOX), ("box", "a", DOT)]),
        ('{"bbox_2d": [[10, 20, 30, 40], [0, 0, 1, 1]], "label": ["a", "b"]}', [("box", "a", BOX), ("box", "b", DOT)]),
        ('{"bbox_2d": [[10, 20], [30, 40]]}', [("box", None, BOX)]),
        ('{"bbox_2d": "[10, 20, 30, 40]"}', [("box", None, BOX)]),
        ('{"point_2d": [[10, 20], [30, 40]]}', [("point", None, BOX[:2]), ("point", None, BOX[2:])]),
        ("<|box_start|>[[10, 20, 30, 40], [0, 0, 1, 1]]<|box_end|>", [("box", None, BOX), ("box", None, DOT)]),
        (
            '{"bbox": [10, 20, 30, 40], "label": "a", "bbox": [0, 0, 1, 1], "label": "b"}',
            [("box", "a", BOX), ("box", "b", DOT)],
        ),
        ('{ // cats\n "bbox_2d": [10, 20, 30, 40], [0, 0, 1, 1]}', [("box", None, BOX), ("box", None, DOT)]),
        ('{"bbox_2d": [x1, y1, x2, y2]} {"bbox_2d": "[x1, y1, x2, y2]"}', []),
        ('{"bbox_2d": [[0, 0], [1, 0], [1, 1], [0, 1]]}', [("quad", None, (0, 0, 4, 0, 4, 5, 0, 5))]),
        ('{"action": "drag", "start_coordinate": [10, 20]}', [("point", "drag", BOX[:2])]),
        ("<ref>cat</ref><box>(10,20),(30,40)</box>", [("box", "cat", BOX)]),
        (
            '{"attributes": {"label": "red"}, "bbox_2d": [10, 20, 30, 40], "label": "car",'
            ' "parts": [{"bbox_2d": [0, 0, 1, 1], "name": "wheel"}]}',
            [("box", "car", BOX), ("box", "wheel", DOT)],
        ),
        ('{"position": {"bbox_2d": [10, 20, 30, 40]}, "label": "car"}', [("box", "car", BOX)]),
        ('{"label": "a\nb", // it\'s 3 here\n "bbox_2d": [10, 20, 30, 40],}', [("box", "a\nb", BOX)]),
        ('{"text_content": "say "hi" now", "bbox_2d": [10, 20, 30, 40]}', [("box", None, BOX)]),
        (json.dumps({"text": "x" * 2000, "bbox_2d": [10, 20, 30, 40]}), [("box", "x" * 2000, BOX)]),
        ('If a <b, \\frac{1}{2 {"bbox_2d": [[10, 20, 30, 40], [1, 2', [("box", None, BOX)]),
        (
            '<h1 data-bbox="10 20 30 40"></h1><div class="image" data-bbox="0 0 1 1"><img data-bbox=\'0 0 1 1\'/>',
            [("box", "h1", BOX), ("box", "image", DOT), ("box", "img", DOT)],
        ),
        ('<p data-polygon="0 0 1 0 1 1 0 1">A</p>', [("quad", "p", (0, 0, 4, 0, 4, 5, 0, 5))]),
        ('<p data-polygon="10 20 30 20 30 30 20 40 10 40">A</p>', [("box", "p", BOX)]),
        (json.dumps({"html": '<p data-bbox="10 20 30 40">A</p>'}), [("box", "p", BOX)]),
        ("<!-- Table (10, 20, 30, 40) -->\n<!-- Image (0,0,1,1) -->", [("box", "table", BOX), ("box", "image", DOT)]),
        (call("computer_use", action="left_click", coordinate=[10, 20]), [("point", "left_click", BOX[:2])]),
        (
            call("mobile_use", action="swipe", coordinate=[10, 20], coordinate2=[30, 40]),
            [("point", "swipe", BOX[:2]), ("point", "swipe", BOX[2:])],
        ),
    ],
)
def test_qwen2_5_vl_counts_in_resized_pixels(text, expected):
    assert found(text) == expected


def test_doctags_count_to_500_and_are_labelled_by_their_element():
    text = (
        "<doctag><text><loc_29><loc_87><loc_469><loc_104>In {'November</text>\n"
        "<otsl><loc_0><loc_0><loc_250><loc_500><ched>a<nl><caption><loc_1><loc_2><loc_3><loc_4>Table 1</caption></otsl>"
        "<unordered_list><list_item><loc_5><loc_6><loc_7><loc_8>it's</list_item>\n</unordered_list><text><loc_1><loc_2>"
    )
    regions = find_regions(text, prompt_of((1000, 500)), SimpleNamespace(box_extent=lambda _: (500, 500)))
    assert [(region.label, region.coordinates) for region in regions] == [
        ("text", (58, 87, 938, 104)),
        ("otsl", (0, 0, 500, 500)),
        ("caption", (2, 2, 6, 4)),
        ("list_item", (10, 6, 14, 8)),
    ]


POINT, TWO = '{"point_2d": [280, 140]}', prompt_of((10, 10), (100, 50))


def placed(text, prompt=TWO, *options):
    regions = find_regions(text, prompt, FAMILIES["qwen2_5_vl"], *options)
    return [(region.media_index, region.coordinates) for region in regions]


def test_a_region_has_no_picture_if_there_are_several_and_nothing_says_which():
    assert placed(POINT) == [(None, ())]
    assert placed(POINT, prompt_of((100, 50), (100, 50))) == [(None, (50, 25))]
    assert placed(POINT, prompt_of()) == []


def test_the_answer_or_the_caller_may_say_which_picture_is_meant():
    assert placed(call("image_zoom_in_tool", bbox_2d=[0, 0, 280, 140], label="a", img_idx=0)) == [(0, (0, 0, 5, 5))]
    assert placed(call("computer_use", action="left_click", coordinate=[280, 140])) == [(1, (50, 25))]
    assert placed(f'{{"found": [{POINT}], "img_idx": 0}}') == [(0, (5, 5))]
    assert placed(f"{POINT}<page_break>{POINT}") == [(0, (5, 5)), (1, (50, 25))]
    assert placed(POINT * 2, TWO, [1, 0]) == [(1, (50, 25))] * 2 + [(0, (5, 5))] * 2


def test_a_box_with_a_time_is_in_the_video():
    first, last = TWO.spans
    prompt = Prompt([], (Span(0, dataclasses.replace(first.media, kind="video")), last))
    regions = find_regions('[{"time": 1.5, "bbox_2d": [0, 0, 280, 140]}]', prompt, FAMILIES["qwen2_5_vl"])
    assert regions == [Region("box", None, (0, 0, 5, 5), 0, time=1.5)]


def test_regions_times_pictures_times_choices_are_bounded():
    pages = prompt_of(*[(100, 50)] * 100)
    assert placed(POINT * 100, pages, range(100), 128) == [(None, (50, 25))] * 100


def test_deep_nesting_overflows_no_stack():
    assert found('{"a": ' * 3000 + '{"bbox_2d": ' + "[" * 3000 + "10, 20, 30, 40]") == [("box", None, BOX)]


@given(st.lists(st.tuples(st.text(), st.integers(0, 560), st.integers(0, 280))), st.booleans())
def test_any_label_comes_back(points, ensure_ascii):
    text = json.dumps([{"label": label, "point_2d": [x, y]} for label, x, y in points], ensure_ascii=ensure_ascii)
    assert found(text) == [("point", label, (4 * x, 5 * y)) for label, x, y in points]


SCRAPS = [
    *("<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|object_ref_end|>", "<points ", 'x="', 'y="', ">"),
    *('{"point_2d": [', '"label": "', "\\ud800", "]}", "1", "-2.5", "9" * 400, ",", '"', "\\", "{", "}"),
    *("[", "]", "(", "'", ":", "1e999", '"img_idx": ', '"time": ', "<loc_1>" * 4, '<p data-polygon="', '">'),
]


@given(st.lists(st.sampled_from(SCRAPS), max_size=30).map("".join))
@settings(max_examples=400)
def test_any_text_gives_regions_inside_the_picture(text):
    for _, label, coordinates in found(text):
        assert all(0 <= value <= (2240, 1400)[i % 2] for i, value in enumerate(coordinates))
        (label or "").encode()
