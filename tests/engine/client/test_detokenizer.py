import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.inputs.shorthand import opened
from vl_engine import SamplingParams
from vl_engine.client.detokenizer import Detokenizer


def stream(ids, **params):
    """The pieces sent, the last being the flush, and the stop string."""
    detokenizer = Detokenizer(opened()[1], SamplingParams(max_tokens=None, **params))
    pieces = []
    for token_id in ids:
        pieces.append(detokenizer.push(token_id))
        if detokenizer.stopped_by:
            break
    return [*pieces, detokenizer.flush()], detokenizer.stopped_by


@given(st.data(), st.sampled_from([None, False, True]))
def test_any_tokens_stream_to_their_whole_decoding(data, skip):
    checkpoint, tokenizer = opened()
    ids = data.draw(st.lists(st.integers(0, checkpoint.config.vocab_size - 1)))
    assert "".join(stream(ids, skip_special_tokens=skip)[0]) == tokenizer.decode(ids, skip)


def test_a_character_is_sent_once_it_is_whole():
    tokenizer = opened()[1]
    by_byte = {tokenizer.token_bytes(token_id): token_id for token_id in range(tokenizer.size)}
    ids = [by_byte[bytes([byte])] for byte in "a🚀\ufffd".encode()]
    assert stream(ids)[0] == ["a", "", "", "", "🚀", "", "", "\ufffd", ""]


@pytest.mark.parametrize(
    "skip, expected",
    [(None, "<|box_start|>(1,2)<|box_end|>"), (True, "(1,2)"), (False, "<|box_start|>(1,2)<|box_end|><|image_pad|>")],
)
def test_grounding_markers_stay_by_default(skip, expected):
    ids = opened()[1].encode("<|box_start|>(1,2)<|box_end|><|image_pad|>")
    assert "".join(stream(ids, skip_special_tokens=skip)[0]) == expected


WORDS = st.lists(st.sampled_from([" the", "he", "t", " ", "é"]), min_size=1, max_size=3).map("".join)


@given(st.lists(WORDS, max_size=12), st.lists(WORDS, min_size=1, max_size=4), st.booleans(), st.integers(0, 6))
@settings(max_examples=400)
def test_text_ends_at_the_first_stop_string_and_leaks_none_of_it(words, stops, include, min_tokens):
    tokenizer = opened()[1]
    ids = [token_id for word in words for token_id in tokenizer.encode(word)]
    whole, protected = tokenizer.decode(ids), len(tokenizer.decode(ids[:min_tokens]).rstrip("\ufffd"))
    longest_first = sorted(stops, key=len, reverse=True)
    ends = ((end, stop) for end in range(protected + 1, len(whole) + 1) for stop in longest_first)
    end, stop = next(((end, stop) for end, stop in ends if whole[:end].endswith(stop)), (len(whole), None))
    pieces, stopped_by = stream(ids, stop=stops, include_stop_str_in_output=include, min_tokens=min_tokens)
    assert ("".join(pieces), stopped_by) == (whole[: end if include else end - len(stop or "")], stop)


def test_only_what_could_begin_a_stop_string_waits():
    ids = [token_id for character in "aXbXX" for token_id in opened()[1].encode(character)]
    assert stream(ids, stop="XY") == (["a", "", "Xb", "", "X", "X"], None)
