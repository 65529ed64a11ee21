"""The 7B's steps with drafts: their answers against plain decoding, their time, and the speculator's own choices."""

import statistics
from itertools import pairwise
from typing import Any, NoReturn

from benchmarks.gpu_check.answers import TokenSteps, equal_but_for_ties, tokens
from benchmarks.gpu_check.probe import LoggedStep, RankProbe
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM, full_size_llm
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results
from testbed.drafts import ScriptedDrafts
from vl_engine.config.settings import EngineSettings
from vl_engine.protocol.request import Prompt
from vl_engine.sampling_params import MAX_LOGPROBS
from vl_engine.scheduler.drafts.sources import Source
from vl_engine.scheduler.drafts.speculator import Speculator
from vl_engine.scheduler.sequence import Sequence

DRAFT_TOKENS = (3, 15)
WRONG_EVERY = 11  # tokens of a scripted draft


def run(size: Size) -> Results:
    llm, output = full_size_llm(size), 8 * size.graph_steps
    for streams in (1, 4):
        prompts = [llm.text(20 + index) for index in range(streams)]
        plain, steps = _run(llm, prompts, output)
        futures = {len(each.token_ids): future for each, future in zip(prompts, tokens(plain), strict=True)}
        seconds = {0: step_seconds(steps, streams)}
        for length in DRAFT_TOKENS:
            llm.in_rank(script_drafts, futures, length)
            result, steps = _compare(llm, prompts, plain)
            drafted = [step for step in steps if step.load.decodes > streams]
            result["ok"] &= bool(drafted) and all(step.replayed for step in drafted)
            result["ok"] &= result["accepted"] > 0 or result["parted_at_a_tie"] == streams
            seconds[length] = step_seconds(steps, streams * (1 + length))
            yield f"{streams}_streams/drafts_of_{length}", result
        llm.in_rank(stop_drafts)
        yield f"{streams}_streams/step_time", {"seconds_by_draft_tokens": seconds}
    llm.in_rank(predict, futures)
    result, _ = _compare(llm, prompts, plain)
    result["ok"] &= result["drafted"] > 0
    yield "prediction", result | {"measured_cost": llm.in_rank(step_cost)}
    llm.in_rank(stop_drafts)


def script_drafts(probe: RankProbe, futures: dict[int, list[int]], length: int) -> None:
    """`futures` has each prompt's plain answer, by the prompt's length."""
    wrong = range(WRONG_EVERY, max(map(len, futures.values())), WRONG_EVERY)
    guesses = {key: [token ^ (at in wrong) for at, token in enumerate(future)] for key, future in futures.items()}
    probe.core.planner.proposer = ScriptedDrafts(
        lambda s: guesses[s.prompt_len][len(s.tokens) - s.prompt_len :][:length]
    )


def predict(probe: RankProbe, futures: dict[int, list[int]]) -> None:
    """The engine's own proposer, with each plain answer as a prediction."""

    class Predicting(Speculator):
        def _sources(self, sequence: Sequence) -> list[Source]:
            sequence.prediction = tuple(futures[sequence.prompt_len])
            return super()._sources(sequence)

    def tokenizer() -> NoReturn:
        raise AssertionError("no prompt here has a text layer")

    max_logits = probe.findings.limits.max_logits
    probe.core.planner.proposer = Predicting(
        EngineSettings(model="unused"), frozenset(), max_logits, tokenizer, vocab_size=0
    )


def stop_drafts(probe: RankProbe) -> None:
    probe.core.planner.proposer = None


def step_cost(probe: RankProbe) -> dict[str, float]:
    return probe.core.rates.step_cost(1)._asdict()


def _run(llm: ProbedLLM, prompts: list[Prompt], output: int) -> tuple[list[TokenSteps], list[LoggedStep]]:
    llm.in_rank(RankProbe.take_log)
    answers = llm.answers(prompts, output, **GREEDY, logprobs=MAX_LOGPROBS)
    return answers, llm.in_rank(RankProbe.take_log)[0]


def _compare(llm: ProbedLLM, prompts: list[Prompt], plain: list[TokenSteps]) -> tuple[dict[str, Any], list[LoggedStep]]:
    before = llm.in_rank(RankProbe.counters)
    answers, steps = _run(llm, prompts, len(plain[0]))
    after = llm.in_rank(RankProbe.counters)
    counts = {
        "drafted": after.draft_tokens - before.draft_tokens,
        "accepted": after.accepted_draft_tokens - before.accepted_draft_tokens,
    }
    return equal_but_for_ties(answers, plain, llm.info.dtype) | counts, steps


def step_seconds(steps: list[LoggedStep], decodes: int) -> float:
    """From one launch to the next, so it includes the device's wait for the host."""
    pairs = (pair for pair in pairwise(steps) if pair[0].load == (decodes, decodes))
    return statistics.median(later.launched_at - earlier.launched_at for earlier, later in pairs)
