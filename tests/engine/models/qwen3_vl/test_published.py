"""The published Qwen3-VL configs, tensor names, templates and processors, without their weights."""

import asyncio
import dataclasses
import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from benchmarks.gpu_check.qwen3 import QWEN3_8B
from testbed.standins import picture, tiny_qwen3
from testbed.standins.oracle import frame_metadata
from tests.engine.inputs.shorthand import builder, chat, opened, processor, user
from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes, load_model
from vl_engine.config.settings import EngineSettings
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.parallel import TensorParallelGroup, TensorParallelRank
from vl_engine.models.registry import parse_config
from vl_engine.planning.floors import encoder_flops
from vl_engine.planning.gpus import GPUS
from vl_engine.planning.limits import GIB, DeviceMemory, decide_limits, valid_sizes
from vl_engine.planning.memory import plan_memory
from vl_engine.planning.plan import full_hd
from vl_engine.protocol.request import Grid
from vl_kernels import select_kernels

META = HostDeviceCopier(torch.device("meta"))
H100 = DeviceMemory(on_gpu=True, total=GPUS["h100"].memory, free=GPUS["h100"].memory)
FRAMES = [picture(seed, 200, 120) for seed in range(5)]


@pytest.fixture(scope="module")
def published(reference_files):
    return lambda size: Checkpoint(str(reference_files / "checkpoints" / f"Qwen3-VL-{size}B-Instruct"))


@pytest.fixture(scope="module")
def folder(reference_files, tmp_path_factory):
    """The 8B's small files, with the vocabulary."""
    target = tmp_path_factory.mktemp("qwen3")
    for name in "tokenizer", "Qwen3-VL-8B-Instruct":
        for path in (reference_files / "checkpoints" / name).iterdir():
            shutil.copyfile(path, target / path.name)
    return target


@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_real_configs_and_tensor_names_map_onto_ours_on_the_meta_device(published, size):
    checkpoint = published(size)
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(checkpoint.folder))
    rename, ours = checkpoint.family.tensor_name, VisionLanguageModel(checkpoint.config, TensorParallelRank())
    shapes = {name: spec.shape for name, spec in ours.tensors().items()}
    assert shapes == {rename(name): tuple(value.shape) for name, value in theirs.named_parameters()}
    if size != 2:  # whose index we lack
        index = checkpoint.read_json("model.safetensors.index.json")
        assert shapes.keys() == set(map(rename, index["weight_map"]))
        assert 2 * sum(np.prod(shape) for shape in shapes.values()) == index["metadata"]["total_size"]
    assert valid_sizes(checkpoint.config, shard_vision=True) == [1, 2, 4, 8, 16]
    group = TensorParallelGroup(TensorParallelRank(7, 8, shard_vision=True))
    model = load_model(checkpoint, META, torch.bfloat16, partial(select_kernels, META.device), group, dummy=True)
    assert (kernel_shapes(model).kv_heads, kernel_shapes(model).qk_norm) == (1, True)


def test_the_gpu_checks_8b_has_the_published_shape(published, tmp_path):
    ours = Checkpoint(str(tiny_qwen3(tmp_path, dtype="bfloat16", weights=False, **QWEN3_8B._asdict()))).config
    ids = {name: value for name, value in vars(ours).items() if name.endswith("token_id")}
    assert ours == dataclasses.replace(published(8).config, **ids)


def test_the_plan_counts_deepstack_and_fp8_weights(published, reference_files, tmp_path):
    checkpoint, values = published(8), EngineSettings(model="unused", max_model_len=32768)
    plan = plan_memory(checkpoint, values, H100)
    assert (plan.kv_token, decide_limits(checkpoint, values, H100).embedding_token_bytes) == (144 * 1024, 32 * 1024)
    assert full_hd(checkpoint).tokens == 2040
    moe = json.loads((reference_files / "checkpoints/Qwen3-VL-30B-A3B-Thinking-FP8/config.json").read_bytes())
    config = checkpoint.raw_config | {"quantization_config": moe["quantization_config"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)  # their matrices' entries, which each lose about a byte
    saved = plan.weights - plan_memory(Checkpoint(str(tmp_path)), values, H100).weights
    assert 0.96 * layers < saved < layers and plan.weights == pytest.approx(16.33 * GIB, rel=1e-3)


@pytest.mark.parametrize("name", ["Qwen3-VL-8B-Instruct", "Qwen3-VL-2B-Instruct", "Qwen2.5-VL-7B-Instruct"])
def test_a_patchs_weight_follows_the_encoders_arithmetic(reference_files, name):
    config, unit = Checkpoint(str(reference_files / "checkpoints" / name)).config, Grid(1, 64, 64)
    for grid in Grid(1, 16, 16), Grid(8, 68, 120), Grid(1, 256, 256):
        counted = encoder_flops(config, grid) / encoder_flops(config, unit) * unit.patches
        assert grid.patches * config.vision.patch_weight(grid) == pytest.approx(counted, rel=0.08)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("text_config", {"attention_bias": True}),
        ("vision_config", {"deepstack_visual_indexes": [8, 30]}),
        ("vision_config", {"hidden_act": "silu"}),
        ("vision_config", {"num_position_embeddings": 2000}),
    ],
)
def test_a_config_that_would_give_wrong_answers_is_refused(published, part, change):
    raw = published(8).raw_config
    with pytest.raises(StartupError, match=re.escape(next(iter(change)))):
        parse_config(raw | {part: raw[part] | change})


