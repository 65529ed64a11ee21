"""A model family and a quantisation method, each added from outside with one entry in one table."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import dequantized_tensors
from vl_engine.config.settings import EngineSettings
from vl_engine.layers.quantization import schemes
from vl_engine.layers.quantization.layouts import StoredLayout
from vl_engine.models import registry
from vl_engine.models.decoder import DenseDecoder
from vl_engine.models.qwen2_vl.family import Qwen25VL
from vl_engine.models.qwen2_vl.vision import Qwen2VisionEncoder
from vl_engine.planning.limits import DeviceMemory
from vl_engine.planning.memory import plan_memory
from vl_engine.protocol.prefix import page_hashes
from vl_engine.protocol.request import Span
from vl_kernels import WeightFormat

VIDEO = [{"role": "user", "content": [{"type": "video", "video": [picture(n, 140, 112) for n in range(6)]}, "What?"]}]


def with_config(source, target, **changes):
    folder = shutil.copytree(source, target)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


class TwoOutputEncoder(Qwen2VisionEncoder):
    def merge(self, batch):
        (tokens,) = super().merge(batch)
        return tokens, tokens.flip(1)


class DeepDecoder(DenseDecoder):
    """Adds the encoder's second output after the first layer."""

    def after_layer(self, index, x, batch):
        return x + batch.media.select(1, torch.zeros_like(x)) if batch.media and index == 0 else x


class StampedFamily(Qwen25VL):
    """Puts a stamp of text before each frame pair of a video, so that a video has several spans."""

    @classmethod
    def parse_config(cls, raw):
        config = super().parse_config(raw)
        return dataclasses.replace(config, family="stamped", vision=dataclasses.replace(config.vision, outputs=2))

    def expand_placeholders(self, token_ids, media, tokenizer):
        (video,), at = media, token_ids.index(self.config.video_token_id)
        expanded, spans, size = token_ids[:at], [], video.grid.tokens // video.grid.t
        for pair in range(video.grid.t):
            expanded += tokenizer.encode_plain(f"<{pair} seconds>")
            spans.append(Span(len(expanded), video, range(pair * size, (pair + 1) * size)))
            expanded += [token_ids[at]] * size
        return expanded + token_ids[at + 1 :], tuple(spans)

    def positions(self, prompt):
        return np.arange(len(prompt.token_ids))[:, None].repeat(3, axis=1), 0

    def build_vision_encoder(self, context):
        return TwoOutputEncoder(context, self.config)

    def build_decoder(self, context):
        return DeepDecoder(context, self.config)


@pytest.fixture
def stamped(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "stamped", StampedFamily)
    return with_config(tiny_checkpoint, tmp_path / "stamped", model_type="stamped")


def test_an_item_with_several_spans_and_outputs_reaches_its_own_tokens(stamped):
    harness, batches = Harness(stamped), []
    decoder = harness.model.decoder
    first = decoder.layers[0]
    decoder.layers[0] = lambda *arguments: batches.append(arguments[-1]) or first(*arguments)
    prompt = harness.prompt(VIDEO)
    answer = harness.answer(prompt)
    embedding = torch.cat(list(harness.worker.encoder_runner.embeddings.values()))
    placed = torch.cat([batch.media.values[batch.media.mask[:, 0]] for batch in batches if batch.media])
    assert (len(prompt.spans), len(prompt.media), answer.report.cached_media) == (3, 1, (False,))
    assert embedding.shape == (60, 2, 128) and torch.equal(placed, embedding)
    assert harness.limits.embedding_token_bytes == embedding[0].nbytes


@pytest.mark.parametrize("capture", [None, lambda run: run], ids=["eager", "padded as in graphs"])
def test_it_gives_the_same_answer_in_chunks_and_from_a_prefix_that_ends_inside_it(stamped, capture):
    whole = Harness(stamped).answer(VIDEO)
    harness = Harness(stamped, capture=capture, max_num_batched_tokens=24, mm_embedding_cache_bytes=0)
    chunked = harness.answer(VIDEO)
    inside = (whole.prompt.spans[1].start + 15) // 16
    harness.pool.unpublish(harness.pool.match(page_hashes(whole.prompt))[inside:])
    cached = harness.answer(VIDEO)
    assert whole.prompt.spans[1].start <= cached.report.cached_tokens < whole.prompt.spans[1].end
    for answer in chunked, cached:
        assert answer.token_ids == whole.token_ids
        assert [each.chosen for each in answer.logprobs] == pytest.approx([e.chosen for e in whole.logprobs], abs=1e-4)


class Int8Layout(StoredLayout):
    """Unsigned bytes about 128, with a scale for each output."""

    codes_name, scales_name = "qweight", "scale"

    def specs(self):
        return {"qweight": self.codes_spec(torch.uint8, (1, 1)), "scale": self.scales_spec(self.outputs, 1)}

    def read_parts(self, read):
        return read("qweight"), read("scale"), torch.full((self.outputs, 1), 128, dtype=torch.uint8)


def test_loading_names_plan_and_dummy_weights_all_follow_the_quantisation_method(
    tiny_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setitem(
        schemes.METHODS, "int8", lambda _: [schemes.Scheme(f"{__name__}:Int8Layout", WeightFormat("int8"))]
    )
    packed = with_config(tiny_checkpoint, tmp_path / "packed", quantization_config={"quant_method": "int8"})
    rounded = shutil.copytree(tiny_checkpoint, tmp_path / "rounded")
    dense = {name: tensor.clone() for name, tensor in load_file(rounded / "model.safetensors").items()}
    tensors = dense.copy()
    for name in [name for name, each in dense.items() if each.ndim == 2 and "embed" not in name and "head" not in name]:
        scale, module = dense[name].abs().amax(1, keepdim=True) / 127, name.removesuffix("weight")
        tensors |= {f"{module}qweight": (tensors.pop(name) / scale + 128).round().byte(), f"{module}scale": scale}
        dense[name] = (tensors[f"{module}qweight"] - 128.0) * scale
    save_file(tensors, packed / "model.safetensors")
    save_file(dense, rounded / "model.safetensors")

    messages = [user(picture(1), "What is this?")]
    read = dequantized_tensors(Checkpoint(str(packed)), lambda _: torch.float32)
    assert read.keys() == dense.keys() and all(torch.equal(read[name], dense[name]) for name in dense)
    ours, plain = Harness(packed).answer(messages), Harness(rounded).answer(messages)
    assert ours.token_ids == plain.token_ids  # a packed product scales each sum and not each weight, so it rounds anew
    assert [each.chosen for each in ours.logprobs] == pytest.approx([each.chosen for each in plain.logprobs], abs=1e-5)
    settings, gpu = EngineSettings(model="unused", dtype="float32"), DeviceMemory(True, 2**33, 2**33)
    small, large = (plan_memory(Checkpoint(str(folder)), settings, gpu).weights for folder in (packed, rounded))
    layers = sum(each.nbytes for name, each in dense.items() if each.ndim == 2 and ".layers." in name)
    assert 0.65 * layers < large - small < 0.75 * layers  # three quarters, less the padding to tiles
    assert len(Harness(packed, load_format="dummy").answer(messages, greedy(2)).token_ids) == 2
