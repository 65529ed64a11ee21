"""Drives the playground in Chromium.

With VL_SERVE_SCREENSHOT=docs/playground.png it also renews that picture. VL_SERVE_SCREENSHOTS=FOLDER keeps others.
"""

import base64
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from testbed.standins import picture
from tests.engine.inputs.media import pdfs
from tests.engine.inputs.media.files import QUADRANTS, encoded, gif, numbered_frames, quadrants, saved
from tests.serve.servers import serving
from vl_engine.demo.drawings import example, pdf_pages, write_pdf

pytestmark = pytest.mark.slow

DISPATCH_FILE = """async ([url, kind]) => {
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (character) => character.charCodeAt(0));
    const transfer = new DataTransfer();
    transfer.items.add(new File([bytes], "drawing.png", { type: "image/png" }));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent("drop", { dataTransfer: transfer, bubbles: true })
        : new ClipboardEvent("paste", { clipboardData: transfer, bubbles: true }));
}"""

STAGES = ("fetch", "queue", "preprocess", "encoder", "prefill", "generation")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=path, args=[only_loopback, "--no-proxy-server"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport={"width": 1200, "height": 1040}, permissions=permissions) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert faults == []


def ask(page, question=None):
    """The answer's card, once it is complete."""
    turn = page.locator(".assistant").count()
    if question:
        page.fill("#question", question)
    page.press("#question", "Enter")
    card = page.locator(".assistant").nth(turn)
    expect(card.locator(".copy")).to_be_visible()
    return card


def test_a_sample_gets_a_box_on_its_shape_and_a_follow_up_hits_the_cache(page, api):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(api.url)
    expect(page.locator("#model")).to_contain_text("demo")
    page.get_by_role("button", name="Locate").click()
    card = ask(page)
    left, top, right, _, _, bottom, *_ = map(float, card.locator("polygon").get_attribute("points").split(","))
    assert (left, top, right, bottom) == pytest.approx((385, 40, 555, 210), abs=35)
    expect(card.locator("svg text")).to_have_text("red circle")
    expect(card.locator(".facts")).to_contain_text(re.compile(r"640.480 seen at 140.112, 20 tokens, cache miss"))
    expect(card.locator(".stages")).to_contain_text(re.compile(r"encoder [\d.]+ ms"))

    card = ask(page, "What colour is the square?")
    expect(card.locator(".text")).to_have_text("It is blue.")
    expect(card.locator(".facts")).to_contain_text("cache hit")
    assert all(url.startswith((api.url, "data:")) for url in requested)
    if path := os.environ.get("VL_SERVE_SCREENSHOT"):
        page.screenshot(path=path)


@pytest.mark.parametrize("way", ["drop", "paste", "file"])
def test_a_picture_can_be_dropped_pasted_or_chosen(page, api, way, tmp_path):
    question = example(11, "count")
    page.goto(api.url)
    if way == "file":
        question.drawings[0].image().save(tmp_path / "drawing.png")
        page.set_input_files("#files", tmp_path / "drawing.png")
    else:
        page.evaluate(DISPATCH_FILE, [question.drawings[0].data_url(), way])
    expect(page.locator("#attached img")).to_be_visible()
    expect(ask(page, question.question).locator(".text")).to_have_text(question.answer)


def test_markup_from_the_user_or_the_model_stays_text(page, api):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    output = json.dumps([{"bbox_2d": [10, 10, 60, 60], "label": markup}])
    answering(page, output)
    page.goto(api.url)
    page.get_by_role("button", name="Count").click()
    card = ask(page, markup)
    expect(card.locator(".text")).to_have_text(output)
    expect(card.locator("svg text")).to_have_text(markup)
    expect(page.locator(".user .text")).to_have_text(markup)
    expect(page.locator("#chat b, #chat img[src=x]")).to_have_count(0)


def test_a_key_is_asked_for_and_the_copied_curl_runs_without_holding_it(page, demo_engine):
    with serving(demo_engine, keys=("secret",)) as api:
        page.goto(api.url)
        expect(page.locator("#notice")).to_contain_text("API key")
        page.fill("#key", "secret")
        page.get_by_role("button", name="Colour").click()
        page.fill("#system", "It's `true` $(false)\nEOF")
        card = ask(page)
        card.locator(".copy").click()
        expect(card.locator(".copy")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        environment = {"PATH": os.environ["PATH"], "VL_SERVE_API_KEY": "secret"}
        stream = subprocess.run(
            ["sh"], input=command, env=environment, capture_output=True, text=True, timeout=60
        ).stdout
    assert "secret" not in command
    chunks = [json.loads(event.removeprefix("data: ")) for event in stream.split("\n\n")[:-2]]
    text = "".join(choice["delta"]["content"] for chunk in chunks for choice in chunk["choices"])
    assert text == card.locator(".text").text_content() != ""


def test_a_refusal_is_shown_and_the_question_can_be_sent_again(page, api):
    page.goto(api.url)
    page.get_by_role("button", name="Colour").click()
    page.fill("#temperature", "500")
    expect(ask(page).locator(".error")).to_contain_text("Temperature must be a number from 0 to 100")
    page.fill("#temperature", "0")
    expect(ask(page).locator(".text")).to_have_text("It is green.")


def answering(page, text):
    """Holds the model to this answer."""
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | {"guided_choice": [text]}),
    )


