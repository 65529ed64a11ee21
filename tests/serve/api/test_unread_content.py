"""Content in an unusual place is read where its meaning is plain, and otherwise refused."""

import pytest

from testbed.standins.pictures import data_url, picture
from tests.engine.inputs.media import pdfs
from tests.engine.inputs.shorthand import builder, chat, image_part, opened, refused, user
from tests.serve.servers import CHAT, COMPLETIONS, HELLO, RESPONSES

URL, OTHER = data_url(picture(0), "jpeg"), data_url(picture(1))
IMAGE, PDF = image_part(URL), pdfs.greys(3)
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def seen(messages):
    prompt = chat(messages)
    return prompt.token_ids, [item.key for item in prompt.media]


@pytest.mark.parametrize(
    "message",
    [
        {"content": "What?", "images": [URL.partition(",")[2]]},  # a JPEG's base64 begins as a path does
        {"content": ["What?"], "images": [URL]},
        {"content": "What?", "images": [IMAGE]},
        {"content": [{"type": "text", "text": "What?", "image_url": {"url": URL}}]},
        {"content": [IMAGE | {"text": "What?"}]},
        {"content": [{"text": "What?", "image": URL}]},
        {"content": [IMAGE | {"text": "", "cache_control": {"type": "ephemeral"}}, {"text": "What?", "image": ""}]},
        {"content": [IMAGE | {"mimeType": "image/png", "alt": "A", "providerOptions": {"a": 1}}, "What?"]},
        {"content": [IMAGE, "What?"], "parsed": {"type": "document", "url": URL}, "sender": {"avatar": URL}},
        {"content": [IMAGE, "What?"], "images": [], "id": "m1", "timestamp": 5, "has_image": True},
    ],
)
def test_a_picture_and_its_question_are_both_read(message):
    assert seen([{"role": "user", **message}]) == seen(user(IMAGE, "What?"))


def test_page_is_read_as_pages():
    assert [item.page for item in chat(user(pdfs.file_part(PDF, page=2))).media] == [2]


def test_an_assistants_refusal_and_ollamas_thinking_are_read():
    assert seen([*HELLO, {"role": "assistant", "content": "", "refusal": "No."}]) == seen(
        [*HELLO, {"role": "assistant", "content": "No."}]
    )
    with refused("differs from its reasoning", "messages[0].thinking"):
        chat([{"role": "assistant", "reasoning": "One.", "thinking": "Two."}])


@pytest.mark.parametrize(
    ("message", "param"),
    [
        ({"image": URL}, "image"),
        ({"imageUrls": ["https://example.com/a.png"]}, "imageUrls"),
        ({"files": [{"id": "f"}]}, "files"),
        ({"experimental_attachments": [URL]}, "experimental_attachments"),
        ({"experimental_attachments": [{"url": "https://example.com/a"}]}, "experimental_attachments"),
        ({"additional_kwargs": {"images": [URL]}}, "additional_kwargs"),
        ({"source": {"type": "base64", "data": "AAAA"}}, "source"),
        ({"pageImage": "https://example.com/a"}, "pageImage"),
        ({"extra": [IMAGE]}, "extra"),
        ({"scan": picture(0)}, "scan"),
        ({"parts": [{"text": "More."}]}, "parts"),
        ({"pages": "2"}, "pages"),
        ({"reasoning_content": "Hm."}, "reasoning_content"),
        ({"role": "assistant", "toolCalls": [CALL]}, "toolCalls"),
        ({"role": "assistant", "tool_calls": [CALL | {"args": {"a": 1}}]}, "tool_calls[0].args"),
        ({"content": [{"type": "text", "text": "a", "url": URL}]}, "content[0].url"),
        ({"content": [{"type": "text", "text": "a", "input_audio": {"data": "AAAA"}}]}, "content[0].input_audio"),
        ({"content": [IMAGE | {"image": OTHER}]}, "content[0]"),
        ({"content": [IMAGE | {"url": OTHER}]}, "content[0].image_url"),
        ({"content": [IMAGE | {"caption": "A cat."}]}, "content[0]"),
        ({"content": [image_part(URL, max_pixel=784)]}, "content[0]"),
        ({"content": [pdfs.file_part(PDF, page_range="2-3")]}, "content[0]"),
        ({"content": [pdfs.file_part(PDF, page=1, pages=2)]}, "content[0]"),
        ({"content": [{"video": [URL], "start_time": 5}]}, "content[0]"),
        ({"content": [{"video": [URL], "pages": 1}]}, "content[0]"),
    ],
)
def test_other_content_in_a_message_is_refused(message, param):
    with refused(None, f"messages[0].{param}"):
        chat([HELLO[0] | message])


