"""Tokens a second with and without speculation, on SmolLM2's trained decoder. It also checks that the answers agree.

    python -m benchmarks.speculation [--rounds 3] [--only copy schema]

Two engines take turns at the same requests. The time includes the prefill. Each turn has a cache salt of its own, so
nothing is drafted from an earlier turn.
"""

import argparse
import dataclasses
import json
import statistics
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.machine import describe_machine
from testbed import standins
from vl_engine import LLM, SamplingParams, StructuredOutputsParams

FULL_LOAD = 64  # streams, and the engines' max_num_seqs
PASSAGE = (
    "The harbour at Kelmouth was dredged in 1871, after three colliers ran aground in a single winter. Its new wall, "
    "built of granite from the quarries upriver, sheltered forty boats and a small yard where herring barrels were "
    "made. Trade fell away when the railway reached the next town, and by 1930 only the ferry still called. Today the "
    "old customs house holds a museum, a tea room and the office of the sailing club. Visitors may climb the "
    "lighthouse between April and October, provided that the wind stays below twenty knots."
)
ORDER = (
    "Maria Okafor of Brightwater Tools ordered 12 hammers for 240 dollars. She paid by card. "
    "They go to 5 Mill Road, Leeds, England. Write this order as JSON."
)
WORDS = {"type": "string", "maxLength": 24}
FIELDS = {
    "customer_full_legal_name": WORDS,
    "customer_company_trading_name": WORDS,
    "ordered_product_short_description": WORDS,
    "ordered_product_number_of_units": {"type": "integer", "minimum": 0, "maximum": 999},
    "total_amount_payable_in_dollars": {"type": "integer", "minimum": 0, "maximum": 9999},
    "payment_method_used_at_checkout": {"enum": ["card", "cash", "invoice"]},
    "shipping_address_street_and_number": WORDS,
    "shipping_address_city_or_town": WORDS,
    "shipping_address_country_name": WORDS,
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SUBJECTS = (
    "a lighthouse",
    "the tides",
    "baking bread",
    "a chess game",
    "bees",
    "a night train",
    "glaciers",
    "a violin",
)
FORMS = ("story", "letter", "essay", "speech", "diary entry", "news report", "lesson", "review")


@dataclass(frozen=True)
class DraftWorkload:
    questions: list[str]
    params: SamplingParams
    predict: Callable[[str], str] | None = None  # from the true answer


def free_text(streams: int, tokens: int) -> DraftWorkload:
    """Sampled, since a greedy answer of so small a model repeats itself, and would flatter the drafts."""
    questions = [f"Write a long {form} about {subject}." for form in FORMS for subject in SUBJECTS]
    return DraftWorkload(questions[:streams], SamplingParams(temperature=0.8, max_tokens=tokens))


def edited(text: str) -> str:
    """Every twentieth word is replaced, left out or preceded by another, in turn."""
    words = text.split(" ")
    for turn, index in enumerate(reversed(range(10, len(words), 20))):
        words[index : index + 1] = (["purple"], [], ["purple", words[index]])[turn % 3]
    return " ".join(words)


GREEDY = SamplingParams(temperature=0, max_tokens=256)
WORKLOADS = {
    "copy": DraftWorkload([f"Repeat this text exactly, word for word:\n\n{PASSAGE}"], GREEDY),
    "prediction": dataclasses.replace(free_text(1, 128), predict=str),
    "edited-prediction": dataclasses.replace(free_text(1, 128), predict=edited),
    "wrong-prediction": dataclasses.replace(free_text(1, 128), predict=lambda _: PASSAGE),
    "schema": DraftWorkload(
        [ORDER], dataclasses.replace(GREEDY, structured_outputs=StructuredOutputsParams(json=SCHEMA))
    ),
    "free-text": free_text(1, 128),
    "eight-streams": free_text(8, 64),
    "full-load": free_text(FULL_LOAD, 48),
}


def answer(llm: LLM, workload: DraftWorkload, seed: int, prediction: str | None = None) -> tuple[list, float]:
    conversations = [[{"role": "user", "content": question}] for question in workload.questions]
    params = dataclasses.replace(workload.params, seed=seed, prediction=prediction)
    started = time.perf_counter()
    results = llm.chat(conversations, params, use_tqdm=False, cache_salt=uuid.uuid4().hex)
    return [result.outputs[0] for result in results], time.perf_counter() - started


def draft_counts(llm: LLM) -> tuple[int, int]:
    time.sleep(0.05)  # the core sends its counters as it falls idle
    counters = llm._engine.stats.counters
    return counters.accepted_draft_tokens, counters.draft_tokens


def measure(plain: LLM, drafting: LLM, workload: DraftWorkload, rounds: int) -> dict:
    rates, ratios, same, tokens, before = [], [], True, 0, draft_counts(drafting)
    for seed in range(rounds):
        expected, plain_s = answer(plain, workload, seed)
        got, drafting_s = answer(drafting, workload, seed, workload.predict and workload.predict(expected[0].text))
        same &= [each.token_ids for each in got] == [each.token_ids for each in expected]
        tokens += (count := sum(len(each.token_ids) for each in expected))
        rates.append(count / plain_s)
        ratios.append(plain_s / drafting_s)
    accepted, drafted = (now - then for now, then in zip(draft_counts(drafting), before, strict=True))
    return {
        "ratio": round(statistics.median(ratios), 2),
        "ratios": [round(ratio, 2) for ratio in ratios],
        "plain_tokens_per_s": round(statistics.median(rates), 1),
        "tokens": tokens,
        "drafted": drafted,
        "accepted": accepted,
        "same_answers": same,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    folder, settings = str(standins.cached(standins.smollm)), {"max_num_seqs": FULL_LOAD, "max_model_len": 1024}
    print(describe_machine(), flush=True)
    with LLM(folder, enable_speculation=False, **settings) as plain, LLM(folder, **settings) as drafting:
        warm_up = DraftWorkload(
            ["Hello"], SamplingParams(max_tokens=16, structured_outputs=StructuredOutputsParams(regex="[a-z ]+"))
        )
        for llm in (plain, drafting):
            answer(llm, warm_up, seed=0)
        for name in arguments.only:
            print(name, json.dumps(measure(plain, drafting, WORKLOADS[name], arguments.rounds)), flush=True)


if __name__ == "__main__":
    main()