def add_files(page, **files):
    """By name, with `_` for the dot. It returns once each has its preview or has been refused."""
    payloads = [{"name": name.replace("_", "."), "mimeType": "a/b", "buffer": data} for name, data in files.items()]
    page.set_input_files("#files", payloads)
    expect(page.locator("#attached .unseen:visible")).to_have_count(0)


def keep_screenshot(page, name):
    if folder := os.environ.get("VL_SERVE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


@pytest.mark.parametrize("width, height", [(700, 800), (360, 640)])
def test_on_a_narrow_screen_the_samples_the_key_the_error_and_the_answer_are_in_view(page, demo_engine, width, height):
    page.set_viewport_size({"width": width, "height": height})
    with serving(demo_engine, keys=("secret",)) as api:
        page.goto(api.url)
        for selector in ("#key", "#samples", "#send"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Locate").click()
        page.click("#send")
        expect(page.locator(".error")).to_be_in_viewport(ratio=1)
        keep_screenshot(page, f"{width}-error")
        page.fill("#key", "secret")
        page.click("#send")
        expect(page.locator(".marked")).to_be_attached()
        expect(page.locator(".assistant .text")).to_be_in_viewport(ratio=1)
        keep_screenshot(page, f"{width}-answer")
        page.click("#show-settings")
        expect(page.locator("#temperature")).to_be_in_viewport()
        keep_screenshot(page, f"{width}-settings")
    assert page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]") == [width, height]


def test_the_user_chooses_which_picture_a_box_belongs_to_and_sees_its_coordinates(page, api):
    answering(page, json.dumps([{"bbox_2d": [14, 14, 56, 28], "label": "cat"}]))
    page.goto(api.url)
    add_files(page, large_png=saved(quadrants(560, 560)), small_png=saved(quadrants(112, 112)))
    card = ask(page, "Locate the cat.")
    expect(card.locator(".regions")).to_contain_text("does not say in which picture")
    expect(card.locator(".marked")).to_have_count(0)
    card.locator("select").select_option(label="Picture 2: small.png")
    expect(card.locator(".coordinates")).to_have_text("cat: box (14, 14) to (56, 28)")
    card.locator("select").select_option(label="Picture 1: large.png")
    expect(card.locator(".marked")).to_have_attribute("viewBox", "0 0 560 560")
    expect(card.locator(".coordinates")).to_have_text("cat: box (56, 56) to (224, 112)")
    keep_screenshot(page, "two-pictures")


@pytest.mark.parametrize("format", ["HEIF", "TIFF", "WEBP"])
def test_a_box_is_drawn_on_the_upright_picture_whatever_its_format(page, api, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    answering(page, '{"bbox_2d": [0, 0, 28, 28]}')
    page.goto(api.url)
    add_files(page, photo=saved(quadrants(), format, exif=exif.tobytes()))
    marked = ask(page, "Locate it.").locator(".marked")
    expect(marked).to_have_attribute("viewBox", "0 0 56 112")
    shown = Image.open(io.BytesIO(marked.screenshot())).convert("RGB").resize((2, 2), Image.Resampling.NEAREST)
    assert np.abs(np.asarray(shown, int) - np.rot90(QUADRANTS, -1)).max() < 20


@pytest.mark.parametrize("format", ["pdf", "tiff"])
def test_the_user_chooses_a_documents_pages_and_sees_a_box_on_each(page, api, format, tmp_path):
    drawings = [each.drawings[0] for each in pdf_pages(4)]
    write_pdf(path := tmp_path / "shapes.pdf", drawings)
    answering(page, '{"bbox_2d": [0, 0, 7, 7]}')
    page.goto(api.url)
    add_files(page, scan=path.read_bytes() if format == "pdf" else pdfs.tiff(*(each.image() for each in drawings)))
    page.get_by_label("Pages, of 4").fill("3-7")
    page.fill("#question", "Locate it.")
    page.press("#question", "Enter")
    expect(page.get_by_label("Pages, of 4")).to_have_js_property(
        "validationMessage", "Choose pages from 1 to 4, such as 2 or 1-2."
    )
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_label("Pages, of 4").fill("2, 3-")
    keep_screenshot(page, f"{format}-attached")
    card = ask(page)
    expect(card.locator(".facts")).to_contain_text("scan, page 4: 224")
    card.locator("select").select_option(label="Picture 2: scan, page 3")
    href = card.locator(".marked image").get_attribute("href")
    shown = Image.open(io.BytesIO(base64.b64decode(href.partition(",")[2]))).resize(drawings[2].size)
    assert np.abs(np.asarray(shown, int) - np.asarray(drawings[2].image())).mean() < 3
    keep_screenshot(page, format)
    add_files(page, locked_pdf=pdfs.encrypted(b"secret"))
    expect(page.locator("#notice")).to_contain_text("“locked.pdf” is protected by a password")


def test_reasoning_is_folded_above_the_answer_and_is_not_sent_back(page, api):
    ending = {"media": [], "timings": dict.fromkeys(STAGES, 0), "usage": {"prompt_tokens_details": {}}}
    deltas = [{"reasoning": "<b>Let me"}, {"reasoning": " see."}, {"content": "Again, again"}]
    chunks = [{"choices": [{"delta": delta, "regions": [], "finish_reason": "repetition"}]} for delta in deltas]
    events = "".join(f"data: {json.dumps(chunk | ending)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    sent = []
    page.route("**/chat/completions", lambda route: (sent.append(route.request.post_data), route.fulfill(body=events)))
    page.goto(api.url)
    card = ask(page, "Think.")
    expect(card.locator(".reasoning p")).to_be_hidden()
    card.get_by_text("Reasoning").click()
    expect(card.locator(".reasoning p")).to_have_text("<b>Let me see.", use_inner_text=True)
    expect(card.locator(".facts")).to_contain_text("stopped in a loop")
    ask(page, "Go on.")
    assert json.loads(sent[1])["messages"][1] == {"role": "assistant", "content": "Again, again"}


def test_a_double_click_sends_once_and_the_question_box_keeps_the_focus(page, api):
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))
    page.goto(api.url)
    page.get_by_role("button", name="Colour").click()
    with page.expect_request("**/chat/completions"):
        page.dblclick("#send")
    expect(page.locator("#stop")).to_be_visible()
    expect(page.locator("#question")).to_be_focused()
    expect(page.locator(".assistant")).to_have_count(1)
    page.click("#stop")
    expect(page.locator(".error")).to_have_text("Stopped.")
    expect(page.locator("#question")).to_be_focused()
    assert len(held) == 1
    held[0].abort()


def test_a_sample_asks_before_it_erases_a_draft_or_a_chat(page, api):
    asked, replies = [], iter(["dismiss", "dismiss", "accept"])
    page.on("dialog", lambda dialog: (asked.append(dialog.message), getattr(dialog, next(replies))()))
    page.goto(api.url)
    for name in ("Count", "Colour"):
        page.get_by_role("button", name=name, exact=True).click()
    page.fill("#question", "What colour is it?")
    count = page.get_by_role("button", name="Count", exact=True)
    count.click()
    expect(page.locator("#question")).to_have_value("What colour is it?")
    ask(page)
    count.click()
    expect(page.locator(".turn")).to_have_count(2)
    count.click()
    expect(page.locator(".turn")).to_have_count(0)
    assert ["not sent" in asked[0], "this chat" in asked[1], len(asked)] == [True, True, 3]


def test_errors_name_the_file_the_key_and_the_server(page, demo_engine):
    with serving(demo_engine, keys=("secret",)) as api:
        page.goto(api.url)
        expect(page.locator("#notice")).to_contain_text("needs an API key")
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#notice")).to_contain_text("does not accept this API key")
        with page.expect_response("**/preview"):
            page.set_input_files("#files", {"name": "$&notes.png", "mimeType": "image/png", "buffer": b"text"})
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        expect(page.locator("#notice")).to_contain_text("“$&notes.png” is not a picture, a PDF or a video")
        add_files(page, cut_jpg=saved(picture(0, 224, 224), "JPEG")[:-900])
        expect(page.locator("#notice")).to_have_text("“cut.jpg” is truncated or damaged, and cannot be decoded.")
        expect(page.locator("#attached button")).to_have_count(0)
    expect(ask(page, "Hello").locator(".error")).to_contain_text("The server cannot be reached")


def grey_pages(count):
    """A TIFF whose nth page has a grey of 8 n."""
    return pdfs.tiff(*(Image.new("L", (28, 28), 8 * number) for number in range(1, count + 1)))


def expect_page(place, number):
    expect(place.locator(".pager")).to_contain_text(f"page {number} of")
    source = place.locator("img[aria-busy=false]").get_attribute("src")
    shown = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    assert round(np.asarray(shown).mean() / 8) == number


def sent_parts(page):
    """A list that gets the last message's content of each request."""
    sent = []
    page.on(
        "request",
        lambda request: "chat/" in request.url and sent.append(request.post_data_json["messages"][-1]["content"]),
    )
    return sent


def test_the_chosen_pages_are_shown_and_can_be_turned_and_enlarged_before_and_after_sending(page, api):
    sent, composer, viewer = sent_parts(page), page.locator("#attached"), page.locator("dialog")
    answering(page, "Yes.")
    page.goto(api.url)
    add_files(page, scan=grey_pages(9))
    composer.get_by_label("Next page").click()
    expect_page(composer, 2)
    page.get_by_label("Pages, of 9").fill("3")
    expect_page(composer, 3)
    composer.get_by_label("Enlarge scan").click()
    expect_page(viewer, 3)
    assert viewer.locator("img").bounding_box()["height"] > 800
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    expect_page(viewer, 5)
    viewer.get_by_label("Send this page").check()
    keep_screenshot(page, "viewer")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Pages, of 9")).to_have_value("3,5")

    page.get_by_label("Pages, of 9").press("Enter")
    expect(page.locator(".copy")).to_be_visible()
    assert sent[0][0]["file"]["pages"] == "3,5"
    question = page.locator(".user")
    expect_page(question, 3)
    question.get_by_label("Next page").click()
    expect_page(question, 5)
    keep_screenshot(page, "sent-pages")
    question.get_by_label("Enlarge scan").click()
    expect_page(viewer, 5)


def test_a_document_that_is_added_before_the_key_gets_a_field_that_keeps_its_typing(page, demo_engine):
    with serving(demo_engine, keys=("secret",)) as api:
        page.goto(api.url)
        with page.expect_response("**/preview"):
            page.set_input_files("#files", {"name": "scan", "mimeType": "a/b", "buffer": grey_pages(12)})
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        field, held = page.get_by_label("Pages, of 12"), []
        expect_page(page.locator("#attached"), 1)
        page.route("**/preview", lambda route: held.append(route), times=1)
        with page.expect_request("**/preview"):
            page.set_input_files("#files", {"name": "other", "mimeType": "a/b", "buffer": grey_pages(2)})
        field.press_sequentially("1")
        held[0].continue_()
        expect(page.get_by_label("Pages, of 2")).to_be_visible()
        page.keyboard.type("1")
        expect(field).to_have_value("11")


def test_a_photo_whose_answer_is_stopped_is_sent_with_the_next_question(page, api):
    sent, held = sent_parts(page), []
    page.route("**/chat/completions", lambda route: held.append(route), times=1)
    page.goto(api.url)
    page.get_by_role("button", name="Describe").click()
    with page.expect_request("**/chat/completions"):
        page.click("#send")
    page.fill("#question", "What colour is the square?")
    page.click("#stop")
    expect(page.locator(".unanswered")).to_contain_text("Left out of the chat")
    expect(page.locator("#chat img")).to_have_count(0)
    held[0].abort()
    expect(ask(page).locator(".text")).to_have_text("It is yellow.")
    assert sent[1][0] == sent[0][0]


VIDEO = encoded(numbered_frames(6), "webm", "libvpx", rate=2)
ANIMATION = gif(numbered_frames(4), 500)


def test_videos_and_animations_are_sent_as_videos_and_can_be_played(page, api):
    sent = sent_parts(page)
    answering(page, "Bars.")
    page.goto(api.url)
    expect(page.locator("#welcome")).to_contain_text("a video")
    add_files(page, clip_webm=VIDEO, bars_gif=ANIMATION)
    expect(page.locator("#attached .pager .quiet")).to_have_text(["video, 3 s", "video, 2 s"])
    expect(ask(page, "What is it?").locator(".facts")).to_contain_text(re.compile("clip.webm: 64.32.*bars.gif: 64.32"))
    assert [part["type"] for part in sent[0]] == ["video_url", "video_url", "text"]
    page.get_by_label("Enlarge clip.webm").click()
    expect(page.locator("dialog video")).to_have_js_property("videoWidth", 64)
    page.get_by_role("button", name="Close").click()
    page.get_by_label("Enlarge bars.gif").click()
    expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 64)


