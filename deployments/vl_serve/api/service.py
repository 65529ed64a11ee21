"""What every endpoint works with, over HTTP or from a batch file: the front end, the backend and the model's names."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.frontend.generation import Frontend, Generation
from vl_engine.frontend.pooling import pooling_frontend
from vl_engine.inputs.media.sources import scheme_of
from vl_engine.inputs.prompts.conversation import Conversation
from vl_engine.inputs.prompts.raw import RawPrompt
from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.request import Prompt, SchedulingClass
from vl_engine.sampling_params import SamplingParams
from vl_serve.adapters.served import ServedAdapters
from vl_serve.api import shapes
from vl_serve.api.caller import Caller
from vl_serve.api.errors import CLIENT_LEFT, ApiError, status_of
from vl_serve.api.parsing_turn import parsing_turn
from vl_serve.fleet.backend import Backend
from vl_serve.fleet.tenants import TenantLimiter
from vl_serve.settings import Settings
from vl_serve.telemetry.requests import RequestRecord


@dataclass(frozen=True)
class RequestContext:
    """What the server knows of a request that generates, besides its body."""

    id: str  # in the response, the log and the trace
    record: RequestRecord
    caller: Caller
    scheduling: SchedulingClass
    until_end: contextlib.ExitStack  # is closed when the request ends
    adapter: Adapter | None = None  # the version that `model` stood for when the request arrived


class Service:
    """One model's front end, joined to the backend that runs its requests."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        backend: Backend,
        adapters: ServedAdapters | None = None,
        trusted: bool = False,  # as in `Frontend`, for a batch job of the user's own
    ) -> None:
        """Without `adapters`, those of `lora_modules` are read here, for an engine on this machine."""
        self.settings, self.tokenizer, self.backend = settings, tokenizer, backend
        self.frontend = Frontend(
            settings.engine, checkpoint, tokenizer, trusted=trusted, fitted_context=lambda: backend.max_model_len
        )
        self.pooling = pooling_frontend(self.frontend, settings.engine, checkpoint, tokenizer)
        self.checkpoint = checkpoint
        self._names = settings.base_names
        self.adapters = adapters or ServedAdapters(backend.telemetry.counts.adapters)
        if not adapters and settings.engine.lora_modules:
            self.adapters.read(checkpoint, settings.engine)
        self.limiter = TenantLimiter(backend.telemetry.counts)
        backend.telemetry.counts.model_name = self._names[0]
        self._created = int(time.time())

    @contextlib.contextmanager
    def request_context(
        self, operation: str, id_prefix: str, headers: Mapping[str, str], caller: Caller = Caller()
    ) -> Iterator[RequestContext]:
        """Gives a request its id, holds it to its key's limits, and records how it ends."""
        id = f"{id_prefix}-{secrets.token_hex(16)}"
        record = self.backend.telemetry.begin(id, operation, self._names[0], headers, caller.tenant.name)
        tenant = caller.tenant
        scheduling = SchedulingClass(tenant.name, tenant.priority, tenant.priority)
        try:
            with self.limiter.open_request(tenant), contextlib.ExitStack() as until_end:
                yield RequestContext(id, record, caller, scheduling, until_end)
        except BaseException as error:
            status = status_of(error)
            record.end(status, None if status == CLIENT_LEFT else error)
            raise
        record.end(200)

    def admit(self, context: RequestContext, body: Mapping[str, Any]) -> RequestContext:
        """Adds the body's adapter and priority to the context, and refuses a request that would wait too long."""
        if isinstance(name := body.get("model"), str) and self.model_name(name) in self.adapters.entries:
            context = dataclasses.replace(context, adapter=context.until_end.enter_context(self.adapters.hold(name)))
            context.record.use_adapter(name)
        if isinstance(priority := body.get("priority"), int | float):  # the API's parser refuses what is no integer
            context = dataclasses.replace(context, scheduling=context.scheduling._replace(priority=int(priority)))
        self.backend.admit(context.scheduling)
        return context

    async def prepare(
        self,
        context: RequestContext,
        inputs: Conversation | Sequence[RawPrompt],
        params: SamplingParams,
        with_regions: bool = False,
    ) -> Generation:
        """`Frontend.prepare`, for a generation that will run on the backend."""
        prompts: Sequence[Conversation | RawPrompt] = [inputs] if isinstance(inputs, Conversation) else inputs
        sources = (ref.source for prompt in prompts for ref in prompt.media)
        async with self.reading_files(sources, context.scheduling.tenant):
            generation = await self.frontend.prepare(
                context.id,
                inputs,
                params,
                lambda request: self.backend.stream(request, context.record),
                tenant=context.caller.cache_scope,
                adapter=context.adapter,
                scheduling=context.scheduling,
                with_regions=with_regions,
                while_building=context.record.span("fetch"),
            )
        self.charge_prompts(context, generation)
        return generation

    def charge_prompts(self, context: RequestContext, generation: Generation) -> None:
        self.limiter.check_tokens(context.caller.tenant)  # again, for the key's requests that were prepared meanwhile
        context.record.expect_prompt_tokens(generation.usage.prompt_tokens)

    @contextlib.asynccontextmanager
    async def reading_files(self, sources: Iterable[Any], tenant: str | None = None) -> AsyncIterator[None]:
        """Counts what is read of these media against a tenant's room: by default, that of the request's body."""
        turn = parsing_turn.get()
        files = (file for source in sources for file in (source if isinstance(source, list | tuple) else [source]))
        uploaded = all(not isinstance(file, str) or scheme_of(file) == "data" for file in files)
        if not uploaded and turn:
            await turn.give_up()
        with self.backend.reading_files(tenant or (turn.tenant if turn else ""), uploaded):
            yield

    async def build_prompt(self, conversation: Conversation) -> Prompt:
        """For a route that only counts or lists its tokens."""
        async with self.reading_files(ref.source for ref in conversation.media):
            return await self.frontend.builder.build(conversation)

    def models(self) -> shapes.ModelList:
        return {"object": "list", "data": [self.model(name) for name in (*self._names, *self.adapters.entries)]}

    def model(self, name: str) -> shapes.ModelCard:
        entry = self.adapters.entries.get(name)
        return {
            "id": self.model_name(name),
            "object": "model",
            "created": entry.created if entry else self._created,
            "owned_by": "vl-serve",
            "root": entry.source if entry else self.settings.engine.model,
            "parent": self._names[0] if entry else None,
            "max_model_len": self.max_model_len(),
        }

    def max_model_len(self) -> int:
        """The longest context that is served. Unless a setting gives it, each engine takes the longest that fits."""
        return self.frontend.builder.max_model_len

    def model_name(self, asked: str | None) -> str:
        """The name to answer under. A name that is not served is a 404."""
        if asked and asked not in self._names and asked not in self.adapters.entries:
            message = "That model is not served here. GET /v1/models lists the names; `model` may also be left out."
            raise ApiError(404, message, param="model", code="model_not_found")
        return asked or self._names[0]
