"""The inputs of batch jobs, and their outputs as a user reads them."""

import json
import os
from pathlib import Path

from benchmarks.pages import read_records
from tests.serve.servers import CHAT
from vl_engine.demo.drawings import PAGE_QUESTION, pdf_pages, write_pdf

PAGES = pdf_pages(24, size=(112, 112))
FILES = ("demo", "--files", "in", "--prompt", PAGE_QUESTION)
LINES = ("demo", "-i", "in.jsonl")


def write(name, pages):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.lower().endswith(".pdf"):
        write_pdf(Path(name), [page.drawings[0] for page in pages])
    else:
        first, *rest = (page.drawings[0].image() for page in pages)
        first.save(name, save_all=bool(rest), append_images=rest)


def texts(output="out.jsonl"):
    """By file and page, of which none may come twice."""
    records = read_records(Path(output))
    found = {(os.path.relpath(each["source"]), each["page"]): each["error"] or each["text"] for each in records}
    assert len(found) == len(records)
    return found


def answers(name, pages):
    return {(name, number): page.answer for number, page in enumerate(pages, 1)}


def line(custom_id, url=CHAT, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def text(result):
    choice = result["response"]["body"]["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]
