"""Adapters that PEFT wrote give the answers of transformers with PEFT, side by side in one engine."""

import dataclasses
import itertools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed.harness import Harness, assert_matches, greedy, user
from testbed.standins import Oracle
from testbed.standins.adapters import DECODER, adapted
from testbed.standins.quantized import as_the_tool_dequantizes, quantized
from testbed.stores import files_in
from tests.engine.worker.two_ranks import two_ranks
from vl_engine import LLM, LoRARequest, RequestError, StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.lora.store import AdapterStore

SLOTS = {"enable_lora": True, "max_lora_rank": 20}
PARAMS = greedy(4, ignore_eos=True)


def answer_together(harness, question, trained):
    answers = [harness.submit(harness.prompt(question, each.adapter), PARAMS)[0] for each in trained.values()]
    harness.finish()
    for answer, each in zip(answers, trained.values(), strict=True):
        assert_matches(answer, each.reference)
    return answers


def changed(source, target, config=(), rename=lambda name: name, tensors=()):
    """A copy of an adapter's folder, with other keys in its config or other tensors."""
    shutil.copytree(source, target)
    raw = json.loads((target / "adapter_config.json").read_text())
    (target / "adapter_config.json").write_text(json.dumps(raw | dict(config)))
    stored = {rename(name): each for name, each in load_file(source / "adapter_model.safetensors").items()}
    kept = {name: each for name, each in (stored | dict(tensors)).items() if each is not None}
    save_file(kept, target / "adapter_model.safetensors")
    return target


def test_every_adapter_moves_the_answer(trained):
    for one, other in itertools.combinations(trained.values(), 2):
        assert (one.reference.logprobs[0] - other.reference.logprobs[0]).abs().max() > 0.05


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_loras": 1, "max_cpu_loras": 1},
        {"async_scheduling": True, "max_num_batched_tokens": 16, "max_num_batched_patches": 32, "max_loras": 2},
        {"pages": 9},
    ],
    ids=["one batch", "one slot", "chunked and overlapped", "few pages"],
)
def test_adapters_and_the_base_match_peft_cached_and_not(tiny_checkpoint, trained, question, settings):
    harness = Harness(tiny_checkpoint, max_model_len=128, **SLOTS, **settings)
    first = answer_together(harness, question, trained)
    assert not any(answer.report.cached_tokens for answer in first)
    again = answer_together(harness, question, trained)
    if not settings:
        assert all(answer.report.cached_tokens for answer in again)
        assert harness.core.counters.encoded_media == 4  # the decoder's adapter shares the base's embedding
        assert harness.core.stats().adapters == {each.adapter.digest for each in trained.values() if each.adapter}


def test_different_adapters_share_a_step(tiny_checkpoint, trained, question):
    harness = Harness(tiny_checkpoint, **SLOTS)
    answer_together(harness, question, trained)
    before = harness.core.counters.steps
    answer_together(harness, question, trained)
    assert harness.core.counters.steps - before <= PARAMS.max_tokens


@pytest.mark.parametrize("mode", ["data", "weights"])
def test_two_ranks_match_peft(tiny_checkpoint, trained, question, tmp_path, mode):
    settings = {"tensor_parallel_size": 2, "mm_encoder_tp_mode": mode, "max_loras": 3, **SLOTS}
    with two_ranks(tiny_checkpoint, str(tmp_path / "store"), mode, **settings) as (harness, _):
        answer_together(harness, question, trained)
        answer_together(harness, question, trained)


def test_unchanged_tables_beside_an_adapter_change_nothing(base_oracle, adapter_store, tmp_path):
    for saved in False, True:
        adapted(base_oracle, tmp_path / str(saved), target_modules=["q_proj"], save_embedding_layers=saved)
    without, beside = (adapter_store.add("mine", str(tmp_path / str(saved))) for saved in (False, True))
    assert beside.digest == without.digest


def test_prompt_logprobs_take_the_adapters_head(tiny_checkpoint, base_oracle, adapter_store, tmp_path):
    oracle = adapted(base_oracle, tmp_path, target_modules=["lm_head", "o_proj"])
    harness, messages = Harness(tiny_checkpoint, **SLOTS), [user("Tell me about the harbour.")]
    prompt = harness.prompt(messages, adapter_store.add("head", str(tmp_path)))
    (answer,) = harness.submit(prompt, greedy(1, prompt_logprobs=0))
    harness.finish()
    expected = oracle.prompt_logprobs(messages).gather(1, torch.tensor(prompt.token_ids[1:])[:, None])[:, 0]
    assert (torch.tensor([each.chosen for each in list(answer.prompt_logprobs)[1:]]) - expected).abs().max() < 1e-3


