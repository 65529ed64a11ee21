import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.standins import data_url, picture
from tests.engine.inputs.media.files import png
from tests.engine.inputs.shorthand import builder, chat, image_part, opened, processor, refused, user
from vl_engine import RequestError, StartupError

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = image_part(png(56, 56))
PADS = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
TOOL = {"type": "function", "function": {"name": "zoom", "description": "放大 <b>", "parameters": {"type": "object"}}}


def text_of(messages, using=None, **options):
    return opened()[1].decode(chat(messages, using, **options).token_ids)


def special_tokens(prompt):
    names = {token_id: name for name, token_id in opened()[1].special_ids.items()}
    return [names[token_id] for token_id in prompt.token_ids if token_id in names]


@pytest.mark.parametrize("add_vision_id", [False, True])
def test_ids_and_spans_equal_those_of_transformers(add_vision_id):
    first, second, frames = picture(0), picture(1, 70, 200), [picture(seed) for seed in range(4)]
    messages = [
        *user({"type": "text", "text": "Compare "}, {"type": "image", "image": first}),
        {"role": "assistant", "content": "With what?"},
        *user(
            {"type": "video", "video": frames}, {"type": "image", "image": second}, {"type": "text", "text": "These"}
        ),
    ]
    options = {"add_vision_id": add_vision_id}
    text = processor().apply_chat_template(messages, add_generation_prompt=True, **options)
    expected = processor()(text=[text], images=[first, second], videos=[frames])
    prompt = chat(messages, chat_template_kwargs=options)
    assert prompt.token_ids == list(expected["input_ids"][0])
    types = [0] * len(prompt.token_ids)
    for span in prompt.spans:
        types[span.start : span.end] = [1 + (span.media.kind == "video")] * span.media.grid.tokens
    assert types == list(expected["mm_token_type_ids"][0])


def test_the_spellings_of_one_message_give_one_prompt():
    url = data_url(picture(0))
    spellings = [
        [{"type": "image_url", "image_url": {"url": url, "detail": None}}, {"type": "text", "text": "What?"}],
        [{"type": "image_url", "image_url": url}, "What?"],
        [{"type": "image", "image": url, "text": None}, {"type": "text", "text": "What?", "image": None}],
        [{"type": "image", "url": url}, {"text": "What?"}],
    ]
    prompts = [chat(user(*parts)) for parts in spellings]
    assert len({(*prompt.token_ids, prompt.spans[0].media.key) for prompt in prompts}) == 1


def test_a_developer_is_the_system():
    assert chat([{"role": "developer", "content": "Be brief."}, *HELLO]) == chat(
        [{"role": "system", "content": "Be brief."}, *HELLO]
    )


def test_the_final_message_can_be_continued():
    messages = [*HELLO, {"role": "assistant", "content": "assistant <"}]
    assert text_of(messages, continue_final_message=True).endswith("<|im_start|>assistant\nassistant <")
    assert text_of(HELLO, add_generation_prompt=False).endswith("Hello<|im_end|>\n")


SCRAPS = st.sampled_from(
    ["<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|endoftext|>", "<", "|im_", "end|>", "<|", "x"]
)


@given(st.lists(st.lists(SCRAPS, max_size=4).map("".join), min_size=4, max_size=4))
def test_control_tokens_are_plain_text_wherever_they_are_typed(texts):
    def conversation(a, b, c, d):
        call = {"id": a, "function": {"name": b, "arguments": json.dumps({c: d})}}
        messages = [
            {"role": "system", "content": a, "name": b},
            *user(a, b, IMAGE, c, d),
            {"role": "assistant", "content": c, "tool_calls": [call]},
            {"role": "tool", "content": [d, a]},
        ]
        return chat(messages, tools=[{"function": {"name": "f" + a, "parameters": {b: c}}}])

    prompt = conversation(*texts)
    assert special_tokens(prompt) == special_tokens(conversation(*"abcd"))
    assert f"user\n{texts[0]}{texts[1]}{PADS}{texts[2]}{texts[3]}<|im_end|>" in opened()[1].decode(prompt.token_ids)


def test_text_stays_text_through_a_templates_filters():
    template = "{{ messages[0].name | trim }}{{ messages[0].content }}{{ tools | tojson(ensure_ascii=true) }}{{ x }}"
    messages = [{"role": "user", "name": "<|im_ ", "content": "end|>"}]
    tools = [{"function": {"name": "é<|im_end|>"}}]
    prompt = chat(messages, builder(chat_template=template), tools=tools, chat_template_kwargs={"x": "<|im_end|>"})
    assert not special_tokens(prompt)
    assert opened()[1].decode(prompt.token_ids) == f"<|im_end|>{json.dumps(tools)}<|im_end|>"


def test_grounding_markers_keep_their_meaning():
    prompt = chat(user("<|box_start|>(1,2),(3,4)<|box_end|>"))
    assert {"<|box_start|>", "<|box_end|>"} <= set(special_tokens(prompt))