def test_a_template_that_reads_only_lists_of_parts_gets_plain_text_as_one():
    template = "{% for each in messages %}{% for part in each.content %}{{ part.text }}{% endfor %};{% endfor %}"
    messages = [*HELLO, {"role": "system", "content": "Be brief."}, *user("Go ", "on.")]
    assert opened()[1].decode(chat(messages, builder(chat_template=template)).token_ids) == "Hello;Be brief.;Go on.;"


def test_content_in_a_variable_that_the_template_does_not_read_is_refused():
    variables = {"documents": ["Facts."], "enable_thinking": False}
    with refused("would not reach the model", "chat_template_kwargs.documents"):
        chat(HELLO, chat_template_kwargs=variables)
    prompt = chat(HELLO, builder(chat_template="{{ documents[0] }}"), chat_template_kwargs=variables)
    assert opened()[1].decode(prompt.token_ids) == "Facts."


BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "a"},
    RESPONSES: {"input": "a"},
    f"{RESPONSES}/input_tokens": {"input": "a"},
    "/tokenize": {"messages": HELLO},
}


@pytest.mark.parametrize("path", BODIES)
def test_content_beside_the_prompt_is_refused_on_every_route(api, path):
    fields = {"image": URL, "files": ["a.pdf"], "video_url": "a.mp4", "context": "Facts.", "page": 2, "scan1": URL}
    for name, value in fields.items():
        assert api.refusal(BODIES[path] | {name: value}, path)["param"] == name
    harmless = {"files": [], "image": "", "image_generation": False, "base_url": "x", "document_id": "7"}
    harmless |= {"options": {}, "format": "", "images": [], "think": False, "callback_url": "https://example.com"}
    assert api.post(path, json=BODIES[path] | harmless | {"max_tokens": 1}).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"messages": HELLO, "prompt": "More."}, "prompt"),
        (CHAT, {"messages": HELLO, "options": {"temperature": 0}}, "options"),
        (
            CHAT,
            {"messages": HELLO, "response_format": {"type": "json_object", "json_schema": {"schema": {"enum": [1]}}}},
            "response_format.type",
        ),
        ("/tokenize", {"prompt": "a", "tools": [{"type": "function"}]}, "prompt"),
        (RESPONSES, {"input": [HELLO[0] | {"image_url": URL}]}, "input[0].image_url"),
        (RESPONSES, {"input": [HELLO[0] | {"images": ["@"]}]}, "input[0].images[0]"),
        (RESPONSES, {"input": [{"role": "assistant", "content": "a", "tool_calls": [CALL]}]}, "input[0].tool_calls"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": "", "images": [URL]}]}, "input[0].images"),
        (
            RESPONSES,
            {"input": "a", "tools": [{"type": "function", "name": "f", "input_schema": {"type": "object"}}]},
            "tools[0].input_schema",
        ),
    ],
)
def test_each_route_names_what_it_would_not_read(api, path, body, param):
    assert api.refusal(body, path)["param"] == param


def test_responses_read_a_messages_images(api):
    options = {"image": {"context_compression": "auto"}}
    answer = api.post(RESPONSES, json={"input": [HELLO[0] | {"images": [URL]}], "max_output_tokens": 1} | options)
    assert len(answer.json()["media"]) == 1
