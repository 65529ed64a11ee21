"""What is timed. To time one more feature, add a row to `WORKLOADS`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from vl_engine.models.pooling import JUDGE_PROMPT, SCORE_INSTRUCTION

OURS, VLLM, TRANSFORMERS, BASELINE = "vl-serve", "vLLM", "transformers", "baseline"
UNQUANTISED, NO_ADAPTERS = "unquantised", "no adapters"
INTERFACES = ("chat", "responses", "llm", "batch")
POOLING_ROUTES = ("embeddings", "rerank")  # each is the only interface of its model

# The least that a ratio may be, unless the workload sets its own.
TARGETS = {VLLM: 1.0, TRANSFORMERS: 1.0, BASELINE: 0.95}
MAX_EXTRA_START_S = 2.0  # beside the baseline
MIN_TOKENS_A_STEP = 2.5  # on pages that have a text layer


@dataclass(frozen=True, eq=False)
class Setup:
    """A model and its settings. Each system starts it once for all its workloads."""

    model: str  # a hub id, or a family of `benchmarks.checkpoint`, which "-awq" or "-embed" may follow
    random_weights: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # of vl-serve and vLLM alike
    vllm_settings: Mapping[str, Any] = field(default_factory=dict)
    adapters: int = 0
    random_prompts: bool = False  # a trained model's answers to them loop, as all those of random weights do
    control: "tuple[str, Setup] | None" = (
        None  # a name, and a setup that vl-serve also runs, to show what this one costs
    )


QWEN = Setup("qwen2_5_vl", random_weights=True)
QWEN3 = Setup("qwen3_vl", random_weights=True)
# vLLM's CPU build runs this family only in bfloat16, which some processors are slow at. So transformers is a peer too.
HYBRID = Setup("qwen3_5", random_weights=True, vllm_settings={"dtype": "bfloat16"})
QWEN_ADAPTERS = replace(QWEN, adapters=4, control=(NO_ADAPTERS, QWEN))
# vLLM's 4-bit kernels for a CPU take no float32.
QWEN_4_BIT = replace(QWEN, model="qwen2_5_vl-awq", vllm_settings={"dtype": "bfloat16"}, control=(UNQUANTISED, QWEN))
EMBEDDING = Setup("qwen3_vl-embed", random_weights=True, settings={"runner": "pooling"})
_AS_CLASSIFIER = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
# vLLM's published command line. Its template is Qwen's prompt, which vl-serve would write by itself.
RERANKER = replace(
    QWEN3,
    settings={"runner": "pooling", "hf_overrides": _AS_CLASSIFIER},
    vllm_settings={
        # It needs this key where Qwen's config.json has it, and transformers no longer writes it there.
        "hf_overrides": _AS_CLASSIFIER | {"text_config": {"tie_word_embeddings": True}},
        "chat_template": f"<|im_start|>system\n{JUDGE_PROMPT}<|im_end|>\n<|im_start|>user\n"
        f"<Instruct>: {SCORE_INSTRUCTION}"
        "<Query>:{{ messages[0].content }}\n<Document>:{{ messages[1].content }}<|im_end|>\n"
        "{{ '<|im_start|>assistant\\n' }}",
    },
)
SMOLVLM = Setup("HuggingFaceTB/SmolVLM-256M-Instruct")
SMOLVLM_ON_WORDS = replace(SMOLVLM, random_prompts=True)
DOCLING = Setup("ibm-granite/granite-docling-258M")


@dataclass(frozen=True)
class Media:
    """Generated images and videos, crops of a real photo, or the pages of the user's PDFs."""

    kind: Literal["image", "photo", "video", "page"]
    size: tuple[int, int] = (0, 0)  # a page has its own
    seconds: int = 0  # of a video
    longest_edge: int | None = None  # bounds a tiling model's tiles


@dataclass(frozen=True)
class Workload:
    name: str
    setup: Setup
    interfaces: tuple[str, ...] = ("chat",)  # unless the command line names others
    figure: Literal["tokens/s", "pages/s", "s a request", "s to start"] = "tokens/s"
    requests: int = 1  # in a round; of pages, one for each
    concurrency: int | None = None  # None: all at once
    prompt: int | str = 16  # a number of random words, each one token in Qwen's vocabulary, or the text itself
    output_tokens: int = 1
    ignore_eos: bool = True  # otherwise an answer must end by itself, before `output_tokens`
    media: Media | None = None
    cached_words: int = 0  # before the prompt
    cached: bool = False  # the warm-up sends the media and `cached_words`, and every request repeats them
    grown: bool = False  # just before each round, the server answers about its video less the last second
    documents: int = 0  # to rerank for a query that is the media, each of `prompt` words
    schema: Literal["same", "new"] | None = None  # whether the server has compiled it before
    fields: Mapping[str, Any] = field(default_factory=dict)  # of a chat request
    targets: Mapping[str, float] = field(default_factory=dict)

    @property
    def reads_pages(self) -> bool:
        return self.media is not None and self.media.kind == "page"

    @property
    def pools(self) -> bool:
        return self.interfaces[0] in POOLING_ROUTES

    def before_growing(self) -> Self:
        assert self.media
        return replace(self, media=replace(self.media, seconds=self.media.seconds - 1))

    def toy(self) -> Self:
        """The same paths through a server, with next to no work."""
        media = self.media and replace(self.media, size=(112, 84), seconds=min(self.media.seconds, 4))
        return replace(
            self,
            requests=min(self.requests, 2),
            prompt=min(self.prompt, 16) if isinstance(self.prompt, int) else self.prompt,
            output_tokens=min(self.output_tokens, 4),
            ignore_eos=True,
            media=replace(media, longest_edge=512) if media and media.kind in ("photo", "page") else media,
            cached_words=min(self.cached_words, 16),
            documents=min(self.documents, 2),
        )

    def warm_up(self) -> Self:
        """For a cached workload, this is the request that fills the caches."""
        return replace(self, requests=1, output_tokens=1) if self.cached else self.toy()


