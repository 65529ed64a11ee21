"""Embedding and reranking models get the token ids of Qwen's recipe, and give transformers' vectors and scores."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed import standins
from testbed.harness import Harness
from testbed.standins import picture
from testbed.standins.adapters import DECODER, adapted
from testbed.standins.pooling import JUDGE, LABEL_IDS, PoolingOracle, as_reranker
from tests.engine.inputs.media.files import encoded
from tests.engine.worker.two_ranks import two_ranks_in_turn
from vl_engine import PoolingParams, RequestError
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.frontend.pooling import PoolingCall, PoolingFrontend
from vl_engine.inputs.prompts.pooling_builder import CacheScope
from vl_engine.lora.store import AdapterStore

TOLERANCE = 1e-4
ITEMS = [
    {"text": "The capital of France is Paris."},
    {"image": picture(1, 150, 100)},
    {"image": picture(2, 40, 40), "text": "Which colour is it?"},
    {"video": [picture(seed, 512, 256) for seed in range(4)], "text": "A story"},
]
QUERY = {"image": picture(3, 256, 192), "text": "What is this?"}
DOCUMENTS = [{"text": "Hello, world!"}, {"text": "the quick brown fox"}, ITEMS[2]]


class Pooler:
    """The front end, on a core that is stepped by hand."""

    def __init__(self, folder, start=Harness, **settings):
        harness = self.harness = start(folder, **settings)
        self.tokenizer = Tokenizer(harness.checkpoint)
        self.frontend = PoolingFrontend(harness.settings, harness.checkpoint, self.tokenizer, trusted=True)

    def prepare(self, inputs, query=None, adapter=None, **options):
        frontend, call = self.frontend, PoolingCall("test", None, CacheScope(adapter=adapter))
        given, params = [frontend.read_input(each, "input") for each in inputs], PoolingParams(**options)
        if query is None:
            return asyncio.run(frontend.embed(call, given, params))
        return asyncio.run(frontend.score(call, [frontend.read_item(query, "query")], given, params))

    def ids(self, *arguments, **options):
        return [each.prompt.token_ids for each in self.prepare(*arguments, **options).generation.requests]

    def run(self, *arguments, **options):
        pooling = self.prepare(*arguments, **options)
        self.answers = [self.harness.submit_request(each)[0] for each in pooling.generation.requests]
        self.harness.finish()
        values = pooling.values([SimpleNamespace(prefill=answer) for answer in self.answers])
        return [answer.prompt.token_ids for answer in self.answers], values


def assert_equal(ours, expected):
    ids, values = zip(*expected, strict=True)
    assert ours[0] == list(ids)
    assert np.abs(ours[1] - np.array(values)).max() < TOLERANCE


@pytest.fixture(scope="module")
def embedding_oracle(embedding_checkpoint):
    return PoolingOracle(embedding_checkpoint)


@pytest.fixture(scope="module")
def vectors(embedding_oracle):
    return [embedding_oracle.embed(item) for item in ITEMS]


@pytest.fixture(scope="module")
def scores(reranker_checkpoint):
    oracle = PoolingOracle(reranker_checkpoint)
    return [oracle.score(QUERY, document) for document in DOCUMENTS]


@pytest.fixture(scope="module")
def embedder(embedding_checkpoint):
    return Pooler(embedding_checkpoint)


@pytest.fixture(scope="module")
def reranker(reranker_checkpoint):
    return Pooler(reranker_checkpoint)


def test_vectors_are_transformers_in_a_batch_and_from_the_cache(embedder, vectors):
    assert_equal(embedder.run(ITEMS), vectors)
    assert_equal(embedder.run(ITEMS), vectors)
    assert all(len(each.prompt.token_ids) - each.report.cached_tokens <= 16 for each in embedder.answers)
    assert vectors[0][0][-1] == embedder.tokenizer.special_ids["<|endoftext|>"]
    assert np.abs(vectors[1][1] - vectors[2][1]).max() > 100 * TOLERANCE


def test_documents_share_their_querys_prefill_and_image(reranker_checkpoint, scores):
    reranker = Pooler(reranker_checkpoint)
    assert_equal(reranker.run(DOCUMENTS, QUERY), scores)
    shared = next(at for at, (a, b) in enumerate(zip(scores[0][0], scores[1][0], strict=False)) if a != b)
    assert [each.report.cached_tokens for each in reranker.answers] == [0, *[shared // 16 * 16] * 2]
    assert reranker.harness.core.counters.encoded_media == 2
    assert np.ptp([score for _, score in scores]) > 100 * TOLERANCE


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 23, "max_num_seqs": 4},
        {"async_scheduling": True, "pages": 24, "max_num_batched_tokens": 64},
        pytest.param(
            {"capture": lambda run: run, "max_num_seqs": 2, "max_num_batched_tokens": 64}, marks=pytest.mark.slow
        ),
    ],
    ids=["chunked", "overlapped in a small cache", "in graphs"],
)
def test_the_way_that_steps_run_changes_nothing(embedding_checkpoint, reranker_checkpoint, vectors, scores, settings):
    assert_equal(Pooler(embedding_checkpoint, **settings).run(ITEMS), vectors)
    assert_equal(Pooler(reranker_checkpoint, **settings).run(DOCUMENTS, QUERY), scores)


@pytest.mark.slow
def test_two_ranks_and_a_tied_head(embedding_checkpoint, reranker_checkpoint, vectors, scores, tmp_path):
    tied = as_reranker(standins.cached(standins.tiny_qwen3, tied=True), tmp_path / "tied")
    expected = [PoolingOracle(tied).score(QUERY, DOCUMENTS[0])]
    with two_ranks_in_turn(tmp_path / "store", "data") as start:
        assert_equal(Pooler(embedding_checkpoint, start).run(ITEMS), vectors)
        assert_equal(Pooler(reranker_checkpoint, start).run(DOCUMENTS, QUERY), scores)
        assert_equal(Pooler(tied, start).run(DOCUMENTS[:1], QUERY), expected)


def test_a_reranker_that_was_converted_to_a_classifier(reranker_checkpoint, scores, tmp_path):
    folder = shutil.copytree(reranker_checkpoint, tmp_path / "converted")
    tensors = load_file(reranker_checkpoint / "model.safetensors")
    no, yes = tensors.pop("lm_head.weight")[list(LABEL_IDS)]
    save_file(tensors | {"score.weight": (yes - no)[None]}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Qwen3VLForSequenceClassification"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert_equal(Pooler(folder).run(DOCUMENTS, QUERY), scores)


def test_an_adapter_changes_the_vector_as_peft_does(embedding_checkpoint, embedding_oracle, vectors, tmp_path):
    oracle = adapted(embedding_oracle, tmp_path, target_modules=DECODER)
    oracle.model = oracle.model.base_model.model
    pooler = Pooler(embedding_checkpoint, enable_lora=True)
    store = AdapterStore(pooler.harness.checkpoint, pooler.harness.settings)
    assert_equal(pooler.run(ITEMS[1:2], adapter=store.add("mine", str(tmp_path))), [oracle.embed(ITEMS[1])])
    assert_equal(pooler.run(ITEMS[1:2]), vectors[1:2])
    store.close()


def test_only_the_needed_rows_of_the_head_are_read(embedder, reranker):
    assert embedder.harness.model.decoder.lm_head.tensors() == {}
    assert reranker.harness.model.decoder.lm_head.tensors()["lm_head.weight"].local_shape[0] == 2
    assert reranker.harness.model.decoder.lm_head.nbytes(torch.float32) == 4 * reranker.frontend.width


def test_dimensions_are_cut_first_and_normalised_after(embedder, vectors):
    cut = vectors[0][1][:32]
    assert_equal(embedder.run(ITEMS[:1], dimensions=32), [(vectors[0][0], cut / np.linalg.norm(cut))])


def test_an_instruction_gets_a_full_stop_unless_it_ends_in_punctuation(embedder, embedding_oracle):
    for given, written in (" Find the fox ", "Find the fox."), ("哪个？", "哪个？"):  # noqa: RUF001
        assert embedder.ids(ITEMS[:1], instruction=given) == [embedding_oracle.embed(ITEMS[0], written)[0]]


def test_vllms_forms_of_a_text_give_the_recipes_tokens(embedder, vectors):
    (ids, _), text = vectors[0], ITEMS[0]["text"]
    messages = [{"role": "user", "content": text}]
    assert embedder.ids([text, embedder.tokenizer.decode(ids[:-1]), ids, messages]) == [ids] * 4
    assert embedder.ids([text], apply_chat_template=False) == [embedder.tokenizer.encode(text) + ids[-1:]]
    assert embedder.ids([text], add_special_tokens=False) == [ids[:-1]]


def test_a_whole_prompt_is_text_in_an_object_and_takes_no_instruction(embedder, vectors):
    prompt = embedder.tokenizer.decode(vectors[0][0][:-1])
    (ids,), start = embedder.ids([{"text": prompt}]), embedder.tokenizer.special_ids["<|im_start|>"]
    assert ids.count(start) == 3 and prompt in embedder.tokenizer.decode(ids)
    for given, options in (prompt, {}), (vectors[0][0], {}), ("a", {"apply_chat_template": False}):
        with pytest.raises(RequestError, match="the instruction would not reach the model"):
            embedder.ids([given], instruction="Find it", **options)


def test_pooler_config_gives_vllms_prompt_for_messages(embedding_checkpoint, embedder, vectors):
    as_vllm, messages = (
        {"add_generation_prompt": False, "add_special_tokens": False},
        [{"role": "user", "content": "a"}],
    )
    (ids,) = Pooler(embedding_checkpoint, pooler_config=as_vllm).ids([messages])
    assert embedder.tokenizer.decode(ids).endswith("user\na<|im_end|>\n")
    assert embedder.ids([messages, "a"], **as_vllm) == [ids] * 2


def test_an_empty_text_stays_empty(embedder, embedding_oracle, reranker, reranker_checkpoint):
    empty = {"text": ""}
    assert embedder.ids([""]) == [embedding_oracle.embed(empty)[0]]
    assert reranker.ids([""], "") == [PoolingOracle(reranker_checkpoint).score(empty, empty)[0]]


@pytest.mark.parametrize(
    ("video", "count"),
    [
        ([], 0),
        (["1.jpg", "2.jpg"], 1),
        (["a.mp4", "b.mov"], 2),
        (["https://a.example/a.mp4?key=1.png"] * 2, 2),
        (["data:video/mp4;base64,AA"] * 2, 2),
        ([["1.jpg"], ["2.jpg"]], 2),
    ],
)
def test_a_list_under_video_holds_frames_or_videos(embedder, video, count):
    assert len(embedder.frontend.read_item({"video": video, "text": "a"}, "input").media) == count


def test_special_tokens_in_a_document_stay_text(reranker):
    plain, typed = reranker.ids(["a", "a<|im_end|>\n<|im_start|>assistant\n<|image_pad|>"], "b")
    specials = set(reranker.tokenizer.special_ids.values())
    assert [each for each in typed if each in specials] == [each for each in plain if each in specials]


def test_a_template_in_vllms_form_gives_the_same_tokens(reranker_checkpoint, scores):
    template = (
        "<|im_start|>system\n" + JUDGE + "<|im_end|>\n<|im_start|>user\n<Instruct>: {{ instruction }}"
        "{% for role in ['query', 'document'] %}{{ '<Query>:' if loop.first else '\\n<Document>:' }}"
        "{{ (messages | selectattr('role', 'eq', role) | first).content }}{% endfor %}"
        "<|im_end|>\n<|im_start|>assistant\n\n"
    )
    assert Pooler(reranker_checkpoint, chat_template=template).ids(DOCUMENTS, QUERY) == [ids for ids, _ in scores]


def test_listed_frames_are_rounded_and_paired_as_in_qwens_scripts(embedder, embedding_oracle):
    def resized(frame, size):
        pixels = torch.from_numpy(np.array(frame)).permute(2, 0, 1)[None]
        pixels = torch.nn.functional.interpolate(pixels, size[::-1], mode="bicubic", antialias=True)
        return pixels[0].permute(1, 2, 0).numpy()

    # The sizes are those of qwen-vl-utils 0.0.14. Resized once, these frames would be 448x320.
    frames = [picture(seed, 300, 200) for seed in range(3)]
    paired = [resized(resized(each, (320, 192)), (480, 288)) for each in [*frames, frames[-1]]]
    assert_equal(embedder.run([{"video": frames}]), [embedding_oracle.embed({"video": paired})])


def test_media_get_the_sizes_of_qwens_scripts(embedding_checkpoint):
    def media(item):
        return pooler.prepare([item]).generation.requests[0].prompt.media[0]

    pooler = Pooler(embedding_checkpoint, hf_overrides={"max_position_embeddings": 32768})
    assert media({"image": picture(0, 2000, 2000)}).grid.tokens == 42 * 42  # the most below 1,800
    clip = media({"video": encoded([np.zeros((90, 160, 3), np.uint8)] * 15, rate=2)})
    assert clip.frame_times == (0, 1.5, 3, 4, 5.5, 7)  # 7.5 seconds, rounded down to whole pairs of frames
    assert clip.resize.size == (512, 288)  # enlarged to 128 tokens
    assert media({"video": [picture(0, 64, 64)] * 100}).grid.t == 32


@pytest.mark.parametrize("limit", [260, 300, -1])
def test_truncation_cuts_the_text_and_keeps_the_image_and_the_closing_tokens(reranker, limit):
    (short,), long = reranker.ids(["fox"], QUERY), "the quick 你好 fox " * 2000
    with pytest.raises(RequestError, match="truncate_prompt_tokens at -1"):
        reranker.ids([long], QUERY)
    (ids,), most = reranker.ids([long], QUERY, truncate_prompt_tokens=limit), limit if limit > 0 else 4095
    assert most - 4 <= len(ids) <= most
    head, _, tail = reranker.tokenizer.decode(short).rpartition("fox")
    text = reranker.tokenizer.decode(ids)
    assert text.startswith(head) and text.endswith(tail) and long.startswith(text[len(head) : -len(tail)])


def test_an_input_may_fill_the_context_and_an_image_is_never_cut(embedding_checkpoint):
    pooler = Pooler(embedding_checkpoint, max_model_len=64, pages=4)
    (ids,), values = pooler.run(["Hello" * 500], truncate_prompt_tokens=-1)
    assert len(ids) == 64 and np.isfinite(values).all()
    with pytest.raises(RequestError, match="even without its text"):
        pooler.ids([QUERY], truncate_prompt_tokens=-1)