def test_without_video_the_page_offers_none_and_lets_the_user_choose_frames(page, demo_engine):
    answering(page, "Bars.")
    with serving(demo_engine, limit_mm_per_prompt={"video": 0}) as api:
        page.goto(api.url)
        expect(page.locator("#welcome")).to_contain_text("a picture or a PDF")
        assert "video" not in page.get_attribute("#files", "accept")
        add_files(page, clip_webm=VIDEO, bars_gif=ANIMATION)
        expect(page.locator("#notice")).to_contain_text("“clip.webm” is a video, and this model takes none")
        expect(page.get_by_label("Frames, of 4")).to_have_value("1")
        page.get_by_label("Frames, of 4").fill("3")
        expect(ask(page, "What is it?").locator(".facts")).to_contain_text("bars.gif, frame 3")


@pytest.mark.parametrize(
    "settings, advice",
    [
        (
            {"limit_mm_per_prompt": {"image": 5}},
            "A chat may hold 5 pictures, and each page counts as one. Choose fewer",
        ),
        ({"max_model_len": 64}, "the model takes 64. Choose fewer pages in a file's Pages field"),
    ],
    ids=["pictures", "context"],
)
def test_a_refusal_says_what_to_do_on_the_page(page, demo_engine, settings, advice):
    with serving(demo_engine, **settings) as api:
        page.goto(api.url)
        add_files(page, scan=grey_pages(30))
        error = ask(page, "Read it.").locator(".error")
        expect(error).to_contain_text(advice)
        expect(error).not_to_contain_text("_")
        expect(page.get_by_label("Pages, of 30")).to_be_visible()


