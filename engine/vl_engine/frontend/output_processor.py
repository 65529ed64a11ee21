"""Turns one choice's updates from an engine into output events."""

from collections.abc import Callable

from vl_engine.frontend.events import FinishInfo, OutputEvent, PrefillInfo
from vl_engine.outputs import Region
from vl_engine.protocol.logprobs import Logprobs
from vl_engine.protocol.request import Timings, Update
from vl_engine.tools.formats import FORMATS
from vl_engine.tools.in_reasoning import TrailingCalls
from vl_engine.tools.parser import ToolCallDelta, merge_deltas
from vl_engine.tools.toolset import ToolSet

RegionFinder = Callable[[list[int]], list[Region]]  # from an answer's token ids


class OutputProcessor:
    """Parses a choice's text as it streams: tool calls as they come, and regions at its end."""

    def __init__(self, tools: ToolSet, find_regions: RegionFinder | None, splits_reasoning: bool = False) -> None:
        self._parser = FORMATS[tools.format].parser(tools) if tools.definitions else None
        self._tools = tools
        # No grammar holds in the reasoning, so a call there could break a strict tool's schema.
        self._trailing = TrailingCalls() if splits_reasoning and self._parser and not tools.has_strict else None
        self._find_regions, self._splits_reasoning = find_regions, splits_reasoning
        self._token_ids: list[int] = []  # of the answer, kept only for the regions
        self._first = True

    def process(self, update: Update, prefill: PrefillInfo) -> OutputEvent:
        text = update.text
        event = OutputEvent(update.index, self._first, prefill, update.token_ids, update.logprobs, text, text)
        self._first, event.reasoning_tokens = False, update.reasoning_tokens
        if self._splits_reasoning:
            event.reasoning = update.reasoning
        if self._trailing:
            event.reasoning, calls = self._part_reasoning(self._trailing, update)
            event.text = calls + text
        if self._parser:
            segments = self._parser.push(event.text)
            if update.finish_reason:
                segments += self._parser.flush(cut_short=update.finish_reason != "stop")
            event.content = "".join(segment for segment in segments if isinstance(segment, str))
            event.tool_calls = merge_deltas(segment for segment in segments if isinstance(segment, ToolCallDelta))
        if self._find_regions:
            if update.reasoning_tokens:  # the last may close the tag and begin the answer at once
                self._token_ids = update.token_ids[update.reasoning_tokens - 1 :]
            else:
                self._token_ids += update.token_ids
        if update.finish_reason:
            event.finish = FinishInfo(
                reason=update.finish_reason,
                stop_reason=update.stop_reason,
                called_tools=bool(self._parser and self._parser.calls),
                regions=self._find_regions(self._token_ids) if self._find_regions else None,
                timings=update.report.timings if update.report else Timings(),
            )
        return event

    def _part_reasoning(self, trailing: TrailingCalls, update: Update) -> tuple[str, str]:
        """The new reasoning, and the calls that it ends in if the model stops with no answer after them."""
        reasoning, answers = trailing.push(update.reasoning), bool(update.text.strip())
        if not (answers or update.finish_reason):
            return reasoning, ""
        held, self._trailing = trailing.take(), None
        if update.finish_reason == "stop" and not answers:
            trial = FORMATS[self._tools.format].parser(self._tools)
            if not any(isinstance(segment, str) for segment in trial.push(held) + trial.flush()):
                return reasoning, held
        return reasoning + held, ""


class OutputCollector:
    """Joins a choice's events into one, for a caller that does not stream."""

    def __init__(self) -> None:
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._text: list[str] = []
        self._content: list[str] = []
        self._tool_calls: list[ToolCallDelta] = []
        self._reasoning: list[str] = []
        self._reasoning_tokens = 0
        self._last: OutputEvent | None = None

    def add(self, event: OutputEvent) -> None:
        self._token_ids += event.token_ids
        self._logprobs += event.logprobs or ()
        self._text.append(event.text)
        self._content.append(event.content)
        self._tool_calls += event.tool_calls
        if event.reasoning:
            self._reasoning.append(event.reasoning)
        self._reasoning_tokens += event.reasoning_tokens
        self._last = event

    def whole(self) -> OutputEvent:
        last = self._last
        assert last and last.finish, "the choice has ended"
        return OutputEvent(
            index=last.index,
            first=True,
            prefill=last.prefill,
            token_ids=self._token_ids,
            logprobs=None if last.logprobs is None else self._logprobs,
            text="".join(self._text),
            content="".join(self._content),
            tool_calls=merge_deltas(self._tool_calls),
            finish=last.finish,
            reasoning=None if last.reasoning is None else "".join(self._reasoning),
            reasoning_tokens=self._reasoning_tokens,
        )
