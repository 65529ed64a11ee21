import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.inputs.shorthand import parse_tool_calls
from vl_engine.outputs import ToolCall
from vl_engine.tools.hermes import HermesParser
from vl_engine.tools.parser import ToolCallDelta
from vl_engine.tools.toolset import read_tools

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("zoom", "天气")]


def block(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def streamed(text, step):
    parser = HermesParser(read_tools(TOOLS))
    events = [event for start in range(0, len(text), step) for event in parser.push(text[start : start + step])]
    events += parser.flush()
    deltas = [event for event in events if isinstance(event, ToolCallDelta)]
    calls = [
        ToolCall(first.name, "".join(delta.arguments for delta in deltas if delta.index == first.index))
        for first in deltas
        if first.name
    ]
    assert parser.calls == len(calls)
    return "".join(event for event in events if isinstance(event, str)), calls


@pytest.mark.parametrize(
    "text, content, calls",
    [
        (" a < b, and <tool \n", " a < b, and <tool \n", []),
        (f"Looking.\n{block('zoom', '{}')}\n{block('天气', '{ }')}\n", "Looking.", [("zoom", "{}"), ("天气", "{ }")]),
        (block("zoom", '{"a": "\\"}</tool_call>"}'), "", [("zoom", '{"a": "\\"}</tool_call>"}')]),
        ('<tool_call>{"arguments": {"a":1}, "name": "zoom"}</tool_call>', "", [("zoom", '{"a": 1}')]),
        ('<tool_call>{"name": "zoom", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("zoom", '{"a": 1}')]),
        ('<tool_call>{"name": "zoom"}', "", [("zoom", "{}")]),
        ('<tool_call>{"name": "zoom", "arguments": {"a": "cut sho', "", [("zoom", '{"a": "cut sho')]),
        (block("other", "{}"), block("other", "{}"), []),
        *(
            (f'<tool_call>{{"name": "zoom", {rest}}}</tool_call>', "", [("zoom", '{"a": 1}')])
            for rest in ('"args": {"a": 1}', '"input": {"a": 1}', '"a": 1', '"arguments": {"a": 1}, "id": "x"')
        ),
        (block("zoom", '{"a": 1}, "b": 2'), '"b": 2}', [("zoom", '{"a": 1}')]),
        ('<tool_call>{"name": "zoom"} Then:\n' + block("天气", "{}"), "Then:", [("zoom", "{}"), ("天气", "{}")]),
        (block("zoom", '{"a": "b}') + block("天气", "{}"), "", [("zoom", '{"a": "b"}'), ("天气", "{}")]),
        (
            '<tool_call>{"arguments": {"a": "</tool_call>"}, "name": "zoom"}</tool_call>',
            "",
            [("zoom", '{"a": "</tool_call>"}')],
        ),
        ("<tool_call>{'name': 'zoom', 'arguments': {'a': 1}}</tool_call>", "", [("zoom", '{"a": 1}')]),
        ('<tool_call>{"function": {"name": "zoom"}}</tool_call>', "", [("zoom", "{}")]),
        ('<tool_call>{"name": "zoom"}\nDone.', "Done.", [("zoom", "{}")]),
        (f'<tool_call>{{"name": "zoom"}}\n{block("天气", "{}")}', "", [("zoom", "{}"), ("天气", "{}")]),
        (block("zoom", '{}}\n{"name": "天气", "arguments": {}'), "", [("zoom", "{}"), ("天气", "{}")]),
        ('<tool_call>[{"name": "zoom"}, {"name": "天气"}]</tool_call>', "", [("zoom", "{}"), ("天气", "{}")]),
        (f"I write <tool_call> now.\n{block('zoom', '{}')}", "I write <tool_call> now.", [("zoom", "{}")]),
        (f'<tool_call>{{"na</tool_call>{block("zoom", "{}")}', '<tool_call>{"na</tool_call>', [("zoom", "{}")]),
        ("Write <tool_call> and </tool_call>.", "Write <tool_call> and </tool_call>.", []),
        ('<tool_call>{"na', '<tool_call>{"na', []),
    ],
)
def test_calls_are_parted_from_content(text, content, calls):
    assert parse_tool_calls(text, TOOLS) == streamed(text, 1) == (content, [ToolCall(*call) for call in calls])


@pytest.mark.parametrize(
    "written, meant",
    [
        ('{"a": "one\ntwo\tthree\r\x01"}', {"a": "one\ntwo\tthree\r\x01"}),
        (r'{"a": "C:\users\d+ \u00e9 it\'s"}', {"a": r"C:\users\d+ é it's"}),
        (
            """{'a': 'say "hi"', 'b': [True, None, ], "True": "None,}",\n}""",
            {"a": 'say "hi"', "b": [True, None], "True": "None,}"},
        ),
        ('{"a": 1 // don\'t\n}', {"a": 1}),
        ('{"a": "5" disk"}', {"a": '5" disk'}),
        ('{"a": [{"b": 1]}', {"a": [{"b": 1}]}),
        ('{"a": [1, 2}', {"a": [1, 2]}),
    ],
)
def test_arguments_are_json_wherever_their_meaning_is_plain(written, meant):
    name_last = f'<tool_call>{{"arguments": {written}, "name": "zoom"}}</tool_call>'
    for text in (block("zoom", written), name_last, block("zoom", json.dumps(written))):
        for content, [call] in (parse_tool_calls(text, TOOLS), streamed(text, 1)):
            assert (content, json.loads(call.arguments)) == ("", meant)


def test_brackets_left_open_at_the_closing_tag_are_closed():
    _, [call] = streamed('<tool_call>{"name": "zoom", "arguments": {"a": [1\n</tool_call>', 1)
    assert json.loads(call.arguments) == {"a": [1]}


def test_arguments_stream_before_the_call_ends():
    parser = HermesParser(read_tools(TOOLS))
    assert parser.push('<tool_call>\n{"name": "zoom", "arguments": {"a') == [
        ToolCallDelta(0, "zoom", ""),
        ToolCallDelta(0, None, '{"a'),
    ]


def test_without_parallel_calls_only_the_first_counts():
    text = block("zoom", "{}") + block("天气", "{}")
    assert parse_tool_calls(text, TOOLS, parallel_tool_calls=False) == ("", [ToolCall("zoom", "{}")])


VALUES = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=5
)


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=3), st.integers(1, 9))
def test_any_arguments_come_back(arguments, step):
    written = [json.dumps(each, ensure_ascii=False) for each in arguments]
    text = "\n".join(block("zoom", each) for each in written)
    assert streamed(text, step) == ("", [ToolCall("zoom", each) for each in written])


SCRAPS = [
    "<tool_call>",
    "</tool_call>",
    '{"name": "zoom"',
    ', "arguments": ',
    '<tool_call>{"name":"zoom","arguments":{',
]


@given(st.lists(st.sampled_from([*SCRAPS, "True", *"{}[],\"'\\< \nxu`"]), max_size=20).map("".join), st.integers(1, 9))
@settings(max_examples=500)
def test_any_text_parses_the_same_however_it_is_cut(text, step):
    content, calls = streamed(text, step)
    assert (content, calls) == parse_tool_calls(text, TOOLS)
    assert calls or content == text
