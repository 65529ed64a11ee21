"""`truncation: "auto"`: keeps a conversation's instructions, its task and the newest steps that fit every limit.

A step is a user's message, or an assistant's together with the results of its calls.
"""

from collections.abc import Awaitable, Callable, Sequence
from itertools import groupby
from typing import TypeGuard

from vl_engine.errors import PromptTooLargeError, RequestError
from vl_engine.inputs.prompts.conversation import AutoTruncation, Conversation, Role
from vl_engine.protocol.request import Prompt

_MESSAGES_FACTOR = 4  # times max_messages may be sent, of which the oldest are dropped
_ANSWER_SHARE, _ANSWER_TOKENS = 8, 4096  # an answer of no stated length gets an eighth of the context, up to these

Build = Callable[[Conversation], Awaitable[Prompt]]


def most_messages(max_messages: int, truncation: AutoTruncation | None) -> int:
    """How many a request may hold."""
    return _MESSAGES_FACTOR * max_messages if truncation else max_messages


def step_starts(roles: Sequence[Role]) -> list[int]:
    """The messages at which a shortened history may begin, oldest first. None of them parts a result from its call."""
    starts, awaits_call = [], False
    for index in range(len(roles) - 1, 0, -1):
        if roles[index] in ("tool", "assistant"):
            awaits_call = roles[index] == "tool"
        if roles[index] != "system" and not awaits_call:
            starts.append(index)
    return [0, *reversed(starts)]


def task_of(roles: Sequence[Role]) -> list[int]:
    """The user's messages before the first answer, or the first of them if nothing has been answered."""
    asked = [index for index, role in enumerate(roles) if role == "user"]
    first_answer = roles.index("assistant") if "assistant" in roles else 0
    return [index for index in asked if index < first_answer] or asked[:1]


def latest_task_of(roles: Sequence[Role]) -> list[int]:
    """The newest run of the user's messages that follows an answer, and not the result of a call."""
    task: list[int] = []
    previous = None
    for role, run in groupby((index for index, role in enumerate(roles) if role != "system"), roles.__getitem__):
        if role == "user" and previous == "assistant":
            task = list(run)
        previous = role
    return task


def kept_messages(roles: Sequence[Role], start: int, task: Sequence[int]) -> tuple[int, ...]:
    """Those from `start` on, with the system messages, the task, and the user's message that `start` answers."""
    question = [index for index in range(start + 1) if roles[index] == "user"][-1:]
    system = [index for index in range(start) if roles[index] == "system"]
    return tuple(sorted({*system, *task, *question, *range(start, len(roles))}))


async def build_newest(conversation: Conversation, build: Build, context: int, answer_tokens: int | None) -> Prompt:
    """Builds the longest history that leaves room for the answer, which it finds by bisection.

    A file that cannot be read is an error only in a step that might have been kept.
    """
    roles = [message["role"] for message in conversation.messages]
    starts, latest_task = step_starts(roles), latest_task_of(roles)
    task = task_of(roles) + latest_task
    longest = context - (answer_tokens or min(context // _ANSWER_SHARE, _ANSWER_TOKENS))
    failures: dict[tuple[int, ...], RequestError] = {}

    async def attempt(start: int) -> Prompt | RequestError:
        kept = kept_messages(roles, start, task)
        if kept not in failures:
            try:
                return await build(conversation.select(kept))
            except RequestError as error:
                failures[kept] = type(error)(str(error), error.param)  # its traceback would hold the files
        return failures[kept]

    def fits(outcome: Prompt | RequestError) -> TypeGuard[Prompt]:
        return isinstance(outcome, Prompt) and len(outcome.token_ids) <= longest

    # The shortest comes first, so that the files which must stay are the first to be read.
    best = await attempt(starts[-1])
    for smaller_task in (latest_task, []):  # the user's last message stays in any case
        if isinstance(best, PromptTooLargeError):
            task = smaller_task
            best = await attempt(starts[-1])
    if isinstance(best, RequestError):
        raise best
    if len(best.token_ids) > longest:  # no history leaves that room, so older steps and the answer share what is left
        longest = (len(best.token_ids) + context) // 2

    too_old, oldest, obstacle = -1, len(starts) - 1, None
    while oldest - too_old > 1:
        middle = 0 if too_old < 0 else (too_old + oldest) // 2  # most conversations fit whole
        if fits(outcome := await attempt(starts[middle])):
            oldest, best = middle, outcome
        else:
            too_old, obstacle = middle, outcome if isinstance(outcome, RequestError) else None
    if obstacle and not isinstance(obstacle, PromptTooLargeError):
        raise obstacle
    if len(conversation.select(kept_messages(roles, starts[oldest], task)).media) < len(conversation.media):
        _check_counted_from_the_end(conversation.regions_media_index)
    return best


def _check_counted_from_the_end(asked: object) -> None:
    """Counted from the start, an index would now name another picture than the caller meant."""
    if any(isinstance(index, int) and index >= 0 for index in (asked if isinstance(asked, list) else [asked])):
        message = "Older pictures were dropped, so regions_media_index must count from the end: -1 is the last one."
        raise RequestError(message, "regions_media_index")
