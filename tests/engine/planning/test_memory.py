"""Memory arithmetic, its refusals, and the plan that is built on it."""

import re
import shlex

import pytest
import yaml

from vl_engine import LLM, RequestError, StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.planning.context import with_fitting_context
from vl_engine.planning.floors import decode_seconds, first_token_seconds
from vl_engine.planning.gpus import GPUS, Gpu
from vl_engine.planning.limits import GIB, DeviceMemory, check_split, decide_limits
from vl_engine.planning.memory import plan_memory
from vl_engine.planning.plan import full_hd, report
from vl_engine.planning.refusals import as_flags, out_of_memory, size_cache
from vl_serve.cli import main


@pytest.fixture
def published(reference_files):
    return lambda size: Checkpoint(str(reference_files / "checkpoints" / f"Qwen2.5-VL-{size}B-Instruct"))


def settings(**values):
    return EngineSettings(model="unused", **values)


def card(name):
    return DeviceMemory(on_gpu=True, total=GPUS[name].memory, free=GPUS[name].memory)


def test_the_7b_has_its_known_sizes_and_floors(published):
    checkpoint, measured_h100 = published(7), Gpu(0, 3.0e12, 798e12)
    found = plan_memory(checkpoint, settings(), card("h100"))
    assert (found.kv_token, found.weights) == (57_344, 16_584_333_312)
    assert found.weights + found.working + found.overhead + found.cache == GPUS["h100"].memory - 256 * 2**20
    assert decode_seconds(checkpoint.config, measured_h100, 1) == pytest.approx(4.7e-3, rel=0.01)
    assert first_token_seconds(checkpoint.config, measured_h100, 1, full_hd(checkpoint)) == pytest.approx(
        66e-3, rel=0.02
    )


def test_each_way_to_size_the_cache_has_its_own_meaning(published):
    def kv(**values):
        return plan_memory(published(7), settings(**values), card("h100")).cache

    total = GPUS["h100"].memory
    assert kv(gpu_memory_utilization=0.9) - kv(gpu_memory_utilization=0.5) == pytest.approx(0.4 * total, abs=2)
    assert kv(cache_max_entry_count=0.5) == (total - 16_584_333_312) // 2
    assert kv(kv_cache_memory_bytes="2GiB", gpu_memory_utilization=0.1) == 2 * GIB


def test_the_dtype_is_the_checkpoints_on_a_gpu_and_float32_on_a_cpu_unless_set(published):
    checkpoint, cpu = published(7), DeviceMemory(on_gpu=False, total=GIB, free=GIB)
    assert [decide_limits(checkpoint, settings(), memory).dtype for memory in (card("l4"), cpu)] == [
        "bfloat16",
        "float32",
    ]
    assert decide_limits(checkpoint, settings(dtype="half"), cpu).dtype == "float16"


def test_the_7b_on_8_ranks_is_refused_with_the_sizes_that_work(published):
    with pytest.raises(StartupError, match=r"do not split over 8 ranks\. --tensor-parallel-size can be 1, 2, 4;"):
        check_split(published(7).config, settings(tensor_parallel_size=8))


def test_weights_that_do_not_fit_are_refused_with_the_size_that_would(published):
    with pytest.raises(StartupError, match=r"weights take 136\.7 GiB\. Use --tensor-parallel-size 4\."):
        size_cache(published(72), settings(max_model_len=65536), card("a100-80gb"))


def test_a_context_that_does_not_fit_is_refused_with_the_longest_that_does(published):
    with pytest.raises(StartupError, match="--max-model-len") as refusal:
        size_cache(published(7), settings(), card("rtx-4090"))
    longest = int(re.search(r"--max-model-len (\d+)", str(refusal.value))[1])
    assert size_cache(published(7), settings(max_model_len=longest), card("rtx-4090")) * 16 >= longest
    with pytest.raises(StartupError):
        size_cache(published(7), settings(max_model_len=longest + 16), card("rtx-4090"))


def test_the_engine_refuses_a_cache_too_small_for_one_request(tiny_checkpoint):
    with pytest.raises(StartupError, match=r"--max-model-len 192 or --kv-cache-memory-bytes 2097152"):
        LLM(str(tiny_checkpoint), kv_cache_memory_bytes=100_000, device="cpu")


@pytest.mark.parametrize(("size", "ranks"), [(7, 1), (32, 2), (72, 4)])
def test_the_plan_recommends_a_split_and_shows_the_engines_own_capacity(published, size, ranks):
    text = report(str(published(size).folder), "a100-80gb", 8)
    assert f"Recommended: --tensor-parallel-size {ranks} --data-parallel-size {8 // ranks}" in text
    tokens = 16 * size_cache(published(size), settings(tensor_parallel_size=ranks), card("a100-80gb"))
    assert re.search(
        rf"^ +{ranks} +{8 // ranks} +[\d.]+ GiB +(128,000 +)?{tokens:,} +{tokens // 2691} ", text, re.MULTILINE
    )


def test_the_plan_says_so_when_nothing_fits(published):
    assert "No split fits" in report(str(published(72).folder), "l4", 2)
    with pytest.raises(StartupError, match="Did you mean 'a100-80gb'"):
        report("demo", "a100-80g", 1)


