"""The fields of the requests for embeddings and scores."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.unread import is_empty
from vl_engine.pooling_params import PoolingParams
from vl_serve.api.fields import Absent, EndUser, Ignored, Integer, ModelRequest, Object, Off, Strings, integral, only

_ITEM = "A string, or an object with `text`, `image`, `video` and `file`, or with a chat's parts as `content`."
Items = Annotated[Any, Field(description=f"{_ITEM} Or a list of them.")]
Truncate = Annotated[bool | Literal["NONE", "START", "END"] | None, Field(description="Cuts a text that is too long.")]


class PoolingRequest(ModelRequest):
    FOREIGN_OPTIONS: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("min_pixels", "max_pixels", "fps"), "mm_processor_kwargs"),
        **dict.fromkeys(("extra_body", "pooling_params", "parameters"), "its fields at the top level"),
        **dict.fromkeys(("prompt_name", "task_description"), "instruction"),
        **dict.fromkeys(("dimensions", "output_dimension"), "dimensions, or output_dimension on /v2/embed"),
        **dict.fromkeys(("embedding_type", "embedding_types"), "encoding_format, or embedding_types on /v2/embed"),
        "normalize": "use_activation",
    }

    instruction: str | None = Field(None, description="What the results are for. Default: Qwen's own.")
    instruct: str | None = Field(None, description="SGLang's name for `instruction`.")
    use_activation: bool | None = Field(None, description="False leaves a vector unnormalised, and a score a logit.")
    truncate_prompt_tokens: Integer | None = Field(None, description="Cuts text until a prompt has so many; -1: fits.")
    truncation_side: Literal["left", "right"] | None = None
    mm_processor_kwargs: Object | None = None
    media_io_kwargs: Object | None = None
    chat_template_kwargs: Object | None = None
    cache_salt: str | None = None
    priority: Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(integral)] | None = None
    user: EndUser = None
    request_id: Ignored = None
    padding: Annotated[Any, *only("do_not_pad")] = None
    chat_template: Absent = None
    stream: Off = None
    # Jina's, Voyage's and Infinity's, which would change the result.
    late_chunking: Off = None
    return_multivector: Off = None
    raw_scores: Off = None
    output_dtype: Annotated[Any, *only("float")] = None
    modality: Annotated[Any, *only("text", problem='is not supported; give an input as {"image": url}')] = None

    @property
    def end_user(self) -> str:
        return "" if self.user in (None, "") else json.dumps(self.user, sort_keys=True)

    def params(self, **values: Any) -> PoolingParams:
        """`values` count where the request's own field of that name is absent."""
        kwargs = self.chat_template_kwargs or {}
        values["instruction"] = kwargs.get("instruction") or kwargs.get("instruct") or self.instruct
        given = self.model_fields_set.difference(self.ignored_fields) & PoolingParams.__dataclass_fields__.keys()
        return PoolingParams(**values | {name: getattr(self, name) for name in given})

    def template_options(self) -> dict[str, Any]:
        return {"mm_processor_kwargs": self.mm_processor_kwargs, "media_io_kwargs": self.media_io_kwargs}

    def one_of(self, *names: str) -> tuple[Any, str]:
        """The value and the name of the one that was given. Beside it, an SDK may insist on an empty one."""
        given = [name for name in names if getattr(self, name) is not None]
        if len(given := [name for name in given if not is_empty(getattr(self, name))] or given) != 1:
            raise RequestError(f"Set exactly one of {', '.join(names)}.", names[0])
        return getattr(self, given[0]), given[0]


class EmbeddingRequest(PoolingRequest):
    CONTENT_FIELDS: ClassVar[str] = "input or messages"

    input: Annotated[Any, Field(description=f"{_ITEM} Or token ids, or messages. Or a list of any of them.")] = None
    messages: Annotated[Any, Field(description="One conversation, or a list of them.")] = None
    dimensions: Integer | None = Field(None, description="Keeps a vector's first values, and normalises those.")
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = Field("float32", description="Of base64.")
    endianness: Literal["native", "little", "big"] = Field("little", description="Of base64.")
    apply_chat_template: bool | None = Field(None, description="False embeds a text as it is, as vLLM does.")
    add_special_tokens: bool | None = Field(None, description="False leaves out the closing `<|endoftext|>`.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    normalize: bool | None = Field(None, description="vLLM's former name for `use_activation`.")
    normalized: bool | None = Field(None, description="Jina's name for `use_activation`.")
    truncate: Truncate = None
    task: Ignored = None  # Jina's and Cohere's ways to tell a query from a document, which have one prompt here
    input_type: Ignored = None

    def template_options(self) -> dict[str, Any]:
        kwargs = {name: value for name, value in (self.chat_template_kwargs or {}).items() if name != "instruction"}
        own = {"continue_final_message": bool(self.continue_final_message), "chat_template_kwargs": kwargs}
        return super().template_options() | own


class CohereEmbedRequest(PoolingRequest):
    CONTENT_FIELDS: ClassVar[str] = "texts, images or inputs"

    texts: Strings | None = None
    images: Strings | None = None
    inputs: Items = None
    input_type: Ignored = None
    output_dimension: Integer | None = None
    embedding_types: list[Literal["float", "base64", "binary", "ubinary"]] | None = Field(None, max_length=4)
    truncate: Literal["NONE", "START", "END"] = "END"
    max_tokens: Integer | None = None


class ScoringRequest(PoolingRequest):
    documents: Items = None
    max_tokens_per_query: Integer | None = None
    max_tokens_per_doc: Integer | None = None
    truncate: Truncate = None


class RerankRequest(ScoringRequest):
    CONTENT_FIELDS: ClassVar[str] = "query and documents"

    query: Annotated[Any, Field(description=_ITEM)]
    top_n: Annotated[Integer, Field(ge=0)] | None = Field(None, description="Default: all documents.")
    return_documents: bool | None = Field(None, description="Default: their text alone.")
    rank_fields: Annotated[Any, *only(["text"], [])] = None
    relevant_spans: Off = None
    max_chunks_per_doc: Ignored = None  # a document is scored whole


class ScoreRequest(ScoringRequest):
    CONTENT_FIELDS: ClassVar[str] = "queries and documents"

    queries: Items = None
    # vLLM's other names for the two.
    items: Items = None
    data_1: Items = None
    data_2: Items = None
    text_1: Items = None
    text_2: Items = None
    encoding_format: Annotated[Any, *only("float")] = None


def truncation(truncate: bool | str | None, tokens: int | None = None) -> dict[str, Any]:
    """Cohere's and Jina's `truncate`, as options of `PoolingParams`."""
    if truncate in (None, False, "NONE"):
        return {}
    return {"truncate_prompt_tokens": tokens or -1, "truncation_side": "left" if truncate == "START" else "right"}