_THUMBNAIL, _IMAGE = Media("image", (224, 168)), Media("image", (896, 672))
_ONE_TILE, _FIVE_TILES = Media("photo", (256, 256), longest_edge=512), Media("photo", (480, 560), longest_edge=1024)
_16_PAIRS = Media("video", (392, 224), seconds=16)
_SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.05, "frequency_penalty": 0.1}
_DESCRIBE = "Describe this photo in detail."
_PAGES = {
    "figure": "pages/s",
    "prompt": "Convert this page to docling.",
    "output_tokens": 4096,
    "ignore_eos": False,
    "media": Media("page"),
}

WORKLOADS: tuple[Workload, ...] = (
    Workload("start-up", QWEN, ("chat", "llm"), "s to start", media=_THUMBNAIL),
    Workload("one-stream", QWEN, ("chat", "llm"), output_tokens=128, targets={VLLM: 2.0}),
    Workload("text", QWEN, requests=8, prompt=512, output_tokens=128),
    Workload("images", QWEN, requests=4, output_tokens=64, media=_IMAGE),
    Workload("repeat", QWEN, figure="s a request", requests=8, concurrency=1, media=_IMAGE, cached=True),
    Workload("thumbnails", QWEN, INTERFACES, requests=4, output_tokens=8, media=_THUMBNAIL),
    Workload("1080p", QWEN, figure="s a request", media=Media("image", (1920, 1080))),
    Workload("short-video", QWEN, figure="s a request", media=Media("video", (168, 112), seconds=4)),
    Workload("video", QWEN, figure="s a request", media=Media("video", (392, 224), seconds=10)),
    Workload("grown-clip", QWEN, figure="s a request", media=_16_PAIRS, grown=True, targets={VLLM: 8.0}),
    Workload("short-prompt", QWEN, ("chat", "responses"), "s a request", requests=4, concurrency=1),
    Workload("long-prompt", QWEN, figure="s a request", prompt=2048),
    Workload("long-context", QWEN, requests=2, output_tokens=32, cached_words=4096, cached=True),
    Workload("many-streams", QWEN, requests=32, prompt=4, output_tokens=16),
    Workload("sampling", QWEN, requests=8, prompt=4, output_tokens=24, fields=_SAMPLING),
    Workload("logprobs", QWEN, requests=8, prompt=4, output_tokens=24, fields={"logprobs": True, "top_logprobs": 20}),
    Workload("schema", QWEN, requests=8, prompt=4, output_tokens=24, schema="same"),
    Workload("new-schema", QWEN, output_tokens=16, schema="new"),
    Workload("adapters", QWEN_ADAPTERS, requests=8, prompt=4, output_tokens=24),
    Workload("4-bit", QWEN_4_BIT, output_tokens=128, targets={UNQUANTISED: 1.8}),
    Workload("4-bit-streams", QWEN_4_BIT, requests=8, prompt=32, output_tokens=16),
    Workload("qwen3-images", QWEN3, requests=4, output_tokens=64, media=_IMAGE),
    Workload(
        "embed-pages",
        EMBEDDING,
        ("embeddings",),
        "pages/s",
        requests=4,
        output_tokens=0,
        media=Media("image", (816, 1056)),  # a letter-size page at 96 dpi
        targets={VLLM: 1.15},
    ),
    Workload(
        "rerank",
        RERANKER,
        ("rerank",),
        "s a request",
        output_tokens=0,
        media=Media("image", (640, 480)),
        documents=32,
        targets={VLLM: 2.0},
    ),
    Workload("smolvlm-start-up", SMOLVLM, figure="s to start", media=_ONE_TILE),
    Workload("small-photos", SMOLVLM, requests=2, prompt=_DESCRIBE, output_tokens=32, media=_ONE_TILE),
    Workload("photo", SMOLVLM, prompt=_DESCRIBE, output_tokens=48, media=_FIVE_TILES),
    Workload(
        "shared-prefix",
        SMOLVLM_ON_WORDS,
        requests=16,
        prompt=8,
        output_tokens=128,
        cached_words=4000,
        cached=True,
        targets={VLLM: 2.5},
    ),
    Workload("pages", DOCLING, concurrency=1, targets={VLLM: 1.8}, **_PAGES),
    Workload("pages-4", DOCLING, concurrency=4, targets={VLLM: 1.8}, **_PAGES),
)
_HYBRID_TARGETS = {"one-stream": {VLLM: 1.8, TRANSFORMERS: 1.8}}
WORKLOADS += (
    *(
        replace(each, name=f"hybrid-{each.name}", setup=HYBRID, targets=_HYBRID_TARGETS.get(each.name, {}))
        for each in WORKLOADS
        if each.setup is QWEN
    ),
    Workload(
        "hybrid-second-question",
        HYBRID,
        figure="s a request",
        media=Media("image", (640, 480)),
        cached=True,
        targets={VLLM: 3.0, TRANSFORMERS: 3.0},
    ),
)
