"""What `vl-serve batch` tells its user about the output, before a run and after it."""

import collections
import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vl_serve.batch.ledger import Ledger


def say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def out_of_date(ledger: "Ledger") -> str:
    answers = counted(len(ledger.outdated), "earlier answer")
    return f"Out of date: {answers}, since {printable('; '.join(ledger.differences))}."


def notice(ledger: "Ledger") -> None:
    """On the earlier records."""
    if ledger.outdated:
        say(out_of_date(ledger))
    if ledger.unchecked:
        unchecked = counted(ledger.unchecked, "answer")
        say(f"Not checked for changes: {unchecked} from a version that did not record its settings.")
    other_inputs(ledger)


def other_inputs(ledger: "Ledger") -> None:
    if others := ledger.others():
        inputs = counted(len(others), "line" if ledger.source.noun == "line" else "file")
        say(
            f"The output also holds records of {inputs} that this job does not name, such as {printable(others[0])}. "
            "Add --prune to drop them."
        )


def summary(ledger: "Ledger") -> bool:
    """Returns whether the job succeeded: something has an answer, and another run would have nothing to do."""
    answered, errors = 0, collections.defaultdict(list)
    records = ((name, entry.error) for name in ledger.source.inputs for entry in ledger.inputs[name].entries.values())
    for name, error in records:
        if error is None:
            answered += 1
        else:  # a page's number or a size makes no other error
            errors[re.sub(r"\d+", "", error)].append((name, error))
    say(f"{counted(answered, ledger.source.noun)} answered, with {counted(sum(map(len, errors.values())), 'error')}.")
    if commonest := max(errors.values(), key=len, default=None):
        name, error = map(printable, commonest[0])
        say(f"The commonest error, in {counted(len(commonest), 'record')} from {name} on: {error}")
        say("An error is tried again once its input or the settings change, or with --retry-failed.")
    if ledger.setbacks:
        say(
            f"Run the command again to finish {counted(len(ledger.setbacks), 'request')} that failed. Any earlier "
            f"answer was kept. The first error: {printable(ledger.setbacks[0])}"
        )
    if ledger.left:
        say(f"{printable(next(iter(ledger.left)))} changed while the job ran. Run the command again.")
    return bool(answered) and not ledger.left and not ledger.setbacks


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """An error may quote a request or a file's name, which must not reach a terminal as control codes."""
    return "".join(character if character.isprintable() else " " for character in text[:500])
