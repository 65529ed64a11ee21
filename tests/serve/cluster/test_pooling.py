"""A reranker on two replicas, behind the router."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from ray import serve

from testbed.clusters import wait_until
from testbed.deployed import NAME, Deployed, paused
from testbed.standins import data_url, picture
from testbed.standins.pooling import PoolingOracle

DOCUMENTS = [f"the {number} fox" for number in range(12)]


@pytest.fixture(scope="module")
def fleet(cluster, reranker_checkpoint):
    fleet = Deployed(cluster, reranker_checkpoint)
    fleet.deploy({"num_replicas": 2})
    fleet.wait_for(2)
    yield fleet
    serve.delete(NAME)


def score(fleet, image):
    body = {"queries": {"image": data_url(image)}, "documents": DOCUMENTS}
    response = httpx.post(f"{fleet.url}/score", json=body, timeout=120, trust_env=False)
    assert response.status_code == 200, response.text
    return [each["score"] for each in response.json()["data"]], response.json()["usage"]


def test_a_querys_documents_find_its_prefix_on_their_replica(fleet):
    _, usage = score(fleet, picture(1, 256, 192))
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.7 * usage["prompt_tokens"]
    assert fleet.metric("vl_key_prompt_tokens_total") == usage["prompt_tokens"]


def test_killing_an_engine_loses_no_score(fleet, reranker_checkpoint):
    image, oracle, replicas = picture(2, 256, 192), PoolingOracle(reranker_checkpoint), fleet.replicas()

    def sequences():
        return {name: replica.report.load.sequences for name, replica in fleet.replicas().items()}

    with ThreadPoolExecutor() as threads:
        with paused([rank for replica in replicas.values() for rank in replica.ranks]):
            asked = threads.submit(score, fleet, image)
            held = wait_until(lambda: (now := sequences()) and sum(now.values()) == len(DOCUMENTS) and now, 30)
            replicas[max(held, key=held.get)].ranks[0].kill()
        scores, _ = asked.result()
    expected = [oracle.score({"image": image}, {"text": text})[1] for text in DOCUMENTS]
    assert scores == pytest.approx(expected, abs=1e-4)
    assert fleet.metric("vl_failovers_total", cause="death") >= 1