def test_the_statistics_of_many_pages_are_folded(page, api):
    answering(page, "Grey.")
    page.goto(api.url)
    add_files(page, scan=grey_pages(30))
    facts = ask(page, "Read it.").locator(".facts")
    summary, _total = facts.inner_text().splitlines()
    assert summary.startswith("30 pictures, ")
    facts.locator("summary").click()
    expect(facts.locator("li:visible")).to_have_count(30)


def test_doctags_are_shown_as_text_with_their_regions(page, api):
    first = [f"<text><loc_2><loc_{y}><loc_40><loc_{y + 7}>*a* _b_</text>" for y in range(0, 48, 8)]
    lines = ["<doctag>", *first[:-1], f"{first[-1]}<page_break>", "<title><loc_1><loc_1><loc_9><loc_9>Two</title>"]
    answering(page, "".join(lines))
    page.goto(api.url)
    add_files(page, scan=grey_pages(2))
    card = ask(page, "Convert this page to docling.")
    assert card.locator(".text").text_content().splitlines() == lines
    expect(card.locator("polygon")).to_have_count(6)
    keep_screenshot(page, "doctags")
    card.get_by_label("Enlarge the regions").click()
    expect(page.locator("dialog polygon")).to_have_count(6)
    page.keyboard.press("Escape")
    card.locator("select").select_option(label="Picture 2: scan, page 2")
    expect(card.locator("svg text")).to_have_text("title")


