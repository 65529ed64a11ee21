"""Tokens a step from drafts, by replaying a model's recorded answers to PDF pages through the engine's speculator.

    python -m benchmarks.page_drafts PAGES --tokenizer CHECKPOINT --answers 'ANSWERS/{}.json'

PAGES is a folder of one-page PDFs. In `--answers`, {} stands for a PDF's name without its suffix. An answer is a file
of text, or JSON with `token_ids`. No model runs, so the counts are exact for the given cost of a token, and the gain
is an estimate from that cost. `benchmarks.speculation` times real steps.
"""

import argparse
import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.inputs.media.documents import open_document
from vl_engine.protocol.request import Grid, Media, Span
from vl_engine.sampling_params import SamplingParams
from vl_engine.scheduler.drafts.proposer import StepCost
from vl_engine.scheduler.drafts.speculator import Speculator
from vl_engine.scheduler.sequence import Sequence, Status

_STEP_S = 0.02


@dataclass(frozen=True)
class RecordedPage:
    text_layer: str
    answer: list[int]


@dataclass
class Tally:
    """Of one answer, or of several. A step that several share counts for each."""

    tokens: int = 0
    steps: int = 0
    rows: int = 0
    seconds: float = 0.0  # its share of the steps, by their cost
    plain_s: float = 0.0  # likewise, had each token taken a step
    host_s: float = 0.0  # measured

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


def replay(pages: list[RecordedPage], tokenizer: Tokenizer, cost: StepCost, at_once: int = 1) -> list[Tally]:
    speculator = Speculator(EngineSettings(model="unused"), set(), at_once + 64, lambda: tokenizer, tokenizer.size)
    tallies = [Tally() for _ in pages]
    waiting = zip(pages, tallies, strict=True)
    running: dict[Sequence, tuple[RecordedPage, Tally]] = {}
    while True:
        running |= {_sequence(page): (page, tally) for page, tally in itertools.islice(waiting, at_once - len(running))}
        if not (streams := len(running)):
            return tallies
        started = time.process_time()
        drafts = speculator.propose(list(running), cost)
        host_s = time.process_time() - started
        for sequence, (page, tally) in list(running.items()):
            draft, rest = drafts.get(sequence, []), page.answer[len(sequence.tokens) - sequence.prompt_len :]
            new = rest[: 1 + len(list(itertools.takewhile(bool, map(int.__eq__, draft, rest))))]
            sequence.tokens += new
            tally.tokens, tally.steps, tally.rows = (
                tally.tokens + len(new),
                tally.steps + 1,
                tally.rows + 1 + len(draft),
            )
            tally.seconds += cost.step_s / streams + (1 + len(draft)) * cost.token_s
            tally.plain_s += len(new) * (cost.step_s / streams + cost.token_s)
            tally.host_s += host_s / streams
            if len(new) == len(rest):
                speculator.end(sequence, trusted=True)
                del running[sequence]


def _sequence(page: RecordedPage) -> Sequence:
    """Its prompt is the page alone, and its prefill has given the first token."""
    media = Media(b"", "image", Grid(1, 4, 4), (1, 1), None, text_layer=page.text_layer)
    return Sequence(
        seq_id=0,
        params=SamplingParams(),
        seed=0,
        tokens=[0, *page.answer[:1]],
        prompt_len=1,
        max_len=1 + len(page.answer),
        spans=(Span(0, media, range(1)),),
        positions=np.zeros(0),
        position_offset=0,
        root_hash=b"",
        page_hashes=[],
        end_ids=frozenset(),
        status=Status.DECODING,
    )


def load_tokenizer(folder: Path) -> Tokenizer:
    """The folder need hold only the tokenizer's files."""

    def read_json(name: str) -> dict:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    family = SimpleNamespace(word_pattern=None, text_tokens=frozenset)
    return Tokenizer(SimpleNamespace(tokenizer_folder=folder, read_json=read_json, family=family))  # type: ignore[arg-type]


def read_pages(folder: Path, answers: str, tokenizer: Tokenizer) -> dict[str, RecordedPage]:
    """Those that have a text layer and an answer."""
    pages = {}
    for path in sorted(folder.glob("*.pdf")):
        [text_layer] = open_document(path, EngineSettings(model="unused"), path.name).text_layers([1])
        if text_layer and (answer := Path(answers.format(path.stem))).exists():
            text = answer.read_text()
            token_ids = json.loads(text)["token_ids"] if answer.suffix == ".json" else tokenizer.encode(text)
            pages[path.stem] = RecordedPage(text_layer, token_ids)
    return pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with the model's tokenizer")
    parser.add_argument("--answers", required=True)
    parser.add_argument("--only", nargs="+", help="names of pages")
    parser.add_argument("--token-cost", type=float, default=0.1, help="of one more row in a step, over the step's own")
    parser.add_argument("--at-once", type=int, default=1)
    arguments = parser.parse_args()
    tokenizer = load_tokenizer(arguments.tokenizer)
    pages = read_pages(arguments.pages, arguments.answers, tokenizer)
    pages = {name: pages[name] for name in arguments.only or pages if name in pages}
    texts = [page.text_layer for page in pages.values()]
    cost = StepCost(_STEP_S, _STEP_S * arguments.token_cost, 0.0)
    cases = {"no text layer": [""] * len(texts), "its own": texts, "another page's": texts[1:] + texts[:1]}
    columns = []
    for layers in cases.values():
        recorded = [RecordedPage(layer, page.answer) for layer, page in zip(layers, pages.values(), strict=True)]
        tallies = replay(recorded, tokenizer, cost, arguments.at_once)
        columns.append([*tallies, sum(tallies, Tally())])
    print("Each cell: tokens a step, rows a token, estimated gain in decoding speed, host microseconds a token")
    print(f"{'':28}{'tokens':>7}", *(f"{case:>24}" for case in cases))
    for name, row in zip([*pages, "all"], zip(*columns, strict=True), strict=True):
        cells = (
            f"{each.tokens / each.steps:7.2f}{each.rows / each.tokens:6.2f}"
            f"{each.plain_s / each.seconds:6.2f}{each.host_s / each.tokens * 1e6:5.0f}"
            for each in row
        )
        print(f"{name:28}{row[0].tokens:7}", *cells)


if __name__ == "__main__":
    main()
