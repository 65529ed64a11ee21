from contextlib import closing
from typing import NamedTuple

import pytest

from testbed.harness import user
from testbed.standins import Oracle, picture
from testbed.standins.adapters import DECODER, adapted
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.lora.store import AdapterStore

KINDS = {
    "decoder": {"target_modules": DECODER},
    "all linear": {"target_modules": "all-linear", "r": 20, "use_rslora": True, "lora_alpha": 6},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "up_proj", "proj", "lm_head"],  # `proj` is the patch convolution too
        "rank_pattern": {"v_proj": 3, r"blocks\.1\.attn\.proj": 5},
        "alpha_pattern": {r"layers\.0\..*q_proj": 40},
        "save_embedding_layers": False,
    },
    "trained merger": {"target_modules": DECODER, "modules_to_save": ["merger"]},
}


class Trained(NamedTuple):
    folder: object
    adapter: object
    reference: object  # the answer to `question`


@pytest.fixture(scope="session")
def question():
    return [user(picture(1, 140, 112), "What is in this picture, and what is it for?")]


@pytest.fixture(scope="session")
def base_oracle(tiny_checkpoint):
    return Oracle(tiny_checkpoint)


@pytest.fixture(scope="session")
def adapter_store(tiny_checkpoint):
    settings = EngineSettings(model=str(tiny_checkpoint), enable_lora=True, max_lora_rank=20)
    with closing(AdapterStore(Checkpoint.from_settings(settings), settings)) as store:
        yield store


@pytest.fixture(scope="session")
def trained(base_oracle, adapter_store, question, tmp_path_factory):
    """By kind, with the base model as None."""

    def train(seed, kind):
        folder = tmp_path_factory.mktemp("adapter")
        oracle = adapted(base_oracle, folder, seed, **KINDS[kind])
        return Trained(folder, adapter_store.add(kind, str(folder)), oracle.answer(question, 4, ignore_eos=True))

    base = Trained(None, None, base_oracle.answer(question, 4, ignore_eos=True))
    return {None: base} | {kind: train(seed, kind) for seed, kind in enumerate(KINDS)}