def test_an_unreadable_adapter_fails_only_its_own_request(tiny_checkpoint, trained, question):
    harness = Harness(tiny_checkpoint, **SLOTS)
    lost = dataclasses.replace(trained["decoder"].adapter, file="/nowhere")
    (failed,) = harness.submit(harness.prompt(question, lost), PARAMS)
    answer_together(harness, question, trained)
    assert "'decoder' could not be read" in str(failed.error)


def test_identity_is_content_whatever_the_names_or_the_file_format(trained, adapter_store, tmp_path):
    source, known = trained["all linear"].folder, trained["all linear"].adapter

    def old_name(name):
        return name.replace("model.language_model.", "model.").replace("model.model.visual.", "model.visual.")

    old = changed(source, tmp_path / "old", {"unsloth_load_in_4bit": True}, old_name)
    pickled = changed(source, tmp_path / "pickled", rename=lambda name: name.replace(".weight", ".default.weight"))
    torch.save(load_file(pickled / "adapter_model.safetensors", backend="pread"), pickled / "adapter_model.bin")
    (pickled / "adapter_model.safetensors").unlink()
    config = pickled / "adapter_config.json"
    config.write_text(config.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert [adapter_store.add("x", str(each)).digest for each in (old, pickled)] == [known.digest] * 2
    rescaled = adapter_store.add(known.name, str(changed(source, tmp_path / "rescaled", {"lora_alpha": 7})))
    assert rescaled.digest != known.digest and rescaled.vision_digest != known.vision_digest


def test_an_adapter_comes_from_s3(trained, adapter_store, bucket):
    bucket.objects |= files_in(trained["decoder"].folder, "mine/")
    assert adapter_store.add("x", "s3://models/mine").digest == trained["decoder"].adapter.digest
    assert Checkpoint("s3://models/mine").adapter.fetch().joinpath("adapter_model.safetensors").is_file()


def test_a_merger_in_a_side_file_is_not_skipped(trained, adapter_store, tmp_path):
    source = trained["trained merger"]
    merger = {n: t for n, t in load_file(source.folder / "adapter_model.safetensors").items() if "merger" in n}
    folder = changed(source.folder, tmp_path / "split", tensors=dict.fromkeys(merger))
    save_file(
        {name.removeprefix("base_model.model."): each for name, each in merger.items()}, folder / "vit.safetensors"
    )
    assert adapter_store.add("x", str(folder)).digest == source.adapter.digest


Q = "base_model.model.model.language_model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": {"base_model_name_or_path": "Qwen/Qwen2-VL-7B", "auto_mapping": None}}, "model, Qwen/Qwen2-VL-7B"),
        ({"tensors": {f"{Q}.lora_A.weight": torch.zeros(8, 7)}}, r"q_proj.lora_A of shape \(8, 7\).*another base"),
        ({"tensors": {f"{Q.replace('.0.', '.90.')}.lora_A.weight": torch.zeros(1)}}, "layers.90.*no place"),
        ({"tensors": {f"{Q}.ia3_l": torch.zeros(1)}}, "q_proj.ia3_l, which is of no kind"),
        ({"tensors": {f"{Q}.lora_B.weight": None}}, "lacks .*q_proj.lora_B"),
        ({"tensors": {f"{Q}.lora_B.weight": torch.tensor([torch.nan])}}, "not finite"),
        ({"config": {"base_model_name_or_path": "Qwen/Qwen2.5-7B-Instruct", "auto_mapping": None}}, "another base"),
        ({"config": {"modules_to_save": ["model.visual.merger"]}}, "none of its files has visual.merger"),
        ({"config": {"use_dora": True}}, "no lora_magnitude_vector"),
        ({"config": {"r": 4}}, "the adapter's rank"),
        ({"config": {"r": "8"}}, "positive numbers as r"),
        ({"config": {"rank_pattern": {"(": 2}}}, "no regular expression"),
        ({"config": {"alora_invocation_tokens": [1]}}, "sets alora_invocation_tokens"),
        ({"config": {"init_lora_weights": "pissa"}}, "init_lora_weights='pissa'"),
        ({"config": {"peft_type": "IA3"}}, "type IA3"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(trained, adapter_store, tmp_path, change, message):
    with pytest.raises(RequestError, match=f"^The adapter 'mine' .*{message}"):
        adapter_store.add("mine", str(changed(trained["decoder"].folder, tmp_path / "changed", **change)))


def test_a_high_rank_and_broken_folders_are_refused(base_oracle, adapter_store, tmp_path):
    adapted(base_oracle, tmp_path, r=21, target_modules=["q_proj"])
    for damage, message in (
        (lambda: None, "rank 21, and max_lora_rank is 20"),
        (lambda: (tmp_path / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 8}'), "the adapter's rank"),
        (lambda: (tmp_path / "adapter_model.safetensors").write_bytes(b"version https"), "cannot be read"),
        ((tmp_path / "adapter_model.safetensors").unlink, "has no adapter_model.safetensors"),
        ((tmp_path / "adapter_config.json").unlink, "has no adapter_config.json"),
    ):
        damage()
        with pytest.raises(RequestError, match=re.escape(message)):
            adapter_store.add("mine", str(tmp_path))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"target_modules": "all-linear", "use_dora": True}, "DoRA"),
        ({"target_modules": ["q_proj", "qkv"], "bias": "all", "lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens", "lm_head", "proj"]}, "adapts model.embed_tokens.weight"),
        ({"target_modules": DECODER, "modules_to_save": ["lm_head", "norm"]}, "replaces lm_head.weight"),
        ({"target_modules": DECODER, "trainable_token_indices": list(range(20, 300))}, "trained tokens"),
    ],
)
def test_what_cannot_share_an_engine_is_merged(base_oracle, adapter_store, question, tmp_path, config, cause):
    reference = adapted(base_oracle, tmp_path, **config).answer(question, 4, ignore_eos=True)
    with pytest.raises(RequestError, match=f"{cause}.*give its folder as the model"):
        adapter_store.add("mine", str(tmp_path))
    assert_matches(Harness(tmp_path).answer(question, PARAMS), reference)


