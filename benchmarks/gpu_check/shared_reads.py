"""What decode attention saves on a long context: by a shared prefix, by a draft's single pass, and by its splits."""

import statistics
from dataclasses import replace
from itertools import pairwise

import numpy as np

from benchmarks.gpu_check.answers import TokenSteps, equal_but_for_ties, tokens
from benchmarks.gpu_check.probe import RankProbe
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM, full_size_llm
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.speculation import script_drafts, stop_drafts
from benchmarks.gpu_check.stage import Results
from vl_engine.protocol.request import Prompt
from vl_engine.sampling_params import MAX_LOGPROBS
from vl_kernels.sharing import MIN_PREFIX

DOCUMENT_TOKENS, QUESTIONS, DRAFT_TOKENS, SHORT_CONTEXTS = 30000, 64, 8, 100
_ROOM = 128  # tokens, for a question and its answer
_withheld: list[bool] = []  # in the rank: for each step, whether it had reads to share


def run(size: Size) -> Results:
    if size.model.max_positions < 2 * MIN_PREFIX:
        size = replace(size, model=replace(size.model, max_positions=2 * MIN_PREFIX))
    llm, output = full_size_llm(size), 4 * size.graph_steps
    document = replace(llm.text(min(DOCUMENT_TOKENS, llm.info.max_model_len - _ROOM)), salt=b"one document")
    (plain,), plain_s = _run(llm, [document], output, decodes=1)

    questions = [
        replace(document, token_ids=document.token_ids + llm.text(8).token_ids)
        for _ in range(min(QUESTIONS, size.max_seqs))
    ]
    yield "shared_prefix", _with_and_without_sharing(llm, questions, output, len(questions))

    llm.in_rank(script_drafts, {len(document.token_ids): tokens([plain])[0]}, DRAFT_TOKENS)
    yield "draft", _with_and_without_sharing(llm, [document], output, 1 + DRAFT_TOKENS) | {"plain_step_s": plain_s}
    llm.in_rank(stop_drafts)

    short = [llm.text(16) for _ in range(min(SHORT_CONTEXTS, size.max_seqs - 1))]
    answers, step_s = _run(llm, [document, *short], output, len(short) + 1)
    _, all_short_s = _run(llm, [llm.text(16), *short], output, len(short) + 1)
    result = equal_but_for_ties(answers[:1], [plain], llm.info.dtype)
    yield "one_long_context", result | {"step_s": step_s, "all_short_step_s": all_short_s}


def stop_sharing(probe: RankProbe) -> None:
    prefixes = probe.worker.model_runner._prefixes
    find = prefixes.find

    def withhold(batch_slots: np.ndarray, seq_lens: np.ndarray) -> None:
        _withheld.append(find(batch_slots, seq_lens) is not None)

    vars(prefixes)["find"] = withhold


def resume_sharing(probe: RankProbe) -> int:
    """Returns the number of steps that would have shared their reads meanwhile."""
    del vars(probe.worker.model_runner._prefixes)["find"]
    steps, _withheld[:] = sum(_withheld), []
    return steps


def _with_and_without_sharing(llm: ProbedLLM, prompts: list[Prompt], output: int, decodes: int) -> dict:
    llm.in_rank(stop_sharing)
    separate, separate_s = _run(llm, prompts, output, decodes)
    sharing_steps = llm.in_rank(resume_sharing)
    shared, shared_s = _run(llm, prompts, output, decodes)
    result = equal_but_for_ties(shared, separate, llm.info.dtype)
    result["ok"] &= sharing_steps > 0
    return result | {"step_s": shared_s, "unshared_step_s": separate_s, "sharing_steps": sharing_steps}


def _run(llm: ProbedLLM, prompts: list[Prompt], output: int, decodes: int) -> tuple[list[TokenSteps], float]:
    """The answers, and the seconds from one launch to the next of the steps that have just so many decodes."""
    llm.in_rank(RankProbe.take_log)
    answers = llm.answers(prompts, output, **GREEDY, logprobs=MAX_LOGPROBS)
    steps, _ = llm.in_rank(RankProbe.take_log)
    pairs = (pair for pair in pairwise(steps) if pair[0].load == (decodes, decodes))
    return answers, statistics.median(later.launched_at - earlier.launched_at for earlier, later in pairs)
