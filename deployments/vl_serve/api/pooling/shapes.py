"""The shapes of the responses with embeddings and scores."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12


class CachedTokens(TypedDict):
    cached_tokens: int


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Embedding]
    usage: PoolingUsage


class Score(TypedDict):
    object: Literal["score"]
    index: int
    score: float


class ScoreList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage


class RankedDocument(TypedDict):
    text: str
    multi_modal: NotRequired[Any]  # as it was given, if `return_documents` asks for it


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedDocument]


class BilledUnits(TypedDict):
    input_tokens: int


class ApiVersion(TypedDict):
    version: str


class CohereMeta(TypedDict):
    api_version: ApiVersion
    billed_units: BilledUnits


class RerankResponse(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: PoolingUsage
    meta: CohereMeta


class CohereEmbedResponse(TypedDict):
    id: str
    response_type: Literal["embeddings_by_type"]
    embeddings: dict[str, list[list[float]] | list[list[int]] | list[str]]
    texts: NotRequired[list[str]]
    meta: CohereMeta
