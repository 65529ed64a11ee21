import asyncio

import numpy as np
import pytest
import torch

from testbed.standins import picture
from tests.engine.inputs.shorthand import builder, chat, default_builder, opened, processor, refused, user
from vl_engine import SamplingParams
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.protocol.request import Prompt

IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))


def completion(prompt, using=None, tenant="", **options):
    using = using or default_builder()
    return asyncio.run(using.build(using.read_prompt(prompt, **options), tenant))


def test_a_raw_prompt_is_expanded_as_by_transformers_and_may_come_expanded():
    text, images, frames = f"{IMAGE}, {VIDEO}{IMAGE}?", [picture(0), picture(1, 60, 60)], [picture(2), picture(3)]
    expected = list(processor()(text=[text], images=images, videos=[frames])["input_ids"][0])
    for prompt in (text, opened()[1].encode(text), expected):
        built = completion(prompt, multi_modal_data={"image": images, "video": frames})
        assert built.token_ids == expected
        assert [span.media.grid[:3] for span in built.spans] == [(1, 6, 8), (1, 6, 8), (1, 4, 4)]


def test_videos_come_in_the_forms_that_vllm_and_qwen_vl_utils_use():
    frames = [picture(seed) for seed in range(4)]
    array = np.stack(frames)
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2).float()
    forms = [
        (frames, {"fps": 4}),
        (array, {"fps": 4}),
        ([tensor], {"fps": [4.0], "do_sample_frames": False}),
        ((array, {"fps": 30, "total_num_frames": 30}), None),
    ]
    found = [completion(VIDEO, multi_modal_data={"video": video}, mm_processor_kwargs=kw) for video, kw in forms]
    assert len({prompt.spans[0].media.key for prompt in found}) == 1
    assert [prompt.spans[0].media.seconds_per_grid for prompt in found] == [0.5] * 4


@pytest.mark.parametrize(
    "text, images", [(IMAGE, 0), ("none", 1), (IMAGE, 2), (IMAGE * 2, 1), (IMAGE + VIDEO, 1), ("<|image_pad|>" * 13, 1)]
)
def test_placeholders_must_match_the_media(text, images):
    with refused("placeholder", "prompt"):
        completion(text, multi_modal_data={"image": [picture(0)] * images})


@pytest.mark.parametrize("prompt", ["", [], [-1], [10**9], [1.0], [True], ["a"], None, "\ud800"], ids=ascii)
def test_a_bad_prompt_is_refused(prompt):
    with refused(None, "prompt"):
        completion(prompt)


def test_the_answer_gets_the_context_that_the_prompt_leaves():
    short = builder(max_model_len=100)
    assert short.request("a", completion([1] * 99, short), SamplingParams(max_tokens=None)).params.max_tokens == 1
    with refused("maximum context length is 100 tokens.* has 100 tokens", "prompt"):
        completion([1] * 100, short)
    with refused("400 of them for media", "messages"):
        chat(user({"image": picture(0, 560, 560)}), short)


def test_megabytes_of_text_are_refused_without_being_tokenised(monkeypatch):
    seen, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: seen.append(len(text)) or encode(self, text))
    with refused("maximum context length", "messages"):
        chat(user("many words " * 10**6))
    assert sum(seen) < 300_000


def test_seeds_follow_the_requests_own_or_else_the_servers():
    def seeds(using, **params):
        return [choice.seed for choice in using.request("a", Prompt([1]), SamplingParams(**params)).choices]

    one, other = builder(seed=1), builder(seed=1)
    assert seeds(one, seed=5, n=3) == seeds(default_builder(), seed=5, n=3)
    drawn = [*seeds(one, seed=5, n=3), *seeds(one, seed=-5), *seeds(one, seed=6), *seeds(one), *seeds(one)]
    assert len(set(drawn)) == 7 and all(0 <= seed < 2**63 for seed in drawn)
    assert drawn[-2:] == seeds(other) + seeds(other)


def test_sampling_defaults_come_from_the_checkpoint_unless_neutral(monkeypatch):
    monkeypatch.setattr(opened()[0], "sampling_defaults", {"repetition_penalty": 1.05})
    for config, penalty in (("auto", 1.05), ("neutral", 1.0)):
        request = builder(generation_config=config).request("a", Prompt([1]), SamplingParams())
        assert request.params.repetition_penalty == penalty


@pytest.mark.parametrize("params", [{"n": 1280}, {"stop": ["a"] * 640}, {"stop": "a" * 10240}, {"stop": "\ud800"}])
def test_sampling_limits(params):
    with refused(None, next(iter(params))):
        asyncio.run(default_builder().check(SamplingParams(**params)))


def test_salts_and_tenants_do_not_run_together():
    pairs = [("", None), ("a", None), ("", "a"), ("a", "b"), ("ab", None)]
    assert len({completion("x", tenant=tenant, cache_salt=salt).salt for tenant, salt in pairs}) == len(pairs)