def test_a_merged_adapter_keeps_its_own_processor(base_oracle, trained, question, tmp_path):
    folder = changed(trained["patterns"].folder, tmp_path / "adapter")
    base_oracle.model.config.save_pretrained(folder)  # as some trainers do
    assert_matches(Harness(folder).answer(question, PARAMS), trained["patterns"].reference)
    base_oracle.processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("Hello")
    harness = Harness(folder)
    assert harness.prompt([user("x")]).token_ids == base_oracle.processor.tokenizer.encode("Hello")


def test_a_base_that_cannot_be_opened_is_named(trained, tmp_path):
    folder = changed(trained["decoder"].folder, tmp_path / "adapter", {"base_model_name_or_path": "/gone/base"})
    with pytest.raises(StartupError, match=r"needs the base /gone/base.*--lora-modules NAME="):
        Harness(folder)


def test_llm_takes_an_adapter_for_each_prompt_and_sees_overwritten_files(tiny_checkpoint, trained, question, tmp_path):
    folder = changed(trained["decoder"].folder, tmp_path / "mine")
    requests = [LoRARequest("mine", 1, folder), None, LoRARequest("listed"), LoRARequest("lost", 2, tmp_path / "lost")]
    with LLM(str(tiny_checkpoint), lora_modules=[f"listed={trained['all linear'].folder}"]) as llm:
        *results, error = llm.chat([question] * 4, PARAMS, False, lora_request=requests, return_exceptions=True)
        shutil.copytree(trained["trained merger"].folder, folder, dirs_exist_ok=True)
        results += llm.chat(question, PARAMS, False, lora_request=requests[0])
    assert re.search("'lost' is not at .* no folder", str(error))
    for result, kind in zip(results, ("decoder", None, "all linear", "trained merger"), strict=True):
        reference = trained[kind].reference
        assert result.outputs[0].token_ids == reference.token_ids
        assert result.outputs[0].cumulative_logprob == pytest.approx(reference.logprobs.amax(1).sum().item(), abs=1e-3)


def test_adapters_apply_over_a_quantised_base(question, tmp_path):
    folder, digests = quantized(tmp_path / "base", "gptq-4-act-order")
    oracle = adapted(Oracle(as_the_tool_dequantizes(folder, digests)), tmp_path / "mine", target_modules="all-linear")
    harness = Harness(folder, **SLOTS)
    adapter = AdapterStore(harness.checkpoint, harness.settings, tmp_path).add("mine", str(tmp_path / "mine"))
    (answer,) = harness.submit(harness.prompt(question, adapter), PARAMS)
    harness.finish()
    assert_matches(answer, oracle.answer(question, 4, ignore_eos=True))
