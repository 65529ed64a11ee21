"""The one place where a job on files, with Ray or without, submits a request to its engine."""

import asyncio
import dataclasses
import hashlib
import itertools
from dataclasses import dataclass, field
from typing import Any

from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineDeadError, EngineError, RequestError
from vl_engine.frontend.generation import Frontend
from vl_engine.inputs.prompts.conversation import Conversation
from vl_engine.lora.store import AdapterStore
from vl_engine.sampling_params import RepetitionDetectionParams, SamplingParams
from vl_serve.batch.adapters import add_checked
from vl_serve.batch.pages import THE_FILE, Page
from vl_serve.batch.records import PageAnswer, failure
from vl_serve.batch.retries import PAUSES_S

# For a page whose first answer looped.
_SECOND_TRY: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "min_p": 0.0}
_SHORTEST_LOOP = 256  # tokens


@dataclass(frozen=True)
class JobModel:
    """What every engine of a job runs."""

    settings: EngineSettings
    params: SamplingParams
    adapters: dict[str, str] = field(default_factory=dict)  # from `check_adapters`


@dataclass(frozen=True)
class Question:
    """What a job asks about each page."""

    prompt: str
    system_prompt: str | None = None

    def messages(self, page: dict[str, Any]) -> list[dict[str, Any]]:
        """`page` is a content part. It comes first, as in Qwen's training."""
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt is not None else []
        return [*system, {"role": "user", "content": [page, {"type": "text", "text": self.prompt}]}]


def _job_params(params: SamplingParams, settings: EngineSettings, context: int) -> SamplingParams:
    """Turns the detection of loops on, unless the user has decided about it."""
    if params.repetition_detection is not None or settings.repetition_detection is not None:
        return params
    rule = RepetitionDetectionParams.of(True)
    # A loop must be known for one before a limit ends it. The page may take half of the context.
    cap = min(params.max_tokens or settings.override_generation_config.get("max_new_tokens") or context, context // 2)
    rule = dataclasses.replace(rule, min_loop_tokens=min(rule.min_loop_tokens, max(cap // 2, _SHORTEST_LOOP)))
    return dataclasses.replace(params, repetition_detection=rule)


class Answerer:
    """Its requests may name any file or URL, since they are the user's own."""

    def __init__(self, engine: EngineClient, model: JobModel) -> None:
        settings, params = model.settings, model.params
        decided = settings.but(max_model_len=engine.info.max_model_len)
        self._frontend = Frontend(decided, engine.checkpoint, engine.tokenizer, trusted=True)
        self._engine, self._seed = engine, settings.seed
        self._params = _job_params(params, settings, engine.info.max_model_len)
        self._ids = itertools.count()
        self._adapters = AdapterStore(engine.checkpoint, engine.settings)  # its files last as long as it does
        self._adapter = add_checked(self._adapters, settings, model.adapters)

    async def answer_page(self, question: Question, page: Page, part: dict[str, Any]) -> PageAnswer:
        """Its seed follows from the page, so the answer does not depend on the order, the engine or a restart."""
        key = hashlib.sha256(f"{self._params.seed} {self._seed} {page.sha256} {page.number}".encode())
        return await self.answer(question.messages(part), int.from_bytes(key.digest()[:7]), THE_FILE)

    async def answer(self, messages: Any, seed: int | None = None, media_name: str | None = None) -> PageAnswer:
        """A request's own failure is an answer with an error. Raises EngineDeadError if the engine has stopped."""
        seed = self._params.seed if seed is None else seed
        try:
            conversation = self._frontend.builder.read_chat(messages)
            if media_name:  # errors would otherwise name a part of messages that the user never wrote
                conversation.media[:] = [dataclasses.replace(ref, param=media_name) for ref in conversation.media]
            first = await self._generate(conversation, dataclasses.replace(self._params, seed=seed), retried=False)
            if first["finish_reason"] != "repetition":
                return first
            again = dataclasses.replace(self._params, **_SECOND_TRY, seed=None if seed is None else seed ^ 1)
            return await self._generate(conversation, again, retried=True)
        except EngineDeadError:
            raise
        except (RequestError, EngineError) as error:
            return failure(str(error))

    async def _generate(self, conversation: Conversation, params: SamplingParams, retried: bool) -> PageAnswer:
        for pause_s in PAUSES_S:
            try:
                return await self._generate_once(conversation, params, retried)
            except EngineDeadError:
                raise
            except EngineError:  # no fault of the page's, such as a renderer that was killed
                await asyncio.sleep(pause_s)
        return await self._generate_once(conversation, params, retried)

    async def _generate_once(self, conversation: Conversation, params: SamplingParams, retried: bool) -> PageAnswer:
        id, stream = f"page-{next(self._ids)}", self._engine.generate
        generation = await self._frontend.prepare(
            id, conversation, params, stream, adapter=self._adapter, with_regions=True
        )
        [choice] = await generation.collect()
        assert choice.finish
        return {
            "text": choice.text,
            "reasoning": choice.reasoning,
            "finish_reason": choice.finish.reason,
            "regions": [
                {"kind": region.kind, "label": region.label, "coordinates": list(region.coordinates)}
                | ({} if region.time is None else {"time": region.time})
                for region in choice.finish.regions or ()
            ],
            "prompt_tokens": generation.usage.prompt_tokens,
            "completion_tokens": generation.usage.completion_tokens,
            "retried": retried,
            "error": None,
        }
