"""What an embedding or a reranking model computes, and the defaults of Qwen's own scripts for them."""

from dataclasses import dataclass
from typing import Literal

PoolingTask = Literal["embed", "score"]

EMBED_INSTRUCTION = "Represent the user's input."
SCORE_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."
JUDGE_PROMPT = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
POOLED_TOKEN = "<|endoftext|>"  # follows an embedding's prompt, and its hidden state is the vector

_TOKEN_PIXELS = 32 * 32
MIN_IMAGE_PIXELS, MAX_IMAGE_PIXELS = 4 * _TOKEN_PIXELS, 1800 * _TOKEN_PIXELS  # the checkpoints' own files say less
MIN_FRAME_PIXELS, MAX_FRAME_PIXELS = 128 * _TOKEN_PIXELS, 768 * _TOKEN_PIXELS
VIDEO_FPS, MAX_FRAMES = 1.0, 64
LISTED_FPS, LISTED_PIXELS = 2.0, 7680 * _TOKEN_PIXELS  # of a video that is given as frames, over all its pairs
# qwen-vl-utils first resizes each of those frames as an image whose tokens are twice as wide as the model's.
LISTED_ROUNDING = {"token_side": 64, "min_pixels": 4 * 64**2, "max_pixels": 16384 * 64**2}


@dataclass(frozen=True)
class PoolingConfig:
    """Of a model that reads its prompt's last hidden state, and generates nothing."""

    task: PoolingTask
    # The tokens "no" and "yes", whose logits give a score. None: the checkpoint has a `score` layer in their place.
    label_ids: tuple[int, int] | None = None

    @property
    def role(self) -> str:
        return "an embedding model" if self.task == "embed" else "a reranker"
