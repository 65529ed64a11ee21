"""What the APIs share whose conversations are not in a chat's form: they are read into one, and errors named back."""

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.frontend.generation import Generation
from vl_engine.inputs.prompts.conversation import Conversation
from vl_serve.api.requests import ConversationRequest, attribute_grammar_errors_to, unshared_salt
from vl_serve.api.service import RequestContext, Service

_STEP = re.compile(r"[.\[]|\Z")


class Transcript:
    """A chat's messages and options, with the field of the request that each came from. A subclass reads them."""

    def __init__(self, fields: ConversationRequest) -> None:
        self._fields = fields
        self.messages: list[dict[str, Any]] = []
        self.options = fields.chat_arguments()  # the keywords of `PromptBuilder.read_chat`
        self.origins: dict[str, str] = {}  # the request's own name for a field of the chat
        self._named: set[str] = set()  # the media's fields, which have the request's own names already

    async def prepare(self, service: Service, context: RequestContext, logprobs: int | None = None) -> Generation:
        fields = self._fields
        field, constraint = fields.constraint() or ("tools", None)
        params = await fields.sampling_params(None, logprobs, constraint)
        with attribute_grammar_errors_to(field), self._naming_fields():
            conversation = await asyncio.to_thread(self._conversation, service)
            return await service.prepare(context, conversation, params, with_regions=fields.with_regions)

    async def count_tokens(self, service: Service) -> int:
        with self._naming_fields():
            conversation = await asyncio.to_thread(self._conversation, service)
            unshared = dataclasses.replace(conversation, cache_salt=unshared_salt(), end_user="")
            return len((await service.build_prompt(unshared)).token_ids)

    def _add(self, message: dict[str, Any], origin: str, content_origin: str) -> None:
        name = f"messages[{len(self.messages)}]"
        self.origins |= {name: origin, f"{name}.content": content_origin}
        self.messages.append(message)

    def _conversation(self, service: Service) -> Conversation:
        conversation = service.frontend.builder.read_chat(self.messages, **self.options)
        # A file may turn out to be damaged only in the engine, which then names it by this.
        media = [dataclasses.replace(ref, param=self._field_name(ref.param)) for ref in conversation.media]
        self._named = {ref.param for ref in media}
        return dataclasses.replace(conversation, media=media)

    def _field_name(self, param: str) -> str:
        for step in reversed(list(_STEP.finditer(param))):
            if origin := self.origins.get(param[: step.start()]):
                return origin + param[step.start() :]
        return param

    @contextlib.contextmanager
    def _naming_fields(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if (
                error.param
                and error.param not in self._named
                and (name := self._field_name(error.param)) != error.param
            ):
                error.args = (re.sub(rf"(?<!\w){re.escape(error.param)}", name, str(error), count=1),)
                error.param = name
            raise
