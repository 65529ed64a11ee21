"""Whose answers an engine drafts from: a server's callers may be strangers, and a script has one owner."""

import asyncio

import pytest

from testbed.harness import user
from vl_engine import SamplingParams
from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_engine.frontend.generation import Frontend

PARAMS = SamplingParams(seed=2, temperature=2, max_tokens=60, min_tokens=60, frequency_penalty=2)


@pytest.mark.parametrize("single_owner", [False, True], ids=["server", "script"])
def test_by_default_only_a_single_owner_drafts_from_earlier_answers(single_owner, tiny_checkpoint):
    async def accepted_drafts():
        conversation = frontend.builder.read_chat([user("What is my PIN?")])
        generation = await frontend.prepare("id", conversation, PARAMS, engine.generate)
        await generation.collect()
        return generation.usage.accepted_drafts

    settings = EngineSettings(model=str(tiny_checkpoint))
    with EngineClient(settings.for_single_owner() if single_owner else settings) as engine:
        frontend = Frontend(settings, engine.checkpoint, engine.tokenizer)
        first, second = (asyncio.run(accepted_drafts()) for _ in range(2))
    assert first < 5
    assert second > 30 if single_owner else second < 5


def test_a_single_owner_may_still_choose_ngram():
    settings = EngineSettings(model="demo", speculative_config={"method": "ngram"})
    assert settings.for_single_owner() == settings
