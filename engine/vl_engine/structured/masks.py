"""The tokens that a constraint allows in each of its sequence's rows of logits."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from vl_engine.errors import RequestError
from vl_engine.structured.constraint import Constraint, has_token

# int32 [rows, words]: the next token's mask, then the one after each token of a draft, as far as the draft is allowed.
Masks = np.ndarray | RequestError


def masks_of(constraint: Constraint, draft: Sequence[int], vocab_size: int) -> Masks:
    masks, count = np.full((1 + len(draft), -(-vocab_size // 32)), -1, np.int32), 0
    try:
        constraint.fill(masks[0])
    except RequestError as error:
        return error
    if draft:
        fork = constraint.fork()
        # An error only ends the draft. If the answer does go that way, the sequence's own constraint raises it again.
        with suppress(RequestError):
            while count < len(draft) and has_token(masks[count], draft[count]):
                fork.accept(draft[count])
                fork.fill(masks[count + 1])
                count += 1
    return masks[: count + 1]
