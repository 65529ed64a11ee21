"""PDFs over HTTP, through the `openai` package and a real engine."""

import openai
import pytest

from tests.engine.inputs.media import pdfs
from tests.engine.inputs.shorthand import as_url, user
from tests.serve.servers import CHAT, serving
from vl_engine.demo.drawings import PAGE_QUESTION, example, pdf_pages, write_pdf
from vl_serve.fleet.backend import LocalBackend

PAGES = [*pdf_pages(3), example(2, "locate", (320, 240))]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    write_pdf(path := tmp_path_factory.mktemp("documents") / "shapes.pdf", [page.drawings[0] for page in PAGES])
    return path.read_bytes()


def test_each_page_is_read_and_cached_by_itself(api, shapes):
    for number in (1, 3):
        messages = user(pdfs.file_part(shapes, pages=number), {"type": "text", "text": PAGE_QUESTION})
        answer = api.openai.chat.completions.create(model="demo", messages=messages, temperature=0)
        assert answer.choices[0].message.content == PAGES[number - 1].answer
    media = api.chat(user(pdfs.file_part(shapes), "Hello"), max_tokens=1)["media"]
    assert [(item["page"], item["page_count"], item["cached"]) for item in media] == [
        (1, 4, True),
        (2, 4, False),
        (3, 4, True),
        (4, 4, False),
    ]


def test_a_region_is_in_pixels_of_its_page_at_the_dpi_asked_for(api, shapes):
    for dpi in (144, 720):
        answer = api.chat(user(pdfs.file_part(shapes, pages=4, dpi=dpi), PAGES[3].question), return_regions=True)
        [region] = answer["choices"][0]["regions"]
        assert (region["page"], region["media_index"]) == (4, 0)
        assert PAGES[3].target.overlap([number * 144 / dpi for number in region["coordinates"]]) > 0.6


def test_a_text_layer_reaches_the_engine_without_its_file_and_stays_out_of_the_prompt(demo_engine):
    requests = []

    class Watched(LocalBackend):
        def stream(self, request, *others):
            requests.append(request.without_files())
            return super().stream(request, *others)

    with serving(demo_engine, backend=Watched(demo_engine)) as api:
        pages = pdfs.text_page(), pdfs.text_page("a red circle", hidden=True)
        blank, hidden = (api.text(user(pdfs.file_part(page, dpi=20), PAGE_QUESTION), temperature=0) for page in pages)
    assert [request.prompt.media[0].text_layer for request in requests] == ["", "a red circle"]
    assert hidden == blank and requests[0].prompt.token_ids == requests[1].prompt.token_ids


def test_a_page_that_never_ends_is_a_400_and_the_engine_goes_on(demo_engine):
    with serving(demo_engine, page_timeout_s=0.2) as api:
        error = api.refusal({"messages": user(pdfs.file_part(pdfs.endless()), "Read.")}, CHAT)
        assert error["message"].startswith("Page 2 of messages[0]") and "page_timeout_s" in error["message"]
        locked = {"type": "input_file", "file_data": as_url(pdfs.encrypted(b"secret"))}
        with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[0\].file_data is protected"):
            api.openai.responses.create(model="demo", input=user(locked))
        assert api.chat(user(pdfs.file_part(pdfs.endless(), pages=1), "Read."), max_tokens=1)["media"][0]["page"] == 1