@pytest.mark.parametrize("gpu", ["l4", "a10g"])
def test_the_production_config_fits_a_24_gb_card(published, request, capsys, gpu):
    (application,) = yaml.safe_load((request.config.rootpath / "configs/prod.yaml").read_text())["applications"]
    known = {declared.name for declared in EngineSettings.declarations()} - {"model"}
    flags = shlex.split(as_flags({name: value for name, value in application["args"].items() if name in known}))
    assert main(["plan", str(published(7).folder), "--gpu", gpu, *flags]) == 0
    assert (
        "Recommended: --tensor-parallel-size 1 --data-parallel-size 1 --max-model-len 32768" in capsys.readouterr().out
    )


def suggested(refusal, original):
    """The settings of each alternative that a refusal offers, as the command line would read them."""
    for flags in str(refusal).rpartition(" Use ")[2].removesuffix(".").split(" or "):
        words = shlex.split(flags)
        changes = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
        yield original.replace(**changes)


@pytest.mark.parametrize(
    ("size", "free_gib", "values", "named"),
    [
        (7, 22, {"max_model_len": 40000, "mm_processor_kwargs": {"fps": 1}}, """'{"fps": 1.0, "max_pixels": """),
        (7, 22, {"gpu_memory_utilization": 0.5, "max_model_len": 8192}, "--gpu-memory-utilization 0.8"),
        (7, 22, {"cache_max_entry_count": 0.1, "max_model_len": 32768}, "--cache-max-entry-count 0.2"),
        (7, 22, {"dtype": "float32", "max_model_len": 8192}, "--dtype bfloat16"),
        (7, 22, {"kv_cache_memory_bytes": "20GiB"}, "--max-model-len"),
        (7, 17.2, {}, "--tensor-parallel-size 2"),
        (32, 11.5, {}, "--tensor-parallel-size 8 "),
    ],
)
def test_every_refusal_offers_settings_that_fit(published, size, free_gib, values, named):
    checkpoint, original = published(size), settings(**values)
    memory = DeviceMemory(on_gpu=True, total=GPUS["l4"].memory, free=min(int(free_gib * GIB), GPUS["l4"].memory))
    with pytest.raises(StartupError, match=re.escape(named)) as refusal:
        size_cache(checkpoint, original, memory)
    for other in suggested(refusal.value, original):
        assert size_cache(checkpoint, other, memory) * 16 >= (other.max_model_len or 128000)


@pytest.mark.parametrize("gpu", ["l4", "h100"])
def test_running_out_at_start_up_offers_settings_that_take_less_memory(published, gpu):
    def used(values):
        plan = plan_memory(published(7), values, card(gpu))
        assert plan.fits
        return (plan.weights + plan.working + plan.kv, plan.working)

    original = settings(max_model_len=32768)
    before, working = used(original)
    for other in suggested(out_of_memory(published(7), original, card(gpu), "warming up"), original):
        assert used(other)[0] <= before - working


@pytest.fixture
def qwen3_8b(reference_files):
    return Checkpoint(str(reference_files / "checkpoints" / "Qwen3-VL-8B-Instruct"))


def test_without_a_setting_the_context_is_the_models_own_or_the_longest_that_fits(qwen3_8b):
    def chosen(memory, **values):
        return with_fitting_context(qwen3_8b, settings(**values), memory).max_model_len

    longest = chosen(card("l40s"))
    assert plan_memory(qwen3_8b, settings(max_model_len=longest), card("l40s")).fits
    assert not plan_memory(qwen3_8b, settings(max_model_len=longest + 1024), card("l40s")).fits
    assert chosen(card("l40s"), max_model_len=200_000) == 200_000  # and is then refused
    assert chosen(card("h200")) is None
    assert chosen(DeviceMemory(on_gpu=True, total=16 * GIB, free=16 * GIB)) is None  # refused too, with advice
    assert chosen(DeviceMemory(on_gpu=False, total=64 * GIB, free=64 * GIB)) == 14336  # 4 GiB of cache


def test_the_plan_gives_each_splits_context(qwen3_8b):
    text = report(str(qwen3_8b.folder), "l40s", 2)
    longest = with_fitting_context(qwen3_8b, settings(), card("l40s")).max_model_len
    assert "context up to 262,144 tokens" in text and re.search(rf"^ +1 +2 +16.3 GiB +{longest:,} ", text, re.MULTILINE)
    assert text.endswith(f"--tensor-parallel-size 1 --data-parallel-size 2 --max-model-len {longest}")


def test_an_engine_takes_the_context_that_fits_and_says_so(tiny_qwen3_checkpoint, caplog):
    overrides, token_bytes = {"max_position_embeddings": 262144}, 2048
    with LLM(str(tiny_qwen3_checkpoint), hf_overrides=overrides, kv_cache_memory_bytes=6000 * token_bytes) as llm:
        assert "The context is 5,120 tokens, because the model's own 262,144 do not fit" in caplog.text
        with pytest.raises(RequestError, match="maximum context length is 5120 tokens"):
            llm.generate({"prompt_token_ids": [1] * 5120})
