"""The check that a prompt leaves room for an answer, which the ingress makes first and the engine again."""

from vl_engine.errors import PromptTooLargeError


def room_for_answer(max_model_len: int, prompt_tokens: int, param: str = "prompt") -> int:
    """The most tokens that an answer may have. Raises PromptTooLargeError if that is none."""
    if prompt_tokens >= max_model_len:
        raise too_long(max_model_len, f"{prompt_tokens} tokens", param)
    return max_model_len - prompt_tokens


def too_long(max_model_len: int, size: str, param: str, advice: str = "Shorten it.") -> PromptTooLargeError:
    # Agent frameworks look for the words "maximum context length" to know that they should trim the history.
    return PromptTooLargeError(
        f"This model's maximum context length is {max_model_len} tokens (max_model_len), answer included, "
        f"and the prompt has {size}. {advice}",
        param,
    )
