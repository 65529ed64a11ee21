"""Settings and sampling parameters, as people write them."""

import math

import pytest

from vl_engine import RequestError, SamplingParams, StartupError
from vl_engine.config.settings import EngineSettings
from vl_engine.sampling_params import resolve


def parse(key, value):
    return getattr(EngineSettings.from_mapping({"model": "demo", key: value}).replace(seed=1), key.replace("-", "_"))


@pytest.mark.parametrize(
    "written", [{"image": 2, "video": 0}, '{"image":2,"video":0}', "image=2,video=0", " image = 2, video = 0, "]
)
def test_limits_mean_the_same_however_they_are_written(written):
    assert parse("limit-mm-per-prompt", written) == {"image": 2, "video": 0}


@pytest.mark.parametrize(
    ("written", "value"), [(4096, 4096), (4096.0, 4096), ("32k", 32000), ("32K", 32768), ("1.5GiB", 3 * 2**29)]
)
def test_whole_numbers_take_suffixes(written, value):
    assert parse("kv_cache_memory_bytes", written) == value


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("max_model_length", 1, "Did you mean 'max_model_len'"),
        ("limit_mm_per_prompt", "images=2", "Did you mean 'image'"),
        ("limit_mm_per_prompt", "{image: 2}", "must be written as"),
        ("max_num_seqs", True, "max_num_seqs must be a whole number"),
        ("max_num_seqs", 1.5, "max_num_seqs must be a whole number"),
        ("gpu_memory_utilization", 90, "above 0 and at most 1"),
        ("gpu_memory_utilization", math.nan, "above 0 and at most 1"),
        ("dtype", "int8", "one of auto, bfloat16"),
    ],
)
def test_a_bad_setting_is_refused_with_what_to_write(key, value, message):
    with pytest.raises(StartupError, match=message):
        parse(key, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("presence_penalty", None),
        ("max_tokens", 0),
        ("n", 1.5),
        ("best_of", 2),
        ("logprobs", 21),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {100: 1}),
        ("stop_token_ids", [-1]),
        ("stop", [""]),
        ("min_tokens", 51),
    ],
)
def test_a_bad_sampling_parameter_is_refused_by_name(name, value):
    with pytest.raises(RequestError) as refusal:
        resolve(SamplingParams(**{name: value}), {}, vocab_size=100, room=50)
    assert refusal.value.param == name


def test_a_request_overrides_the_checkpoints_defaults_one_by_one():
    params = resolve(SamplingParams(temperature=0.5, max_tokens=None), {"temperature": 0, "top_k": 3}, 100, room=50)
    assert (params.temperature, params.top_k, params.top_p, params.max_tokens) == (0.5, 3, 1.0, 50)
