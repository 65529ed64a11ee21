"""The published chat templates of Qwen3.5, 3.6 and 3.8. The tiny stand-in's vocabulary spells their prompts."""

import asyncio
from functools import cache

import pytest

from testbed.standins.qwen3_5 import cached_hybrid
from tests.engine.inputs.media.files import png
from tests.engine.inputs.shorthand import builder, chat, image_part, opened, processor, refused, user, video_part
from vl_engine import SamplingParams
from vl_engine.config.settings import EngineSettings
from vl_engine.frontend.generation import Frontend

SMALL, LARGE, LATER, LATEST = NAMES = "Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-35B-A3B", "Qwen3.8-27B"
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}]
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is it?"}
RESULT, ANSWER = {"role": "tool", "content": "Done."}, {"role": "assistant", "content": "A.", "reasoning": "Hm."}
IMAGE = image_part(png(56, 56))


def calling(arguments):
    call = {"type": "function", "function": {"name": "zoom", "arguments": arguments}}
    return {"role": "assistant", "content": "", "reasoning_content": "I zoom.", "tool_calls": [call]}


@cache
def _builder(path):
    return builder(cached_hybrid(weights=False), chat_template=str(path))


@pytest.fixture
def template(reference_files):
    return lambda name: reference_files / "checkpoints" / name / "chat_template.jinja"


@pytest.fixture
def text(template):
    def render(name, messages, **options):
        using = _builder(template(name))
        return using.template.render(using.read_chat(messages, **options))

    return render


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}, {"enable_thinking": True}])
def test_the_prompt_is_that_of_transformers(text, template, name, variables):
    def messages(arguments):
        return [SYSTEM, QUESTION, calling(arguments), RESULT, RESULT, {"role": "assistant", "content": "A."}, QUESTION]

    options = {"chat_template": template(name).read_text(), "add_generation_prompt": True, "tokenize": False}
    theirs = processor().tokenizer.apply_chat_template(messages({"a": [1], "b": True}), TOOLS, **options, **variables)
    assert text(name, messages('{"a": [1], "b": true}'), tools=TOOLS, chat_template_kwargs=variables) == theirs


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "messages, expected",
    [
        (
            [QUESTION, ANSWER, SYSTEM, QUESTION],
            "A.<|im_end|>\n<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user",
        ),
        ([SYSTEM, {"role": "developer", "content": "Rhyme."}, QUESTION], "<|im_start|>system\nRhyme.<|im_end|>"),
        ([{"role": "system", "content": [IMAGE]}, QUESTION], "<|im_start|>system\n<|vision_start|>"),
        (user(video_part("data:,")), "<|video_pad|>"),
        ([SYSTEM], "Be brief.<|im_end|>\n<|im_start|>assistant\n"),
        ([SYSTEM, calling("{}"), RESULT], "Be brief.<|im_end|>\n<|im_start|>assistant\n<think>\nI zoom."),
        ([RESULT, QUESTION], "<|im_start|>user\n<tool_response>\nDone."),
        (user("<tool_response>Done.</tool_response>"), "<|im_start|>user\n<tool_response>Done."),
        ([QUESTION, calling('{"a": ["cut sho'), RESULT], '<parameter=a>\n["cut sho"]\n</parameter>'),
        ([QUESTION, calling("[1]"), RESULT], "<parameter=arguments>\n[1]\n</parameter>"),
        ([QUESTION, calling("null"), RESULT], "<function=zoom>\n</function>"),
    ],
)
def test_a_conversation_that_the_template_raises_an_error_on_is_served(text, name, messages, expected):
    rendered = text(name, messages, tools=TOOLS)
    assert expected in rendered and rendered.encode()  # which no marker is left to break


@pytest.mark.parametrize(
    "name, variables, thinks, budget, level",
    [
        (SMALL, {}, False, None, None),
        (SMALL, {"reasoning_effort": "low"}, True, 1024, None),
        (LARGE, {}, True, None, None),
        (LARGE, {"reasoning_effort": "none"}, False, 0, None),
        (LARGE, {"reasoning_effort": "high", "enable_thinking": False}, False, 0, None),
        (LATEST, {"reasoning_effort": "minimal"}, True, None, "low"),
        (LATEST, {"reasoning_effort": "medium"}, True, None, None),
        *((LATEST, {"reasoning_effort": effort}, True, None, "xhigh") for effort in ("high", "max", None)),
        (LATEST, {"reasoning_effort": "none"}, False, 0, None),
    ],
)
def test_an_effort_turns_thinking_on_and_is_a_level_or_a_budget(template, name, variables, thinks, budget, level):
    checkpoint, tokenizer = opened()
    settings = EngineSettings(model=str(checkpoint.folder), chat_template=str(template(name)))
    frontend = Frontend(settings, checkpoint, tokenizer)
    conversation = frontend.builder.read_chat([QUESTION], chat_template_kwargs=variables)
    [request] = asyncio.run(frontend.prepare("id", conversation, SamplingParams(), None)).requests
    assert (request.reasoning, request.params.thinking_token_budget) == (thinks, budget)
    stated = tokenizer.decode(request.prompt.token_ids).partition("effort is set to ")[2].partition(".")[0]
    assert (stated or None) == level


def test_a_request_overrules_the_servers_default(template):
    using = builder(chat_template=str(template(LARGE)), default_chat_template_kwargs={"enable_thinking": False})
    for variables, ending in (({}, "</think>\n\n"), ({"reasoning_effort": "low"}, "<think>\n")):
        assert opened()[1].decode(chat([QUESTION], using, chat_template_kwargs=variables).token_ids).endswith(ending)
    with refused("reasoning_effort must be one of", "chat_template_kwargs"):
        chat([QUESTION], using, chat_template_kwargs={"reasoning_effort": "utmost"})


@pytest.mark.parametrize("name", [LARGE, LATEST])
def test_each_later_request_departs_just_after_a_branch_point(template, name):
    using, steps = _builder(template(name)), [SYSTEM, QUESTION, ANSWER, *user(IMAGE), *[calling("{}"), RESULT] * 3]
    assert using.read_chat(steps, tools=TOOLS).tools.format == "qwen3_xml"
    prompt, header = chat(steps, using, tools=TOOLS), len("|assistant\n<think>\n")  # at a token a byte
    assert len(prompt.branch_points) == 3
    for later in ([SYSTEM, *user("Other")], [*steps, calling("{}"), RESULT], [*steps, ANSWER, QUESTION]):
        pairs = zip(prompt.token_ids, chat(later, using, tools=TOOLS).token_ids, strict=False)
        shared = next((index for index, (a, b) in enumerate(pairs) if a != b), len(prompt.token_ids))
        assert any(0 <= shared - point <= header for point in prompt.branch_points)


def test_a_later_system_message_moves_the_branch_point_as_a_question_does(template):
    using, step = _builder(template(LARGE)), [calling("{}"), RESULT]
    steps = [QUESTION, *step, SYSTEM, *step * 3]
    prompt, later = (chat(each, using, tools=TOOLS) for each in (steps, [*steps, *step, SYSTEM]))
    shared = next(index for index, (a, b) in enumerate(zip(prompt.token_ids, later.token_ids, strict=False)) if a != b)
    assert any(0 <= shared - point <= len("<think>") for point in prompt.branch_points)
