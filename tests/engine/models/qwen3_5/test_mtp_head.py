"""The decoder and its MTP head as modules, against transformers' model and its `MtpModel`."""

import dataclasses
from functools import partial

import pytest
import torch

from testbed.standins import Oracle
from testbed.standins.qwen3_5 import cached_hybrid, mtp_oracle, rewritten
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import load_model
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.layers.kv_cache import KVCache, KVSpec
from vl_engine.layers.state_cache import StateCache
from vl_kernels import PagedBatch, select_kernels
from vl_kernels.selection.delta_cases import Run, state_batch

CPU = torch.device("cpu")
LENGTH = 30


def load(folder, **settings):
    checkpoint = Checkpoint.from_settings(EngineSettings(model=str(folder), **settings))
    return load_model(checkpoint, HostDeviceCopier(CPU), torch.float32, partial(select_kernels, CPU)).decoder


def chunk(caches, token_ids, start):
    end, (kv_cache, state_cache) = start + len(token_ids), caches
    table, bounds = torch.arange(4, dtype=torch.int32)[None], torch.tensor([0, end - start])
    return ForwardBatch(
        input_ids=token_ids,
        positions=torch.arange(start, end)[:, None].repeat(1, 3),
        kv_slots=torch.arange(start, end),
        kv_cache=kv_cache,
        attention=PagedBatch(table, torch.tensor([end]), bounds, 0, end - start, ((end - start, end),)),
        state_cache=state_cache,
        states=state_batch([], [Run(end - start, 0 if start else -1, 0)]),
    )


@pytest.mark.parametrize("experts", [False, True], ids=["dense", "experts"])
@torch.inference_mode()
def test_the_head_equals_that_of_transformers_over_a_prompt_and_on_its_own_output(experts):
    folder = cached_hybrid(mtp=True, experts=experts)
    decoder, model = load(folder), Oracle(folder).model
    tokens, head = torch.randint(400, (LENGTH + 2,), generator=torch.manual_seed(0)), mtp_oracle(folder, model)
    caches = (
        KVCache(decoder.cache_specs(KVSpec), 4, torch.float32, CPU),
        StateCache(decoder.state_specs, 1, 1, torch.float32, CPU),
    )

    def theirs(hidden):
        positions = torch.arange(1, len(hidden) + 1)[None]
        return head.forward_layer(0, hidden[None], positions, None, input_ids=tokens[None, 1 : len(hidden) + 1])[0]

    hidden = torch.cat([decoder(chunk(caches, tokens[:7], 0)), decoder(chunk(caches, tokens[7:LENGTH], 7))])
    expected = model.model(input_ids=tokens[None, :LENGTH]).last_hidden_state[0]
    torch.testing.assert_close(hidden, expected, atol=1e-4, rtol=0)

    first = decoder.mtp(dataclasses.replace(chunk(caches, tokens[1 : LENGTH + 1], 0), states=None), hidden)
    second = decoder.mtp(chunk(caches, tokens[LENGTH + 1 :], LENGTH), first[-1:])
    expected = theirs(torch.cat([expected, theirs(expected)[-1:]]))
    logprobs = decoder.lm_head(torch.cat([first, second])).log_softmax(1)
    torch.testing.assert_close(logprobs, head.shared_head(expected).log_softmax(1), atol=1e-3, rtol=0)


def test_the_head_is_loaded_only_if_its_tensors_exist_and_drafts_are_on():
    with_head, without = load(cached_hybrid(mtp=True, experts=False)), load(cached_hybrid())
    turned_off = load(cached_hybrid(mtp=True, experts=False), enable_speculation=False)
    assert with_head.mtp and not without.mtp and not turned_off.mtp
    assert [len(each.cache_specs(KVSpec)) for each in (with_head, without, turned_off)] == [3, 2, 2]


def test_half_a_head_is_refused_by_name(tmp_path):
    def without_fc(tensors):
        return {name: each for name, each in tensors.items() if name != "mtp.fc.weight"}

    with pytest.raises(StartupError, match=r"lacks mtp\.fc\.weight"):
        load(rewritten(cached_hybrid(mtp=True, experts=False), tmp_path / "cut", without_fc))