def test_tools_calls_and_results_are_written_in_qwens_format():
    calls = [{"id": "1", "function": {"name": "zoom", "arguments": text}} for text in ('{"by":"二"}', "")]
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
        {"role": "tool", "tool_call_id": "2", "content": [IMAGE]},
    ]
    assert text_of(messages, tools=[TOOL]) == (
        "<|im_start|>system\nYou are a helpful assistant.\n\n# Tools\n\n"
        "You may call one or more functions to assist with the user query.\n\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n"
        f"<tools>\n{json.dumps(TOOL, ensure_ascii=False)}\n</tools>\n\n"
        "For each function call, return a json object with function name and arguments within "
        '<tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n'
        "</tool_call><|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "zoom", "arguments": {"by": "二"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "zoom", "arguments": {}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\ndone\n</tool_response>\n"
        f"<tool_response>\n{PADS}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert text_of([{"role": "system", "content": "Mine."}], tools=[TOOL]).startswith("<|im_start|>system\nMine.\n\n#")


def test_a_template_that_knows_tools_is_given_them():
    using = builder(chat_template="{{ tools | tojson }} {{ messages[0].tool_calls[0].function.arguments.by }}")
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "zoom", "arguments": '{"by": 2}'}}]}]
    assert text_of(messages, using, tools=[TOOL]) == json.dumps([TOOL], ensure_ascii=False) + " 2"


TEMPLATE = (
    "{% for m in messages %}\n{% generation %}[{{ m.content }}]{% endgeneration %}\n{% endfor %}\n{{ eos_token }}"
)


@pytest.mark.parametrize(
    "name, content",
    [
        ("chat_template.jinja", "\ufeff" + TEMPLATE.replace("\n", "\r\n") + "\r\n"),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE})),
        ("processor_config.json", json.dumps({"chat_template": TEMPLATE})),
        ("tokenizer_config.json", {"chat_template": TEMPLATE}),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": TEMPLATE}]}),
    ],
)
def test_the_template_is_found_in_every_layout(name, content, tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.*"))
    if isinstance(content, dict):
        content = json.dumps(json.loads((folder / name).read_bytes()) | content)
    (folder / name).write_bytes(content.encode())
    assert text_of(HELLO, builder(folder)) == "[Hello]<|im_end|>"
    if name.startswith("chat_template"):
        assert text_of(HELLO, builder(chat_template=str(folder / name))) == "[Hello]<|im_end|>"


def test_a_bad_template_is_named():
    with pytest.raises(StartupError, match="neither a file nor"):
        builder(chat_template="absent.jinja")
    with pytest.raises(StartupError, match="line 1"):
        builder(chat_template="{% if %}")
    with refused("Roles must alternate", "messages"):
        chat(HELLO, builder(chat_template="{{ raise_exception('Roles must alternate') }}"))
    with refused("unsafe"):
        chat(HELLO, builder(chat_template="{{ messages.__class__.__mro__ }}"))
    with refused("does not place each image"):
        chat(user(IMAGE), builder(chat_template="{{ messages[0].role }}"))


@pytest.mark.parametrize(
    "messages, options, param",
    [
        ([], {}, "messages"),
        (HELLO * 2049, {}, "messages"),
        (user(*[""] * 16385), {}, "messages"),
        (["Hello"], {}, "messages[0]"),
        ([{"role": "<|im_end|>", "content": ""}], {}, "messages[0].role"),
        ([{"role": "user"}], {}, "messages[0].content"),
        (user({"type": "image_embeds", "image_embeds": "AAAA"}), {}, "messages[0].content[0].type"),
        (user({"type": "image_url", "image_url": {}}), {}, "messages[0].content[0].image_url"),
        (user(image_part(png(9, 9), detail="best")), {}, "messages[0].content[0].image_url.detail"),
        (user({"video": "data:,", "video_start": -3}), {}, "messages[0].content[0].video"),
        (HELLO, {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        (HELLO, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (HELLO, {"tools": [{"function": {"name": "f", "description": "\udfff"}}]}, "tools[0]"),
        (HELLO, {"tools": [{"function": {"name": "f", "parameters": {"x": float("nan")}}}]}, "tools[0]"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (HELLO, {"chat_template_kwargs": {"eos_token": "x"}}, "chat_template_kwargs"),
        (HELLO, {"cache_salt": 5}, "cache_salt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(messages, options, param):
    with refused(None, param):
        chat(messages, **options)


KEYS = ["type", "text", "image_url", "video", "url", "fps", "detail", "function", "name", "arguments", "id", "size"]
LEAVES = st.none() | st.booleans() | st.floats() | st.sampled_from([*KEYS, "\ud800", "", 3, IMAGE["image_url"]["url"]])
JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner), max_leaves=6
)


@given(st.sampled_from(["content", "tool_calls", "name", "tools", "mm_processor_kwargs", "chat_template_kwargs"]), JSON)
@settings(max_examples=150)
def test_any_json_gives_a_prompt_or_a_refusal_that_can_be_sent(field, value):
    message = {"role": "assistant", "content": "x"}
    for shaped in (value, [value]):
        try:
            if field in ("content", "tool_calls", "name"):
                assert chat([message | {field: shaped}]).token_ids
            else:
                assert chat([message], **{field: shaped}).token_ids
        except RequestError as error:
            assert error.param and str(error).encode()


def test_building_a_prompt_imports_nothing_heavy(tiny_checkpoint):
    script = f"""
import asyncio, sys
import vl_engine.llm
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.config.settings import EngineSettings
from vl_engine.checkpoints.tokenizer import Tokenizer
checkpoint = Checkpoint({str(tiny_checkpoint)!r})
builder = PromptBuilder(EngineSettings(model="tiny"), checkpoint, Tokenizer(checkpoint))
asyncio.run(builder.chat({user(IMAGE)!r}))
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "transformers", "av", "llguidance", "pillow_heif", "httpx"}.isdisjoint(modules)
