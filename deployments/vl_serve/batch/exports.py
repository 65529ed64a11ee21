"""The outputs for people, Markdown and CSV. They are made from the records in a hidden store beside them."""

import hashlib
import json
import posixpath
from collections.abc import Iterator

from vl_engine.errors import StartupError
from vl_engine.frontend.markdown import as_markdown, escaped
from vl_serve.batch.ledger import Ledger
from vl_serve.batch.storage import Folder
from vl_serve.batch.table import Table

_INDEX = ".vl-serve/files.json"  # each input's file, and the inputs whose file may differ from their records
_LONGEST_STEM = 230  # bytes, of the 255 that a file's name may have


class Export:
    """This one stands for an output that is the store itself."""

    def __init__(self, location: str, table: Table) -> None:
        self.records = location

    def begin(self, ledger: Ledger) -> None:
        """Before the model loads."""

    def update(self, ledger: Ledger) -> None:
        """After each record."""

    def finish(self, ledger: Ledger) -> None:
        """When the run ends or is interrupted. No record can be read after this."""
        ledger.close()


class CsvFile(Export):
    def __init__(self, location: str, table: Table) -> None:
        parent, self._name = posixpath.split(location.rstrip("/"))
        self._folder, self._table = Folder(parent, f".{self._name}.new"), table
        self.records = posixpath.join(parent, store := f".{self._name}.jsonl")
        if self._name in (names := self._folder.names()) and store not in names:
            raise StartupError(f"{self._name} exists, and no job wrote it. Name another output.")

    def finish(self, ledger: Ledger) -> None:
        names = [*ledger.source.inputs, *ledger.others()]
        self._folder.write(self._name, self._table.to_csv(record for name in names for record in ledger.records(name)))
        ledger.close()


class MarkdownFolder(Export):
    """A file for each input. It exists only while the input has a record for each page, and keeps its name for good."""

    def __init__(self, location: str, table: Table) -> None:
        self._folder, self.records = Folder(location), posixpath.join(location, ".vl-serve/records.jsonl")
        if self._folder.is_file():
            raise StartupError(f"{self._folder.name} is a file, and Markdown goes into a folder. Name another output.")

    def begin(self, ledger: Ledger) -> None:
        self._files = self._folder.names(recursive=True)
        self._names, changed = json.loads(self._folder.read(_INDEX) if _INDEX in self._files else "[{}, []]")
        for name, file in list(self._names.items()):
            is_gone = name not in ledger.inputs
            had_records = name in ledger.changed or (not is_gone and ledger.inputs[name].entries)
            if had_records and file in self._files and (is_gone or (name in ledger.left and not ledger.is_whole(name))):
                self._folder.remove(file)
                self._files.remove(file)
            if is_gone or not had_records:  # without records, a file of that name is not ours
                del self._names[name]
        taken = {file.casefold() for file in self._names.values()}
        for name in (name for name in ledger.source.inputs if name not in self._names):
            stem, suffix = ledger.source.file_name(name)
            stem = "/".join(part.encode()[:_LONGEST_STEM].decode(errors="ignore") for part in stem.split("/"))
            endings = ("", suffix, f"-{hashlib.sha256(name.encode()).hexdigest()[:16]}")  # a.md, and then a.png.md
            self._names[name] = file = next(f for end in endings if (f := f"{stem}{end}.md").casefold() not in taken)
            if file in self._files:
                raise StartupError(f"{self._folder.name} holds {file}, and no job wrote it. Name another output.")
            taken.add(file.casefold())
        ledger.changed.update(changed)
        self._write_index(ledger)

    def update(self, ledger: Ledger) -> None:
        while ledger.ended and not ledger.store.pending:  # so that a file is never ahead of the records
            self._write(ledger, ledger.ended.pop())

    def finish(self, ledger: Ledger) -> None:
        for name in ledger.source.inputs:
            self._write(ledger, name)
        ledger.close()
        self._write_index(ledger)

    def _write_index(self, ledger: Ledger) -> None:
        self._folder.write(_INDEX, [json.dumps([self._names, sorted(ledger.changed & self._names.keys())]).encode()])

    def _write(self, ledger: Ledger, name: str) -> None:
        if (name in ledger.changed or self._names[name] not in self._files) and ledger.is_whole(name):
            ledger.store.flush()
            self._folder.write(self._names[name], (f"{block}\n".encode() for block in _blocks(ledger, name)))
            self._files.add(self._names[name])
            ledger.changed.discard(name)


def _blocks(ledger: Ledger, name: str) -> Iterator[str]:
    for position, outcome in enumerate(map(ledger.source.outcome, ledger.records(name))):
        if outcome.page and outcome.page_count != 1:
            yield ("\n" if position else "") + f"<!-- page {outcome.page} -->\n"
        if outcome.text:
            yield as_markdown(outcome.text)
        if outcome.error:
            subject = f"Page {outcome.page}" if outcome.page else f"This {ledger.source.noun.replace('page', 'file')}"
            state = "is incomplete" if outcome.text else "failed"
            yield ("\n" if outcome.text else "") + f"> **{subject} {state}.** {escaped(outcome.error)}"
