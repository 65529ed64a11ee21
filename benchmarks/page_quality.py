"""Granite-Docling on real pages, in float32: whether we answer as transformers does, and what 8 bits change.

The folder holds one-page PDFs and olmOCR-Bench's checks.jsonl. Both sides get the pixels that we draw.
"""

import argparse
import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import regex
import torch
from PIL import Image

from benchmarks.quantization_quality import logprobs
from testbed.harness import Harness, user
from testbed.standins import GRANITE_DOCLING, Oracle
from vl_engine import LLM, SamplingParams
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.inputs.media.documents import open_document, render_page
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.layers.forward_batch import MediaFeatures

QUESTION = "Convert this page to docling."
MAX_TOKENS = 3000
PRECISIONS = {"FP8 weights": {"quantization": "fp8"}, "8-bit KV cache": {"kv_cache_dtype": "int8"}}
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")


def plain_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN_MARKS).split())


def body_text(doctags: str) -> str:
    """Without tags, and without the headers and footers that docling leaves out of Markdown."""
    body = re.sub(r"<(page_header|page_footer)>.*?</\1>", " ", doctags, flags=re.DOTALL)
    return plain_text(re.sub(r"</?[a-z_0-9|]+>", " ", body))


def passes(check: dict[str, Any], text: str) -> bool:
    def places(wanted: str) -> list[int]:
        pattern = f"(?:{regex.escape(plain_text(wanted))}){{e<={check.get('max_diffs', 0)}}}"
        return [match.start() for match in regex.finditer(pattern, text)]

    if check["type"] == "order":
        before, after = places(check["before"]), places(check["after"])
        return bool(before and after) and min(before) < max(after)
    return bool(places(check["text"])) == (check["type"] == "present")


def drawn_page(page: Path) -> Image.Image:
    settings = EngineSettings(model=GRANITE_DOCLING)
    options = MediaLoader(settings, Checkpoint(GRANITE_DOCLING), trusted=True).defaults.image
    return Image.fromarray(render_page(open_document(page, settings, page.name), 1, options, page.name).pixels)


def follow(oracle: Oracle, inputs: Any, answer: list[int]) -> tuple[list[int], torch.Tensor, torch.Tensor]:
    """transformers' greedy answer, its logprobs along ours, and its embeddings of the tiles.

    One pass over our answer shows whether it prefers each of our tokens. It generates only from the first that it
    does not.
    """
    prompt = inputs["input_ids"]
    ours = torch.cat([prompt, torch.tensor([answer])], dim=1)
    output = oracle.model(input_ids=ours[:, :-1], pixel_values=inputs["pixel_values"], logits_to_keep=len(answer))
    theirs, rows = answer, output.logits[0].log_softmax(1)
    if len(forks := (rows.argmax(1) != torch.tensor(answer)).nonzero()):
        shared = int(forks[0])
        theirs = oracle.model.generate(
            input_ids=ours[:, : prompt.shape[1] + shared],
            pixel_values=inputs["pixel_values"],
            max_new_tokens=MAX_TOKENS - shared,
            do_sample=False,
            use_cache=True,
        )[0, prompt.shape[1] :].tolist()
    return theirs, rows, torch.cat(list(output.image_outputs.pooler_output))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page_quality", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    pages = sorted(folder.glob("*.pdf"))
    checks = list(map(json.loads, (folder / "checks.jsonl").read_bytes().splitlines()))
    checks = [check for check in checks if check["type"] in ("present", "absent", "order")]
    chats = [[{"role": "user", "content": [{"type": "file", "file": str(page)}, QUESTION]}] for page in pages]
    with LLM(GRANITE_DOCLING, dtype="float32") as llm:
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=MAX_TOKENS, logprobs=0))

    oracle = Oracle(GRANITE_DOCLING, backend="pil")
    rounded = {name: Harness(GRANITE_DOCLING, pages=512, **settings) for name, settings in PRECISIONS.items()}
    changes: dict[str, list[torch.Tensor]] = {name: [] for name in rounded}
    passed = {"vl-serve": 0, "transformers": 0}
    for page, result in zip(pages, results, strict=True):
        (output,), inputs = result.outputs, oracle.inputs([user(drawn_page(page), QUESTION)])
        prompt, answer = list(result.prompt_token_ids), list(output.token_ids)
        assert prompt == inputs["input_ids"][0].tolist(), f"{page.name}: the prompts' token ids differ"
        theirs, truth, tiles = follow(oracle, inputs, answer)
        steps = zip(output.logprobs, answer, truth, strict=True)
        gap = max(abs(step[token].logprob - float(row[token])) for step, token, row in steps)
        for side, token_ids in zip(passed, (answer, theirs), strict=True):
            text = body_text(oracle.processor.tokenizer.decode(token_ids))
            passed[side] += sum(passes(check, text) for check in checks if check["pdf"] == page.name)
        same = "the same tokens" if theirs == answer else "OTHER TOKENS"
        print(f"{page.stem:<28}{len(answer):>5} tokens ({output.finish_reason}), {same}, logprobs within {gap:.1e}")

        if output.finish_reason == "stop":  # a loop is easy to predict, and would flatter the figures
            token_ids = prompt + answer[:-1]
            mask = torch.tensor(token_ids)[:, None] == oracle.model.config.image_token_id
            values = torch.zeros(len(mask), tiles.shape[-1]).masked_scatter(mask, tiles)
            for name, harness in rounded.items():
                ours = logprobs(harness, [(token_ids, len(answer))], MediaFeatures(values[:, None], mask))
                divergence = (truth.exp() * (truth - ours)).sum(1)
                changes[name].append(torch.stack([divergence, ours.argmax(1) == truth.argmax(1)]))

    for side, count in passed.items():
        print(f"{side} passes {count} of the {len(checks)} checks on text and reading order")
    for name, by_page in changes.items():
        divergence, same = (tokens := torch.cat(by_page, dim=1)).mean(1)
        print(f"{name}: KL {divergence:.5f} nats, the same likeliest token {same:.2%}, over {tokens.shape[1]} tokens")


if __name__ == "__main__":
    main()