MARKDOWN = """## Totals
A **bold**, *slanted* and `a*b*c` snake_case_name: 2 * 3 * 4.

1. First
   - inner
2. Second

| Item | Price |
|---|--:|
| <b>Tea</b> | 3 |

> [site](javascript:alert`1`) ![x](http://127.0.0.1:9/x.png)

```html
<script>alert(1)</script>
```"""


def test_markdown_is_formatted_and_stays_inert(page, api):
    requested = []
    page.on("request", lambda request: requested.append(request))
    answering(page, MARKDOWN)
    page.goto(api.url)
    card = ask(page, "Go on.")
    text = card.locator(".text")
    expected = {
        "h4": ["Totals"],
        "strong": ["bold"],
        "em": ["slanted"],
        "ol > li > p": ["First", "Second"],
        "ol ul li": ["inner"],
        "td": ["<b>Tea</b>", "3"],
        "code": ["a*b*c", "<script>alert(1)</script>"],
        "blockquote": ["site (javascript:alert`1`) x (http://127.0.0.1:9/x.png)"],
        "a, img, b, script": [],
    }
    assert {selector: text.locator(selector).all_text_contents() for selector in expected} == expected
    expect(text).to_contain_text("snake_case_name: 2 * 3 * 4.")
    keep_screenshot(page, "markdown")
    card.get_by_role("button", name="Show as written").click()
    assert text.text_content() == MARKDOWN
    ask(page, "Again.")
    assert requested[-1].post_data_json["messages"][1] == {"role": "assistant", "content": MARKDOWN}
    assert all(request.url.startswith((api.url, "data:")) for request in requested)