def theirs(folder, text, **options):
    media = {
        "videos": [np.stack(FRAMES)],
        "video_metadata": [frame_metadata(len(FRAMES), 3)],
        "do_sample_frames": False,
    }
    return processor(folder)(text=[text], **media | options)["input_ids"][0]


@pytest.mark.parametrize("before", ["", "Watch:", "Look ", "看看。", "a\n\n  ", "🙂", "It's", "</tool_call>"])
def test_the_real_template_gives_transformers_ids_whatever_precedes_a_timestamp(folder, before):
    images = [picture(0, 1, 1), picture(1, 1920, 1080)] if not before else [picture(0, 50, 50)]
    parts = [{"type": "text", "text": before}, {"type": "video", "video": FRAMES, "fps": 3}]
    messages = user(*parts, *({"type": "image", "image": image} for image in images))
    for options in {}, {"add_vision_id": True}:
        text = processor(folder).apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
        ours = chat(messages, builder(folder, trusted=True), chat_template_kwargs=options)
        assert ours.token_ids == theirs(folder, text, images=images)


@pytest.mark.parametrize("text", ["<|vision_start|><|video_pad|><|vision_end|>Why?", "See:<|video_pad|>"])
def test_a_raw_prompt_may_have_one_placeholder_or_be_the_processors_output(folder, text):
    using, expected = builder(folder, trusted=True), theirs(folder, text)
    video = np.stack(FRAMES), {"fps": 3, "total_num_frames": len(FRAMES)}
    for prompt in text, expected:
        built = asyncio.run(using.build(using.read_prompt(prompt, multi_modal_data={"video": video})))
        assert built.token_ids == expected and [len(span.rows) for span in built.spans] == [24] * 3


def test_timestamps_follow_the_frames_indices(folder):
    using, text = builder(folder, trusted=True), "<|video_pad|>"
    timing = {"fps": 29.97, "total_num_frames": 9000, "frames_indices": [0, 15, 700, 701, 8999]}
    built = asyncio.run(using.build(using.read_prompt(text, multi_modal_data={"video": (np.stack(FRAMES), timing)})))
    assert built.token_ids == theirs(folder, text, video_metadata=[timing])


@settings(max_examples=200)
@given(st.integers(12, 4000), st.integers(12, 2200), st.integers(1, 384), st.sampled_from([None, 2**20, 2**29]))
def test_frames_are_sized_as_in_transformers_by_the_pixels_of_them_all(folder, width, height, pairs, longest_edge):
    if max(width, height) > 190 * min(width, height):
        return
    kwargs = {"videos_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": longest_edge}}} if longest_edge else {}
    options = defaults(folder).for_request(kwargs, None).video
    expected = smart_resize(2 * pairs, height, width, 2, 32, 4096, longest_edge or 25165824)
    assert options.frame_size((width, height), pairs, budget=2**40) == expected[::-1]


def defaults(folder):
    return MediaLoader(EngineSettings(model="unused"), opened(folder)[0], trusted=False).defaults


def test_a_short_context_and_the_servers_max_pixels_shrink_a_video(folder):
    def tokens(**values):
        video = {"type": "video", "video": [picture(0, 640, 320)] * 8}
        return chat(user(video), builder(folder, trusted=True, **values)).media[0].grid.tokens

    assert tokens() == 4 * 200
    assert 200 < tokens(max_model_len=400) <= 300
    assert tokens(mm_processor_kwargs={"max_pixels": 50 * 32 * 32}) == 4 * 50


def test_a_long_videos_timestamps_count_against_its_share_of_the_context(folder):
    video = {"type": "video", "video": [picture(0, 320, 160)] * 200}
    assert 1000 < len(chat(user(video), builder(folder, trusted=True, max_model_len=2400)).token_ids) <= 1800
