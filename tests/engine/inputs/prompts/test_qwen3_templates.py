"""Qwen3-VL's published chat templates, against transformers."""

import json
from functools import cache

import pytest

from tests.engine.inputs.media.files import png
from tests.engine.inputs.shorthand import builder, chat, default_builder, image_part, refused, user, video_part
from tests.engine.published_vocabulary import INSTRUCT, THINKING, qwen3_vocabulary
from vl_engine.client.reasoning import opens_reasoning
from vl_engine.inputs.prompts.template import ChatTemplate

IMAGE, TEXT = image_part(png(56, 56)), {"type": "text", "text": "What is <think> here?"}
TOOL = {"type": "function", "function": {"name": "zoom", "description": "放大 <b>", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": {"by": 2}}}
SYSTEM, LATER = ({"role": "system", "content": text} for text in ("Be brief.", "Answer in French."))
CHATS = {
    "text": (user(TEXT), {}),
    "media": ([SYSTEM, *user(IMAGE, TEXT, {"type": "video", "video": "data:,"}, IMAGE)], {"add_vision_id": True}),
    "earlier reasoning": (
        [*user(TEXT), {"role": "assistant", "content": "A.", "reasoning_content": "Hm."}, *user(TEXT)],
        {"enable_thinking": False},
    ),
    "inline reasoning": ([*user(TEXT), {"role": "assistant", "content": "Hm.\n</think>\n\nA."}, *user(TEXT)], {}),
    "tools": (
        [
            SYSTEM,
            *user(IMAGE, TEXT),
            {"role": "assistant", "content": "", "reasoning_content": "I zoom.", "tool_calls": [CALL, CALL]},
            {"role": "tool", "content": "Done."},
            {"role": "tool", "content": [IMAGE]},
        ],
        {"tools": [TOOL]},
    ),
}


@pytest.fixture(scope="module")
def published(reference_files, tmp_path_factory):
    """Two functions from a template's name and a chat to token ids: ours, and transformers'. And the tokenizer."""
    from transformers import AutoTokenizer

    checkpoint, tokenizer = qwen3_vocabulary(reference_files, tmp_path_factory)
    reference = AutoTokenizer.from_pretrained(checkpoint.folder)
    paths = {name: reference_files / "checkpoints" / name / "chat_template.json" for name in (THINKING, INSTRUCT)}
    template = cache(lambda name: ChatTemplate(checkpoint, tokenizer, str(paths[name])))

    def ours(name, messages, tools=None, continue_final_message=False, **variables):
        options = {"tools": tools, "continue_final_message": continue_final_message, "chat_template_kwargs": variables}
        return tokenizer.encode(template(name).render(default_builder().read_chat(messages, **options)))

    def theirs(name, messages, **options):
        options["chat_template"] = json.loads(paths[name].read_bytes())["chat_template"]
        opening = not options.get("continue_final_message")
        return reference.apply_chat_template(messages, add_generation_prompt=opening, return_dict=False, **options)

    return ours, theirs, tokenizer


@pytest.mark.parametrize("name", [INSTRUCT, THINKING])
@pytest.mark.parametrize("case", CHATS)
def test_the_ids_are_those_of_transformers_and_only_the_thinking_prompt_opens_reasoning(published, name, case):
    (ours, theirs, tokenizer), (messages, options) = published, CHATS[case]
    assert ours(name, messages, **options) == theirs(name, messages, **options)
    assert opens_reasoning(ours(name, messages, **options), tokenizer) == (name == THINKING)


@pytest.mark.parametrize("name", [INSTRUCT, THINKING])
@pytest.mark.parametrize(
    "begun, reasons", [("It is", False), ("<think>\nLet me look at it, " + "and again " * 20, True)]
)
def test_a_continued_message_reasons_only_if_it_leaves_the_tag_open(published, name, begun, reasons):
    ours, theirs, tokenizer = published
    messages = [*user(TEXT), {"role": "assistant", "content": begun.strip()}]
    token_ids = ours(name, messages, continue_final_message=True)
    assert token_ids == theirs(name, messages, continue_final_message=True)
    assert opens_reasoning(token_ids, tokenizer) == reasons


def test_either_name_of_the_reasoning_reaches_the_template(published):
    ours, _, tokenizer = published
    for key in ("reasoning", "reasoning_content"):
        turn = {"role": "assistant", key: "I zoom.", "tool_calls": [CALL]}
        text = tokenizer.decode(ours(THINKING, [*user(TEXT), turn, {"role": "tool", "content": "Done."}]))
        assert "<think>\nI zoom.\n</think>\n\n<tool_call>" in text


def test_what_the_instruct_template_would_drop_is_kept(published):
    ours, theirs, tokenizer = published
    messages = [SYSTEM, LATER, *user(video_part("data:,")), {"role": "developer", "content": [IMAGE, TEXT]}]
    lossy = tokenizer.decode(theirs(INSTRUCT, messages))
    assert "French" not in lossy and "_pad|>" not in lossy
    # The Thinking template keeps them, and differs in nothing else here.
    assert ours(INSTRUCT, messages) + tokenizer.encode("<think>\n") == ours(THINKING, messages)
    text = tokenizer.decode(ours(INSTRUCT, messages))
    assert "<|im_start|>system\nAnswer in French.<|im_end|>" in text and text.count("_pad|>") == 2


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_an_image_that_the_instruct_template_would_drop_is_refused(reference_files, role):
    using = builder(chat_template=str(reference_files / "checkpoints" / INSTRUCT / "chat_template.json"))
    with refused("does not place each image", "messages"):
        chat([{"role": role, "content": [IMAGE, TEXT]}, *user(TEXT)], using)


def test_a_later_system_message_is_refused_if_the_template_has_no_place_for_it():
    using = builder(chat_template="{% for m in messages if m.role == 'user' %}Q: {{ m.content }}{% endfor %}")
    assert chat(user("Hi"), using).token_ids
    with refused("only as the first", "messages"):
        chat([*user("Hi"), LATER], using)
