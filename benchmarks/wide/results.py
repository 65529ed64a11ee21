"""What a run measures, and the file that gets each measurement as it comes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

FILE_NAME = "samples.jsonl"


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    accepted_draft_tokens: int | None = None  # None where the interface does not say
    page: str | None = None
    has_text_layer: bool = False


@dataclass(frozen=True)
class Sample:
    """One system's turn at one round. It has a value or an error."""

    workload: str
    interface: str
    system: str
    round: int
    unit: str
    value: float | None = None
    error: str | None = None
    machine: str = ""
    answers: list[Answer] = field(default_factory=list)


def append(folder: Path, sample: Sample) -> None:
    with (folder / FILE_NAME).open("a") as file:
        print(json.dumps(asdict(sample)), file=file)


def read(folders: Sequence[Path]) -> list[Sample]:
    """A workload that a later run measured again, through the same interface, has only that run's samples."""
    samples: list[Sample] = []
    for folder in folders:
        records = map(json.loads, (folder / FILE_NAME).read_text().splitlines())
        later = [Sample(**each | {"answers": [Answer(**answer) for answer in each["answers"]]}) for each in records]
        again = {(sample.workload, sample.interface) for sample in later}
        samples = [sample for sample in samples if (sample.workload, sample.interface) not in again] + later
    return samples
