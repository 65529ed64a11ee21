"""`LLM.embed` and `LLM.score`, and `vl-serve verify`, on whole engines."""

import numpy as np
import pytest

from testbed.standins import picture
from testbed.standins.pooling import PoolingOracle
from vl_engine import LLM, PoolingParams, RequestError
from vl_serve.cli import main

pytestmark = pytest.mark.slow

PICTURE = picture(1, 128, 96)


def test_embed_takes_qwens_inputs_and_vllms_prompts(embedding_checkpoint):
    ids, expected = PoolingOracle(embedding_checkpoint).embed({"image": PICTURE})
    prompt = (
        "<|im_start|>system\nRepresent the user's input.<|im_end|>\n<|im_start|>user\n"
        "<|vision_start|><|image_pad|><|vision_end|><|im_end|>\n<|im_start|>assistant\n"
    )
    inputs = [PICTURE, {"image": PICTURE}, {"prompt": prompt, "multi_modal_data": {"image": PICTURE}}, {"image": b"?"}]
    with LLM(str(embedding_checkpoint), runner="pooling") as llm:
        *results, error = llm.embed(iter(inputs), use_tqdm=False, return_exceptions=True)
        (short,) = llm.embed("Hello", pooling_params=PoolingParams(dimensions=8), use_tqdm=False)
        with pytest.raises(RequestError, match="an embedding model"):
            llm.generate("Hello", use_tqdm=False)
    assert [each.prompt_token_ids for each in results] == [ids] * 3
    assert np.abs([each.outputs.embedding for each in results] - expected).max() < 1e-4
    assert isinstance(error, RequestError) and short.outputs.hidden_size == 8


def test_score_keeps_the_order_of_many_documents(reranker_checkpoint):
    oracle, documents = PoolingOracle(reranker_checkpoint), [f"the {number} fox" for number in range(40)]
    with LLM(str(reranker_checkpoint)) as llm:
        results = llm.score({"image": PICTURE}, documents, use_tqdm=False)
        with pytest.raises(RequestError, match=r"^documents\[40\]"):
            llm.score("a", [*documents, 7], use_tqdm=False)
    for index in 0, 31, 39:
        ids, score = oracle.score({"image": PICTURE}, {"text": documents[index]})
        assert results[index].prompt_token_ids == ids and results[index].outputs.score == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(("model", "stage"), [("embedding_checkpoint", "vector"), ("reranker_checkpoint", "score")])
def test_verify_compares_vectors_and_scores(request, capsys, model, stage):
    status, printed = main(["verify", str(request.getfixturevalue(model))]), capsys.readouterr().out
    assert status == 0 and printed.count(f"  {stage:<18}same") == 6, printed
