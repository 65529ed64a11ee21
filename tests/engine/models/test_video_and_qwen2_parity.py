"""Video, and the Qwen2-VL family, through LLM against transformers, in float32 on one rank and on two."""

import io
from functools import cache

import av
import numpy as np
import pytest

from testbed.standins import Oracle, picture
from tests.engine.inputs.media.files import encoded
from tests.engine.inputs.shorthand import user, video_part
from vl_engine import LLM, SamplingParams

STEPS = 6
QUESTION = {"type": "text", "text": "What happens?"}


@cache
def clip():
    """3.25 seconds at 8 frames a second, so that no sampled rate is a round number; and its decoded frames."""
    data = encoded([np.asarray(picture(seed, 150, 100)) for seed in range(26)], rate=8, g="8")
    return data, [frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(data)).decode(video=0)]


@cache
def cases(folder):
    """By name: our messages, and transformers' answer."""
    oracle, (data, frames) = Oracle(folder), clip()
    found = {}
    for fps in (1, 2, 4):  # transformers is given every frame, and samples them itself
        theirs = user({"type": "video", "video": frames, "fps": 8}, QUESTION)
        answer = oracle.answer(theirs, STEPS, ignore_eos=True, do_sample_frames=True, fps=fps)
        found[f"file at {fps} fps"] = user(video_part(data, fps=fps), QUESTION), answer
    images = [{"type": "image", "image": picture(seed, 90 + 100 * seed, 130)} for seed in range(2)]
    same_for_both = {
        **{
            f"frames at {fps} fps": user({"type": "video", "video": frames[:8], "fps": fps}, QUESTION)
            for fps in (1, 2, 4)
        },
        "an odd count of frames": user({"type": "video", "video": frames[:5]}, QUESTION),
        "text": user(QUESTION),
        "images": user(*images, QUESTION),
        "turns": [
            *user(images[0], QUESTION),
            {"role": "assistant", "content": "Nothing."},
            *user({"type": "video", "video": frames[:4], "fps": 4}, images[1], QUESTION),
        ],
    }
    return found | {name: (both, oracle.answer(both, STEPS, ignore_eos=True)) for name, both in same_for_both.items()}


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["tiny_checkpoint", "tiny_qwen2_checkpoint"])
@pytest.mark.parametrize("ranks, chunk", [(1, 16), (2, 1024)])
def test_answers_equal_those_of_transformers(checkpoint, ranks, chunk, request):
    folder = request.getfixturevalue(checkpoint)
    conversations = [messages for messages, _ in cases(folder).values()]
    params = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=STEPS, ignore_eos=True, logprobs=20)
    with LLM(str(folder), dtype="float32", tensor_parallel_size=ranks, max_num_batched_tokens=chunk) as llm:
        cold, warm = llm.chat(conversations, params), llm.chat(conversations, params)
    assert all(media.cached for result in warm for media in result.media)
    for results in (cold, warm):
        for (name, (_, reference)), result in zip(cases(folder).items(), results, strict=True):
            assert result.prompt_token_ids == reference.prompt_ids, name
            assert result.outputs[0].token_ids == reference.token_ids, name
            for step, expected in zip(result.outputs[0].logprobs, reference.logprobs, strict=True):
                ours = [entry.logprob for entry in step.values()]
                assert ours == pytest.approx(expected[list(step)].tolist(), abs=1e-3), name


def test_the_oracle_would_notice_a_wrong_rate(tiny_checkpoint):
    slow, fast = (cases(tiny_checkpoint)[f"frames at {fps} fps"][1].logprobs[0] for fps in (2, 4))
    assert (slow - fast).abs().max() > 1e-2
