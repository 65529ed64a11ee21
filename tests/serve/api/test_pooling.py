"""The routes for embeddings and scores, through the `openai` and `cohere` packages."""

import base64

import cohere
import httpx
import numpy as np
import pytest

from testbed.standins import data_url, picture
from testbed.standins.pooling import PoolingOracle
from tests.engine.inputs.media.files import saved
from tests.serve.servers import HELLO, serving, start_engine, validate
from vl_serve.api.pooling import shapes

TEXTS = ["Hello, world!", "The capital of France is Paris.", "the quick brown fox"]
PICTURE = picture(1, 128, 96)
IMAGE_PART = {"type": "image_url", "image_url": {"url": data_url(PICTURE)}}
EMBEDDINGS = "/v1/embeddings"


def served(folder):
    with (
        start_engine(folder) as engine,
        serving(engine, folder, ["secret"], served_model_name="model") as api,
        httpx.Client(trust_env=False) as http,
    ):
        api.cohere = cohere.ClientV2("secret", base_url=api.url, httpx_client=http)
        api.cohere_v1 = cohere.Client("secret", base_url=api.url, httpx_client=http)
        api.oracle = PoolingOracle(folder)
        yield api


@pytest.fixture(scope="module")
def embedder(embedding_checkpoint):
    yield from served(embedding_checkpoint)


@pytest.fixture(scope="module")
def reranker(reranker_checkpoint):
    yield from served(reranker_checkpoint)


def post(api, path, shape, **body):
    response = api.post(path, json=body)
    assert response.status_code == 200, response.text
    validate(response.json(), shape)
    return response.json()


def embedded(api, **body):
    return [each["embedding"] for each in post(api, EMBEDDINGS, shapes.EmbeddingList, **body)["data"]]


def assert_close(ours, expected):
    assert np.shape(ours) == np.shape(expected) and np.abs(np.subtract(ours, expected)).max() < 1e-4


def test_openais_client_gets_vectors_as_base64_and_as_floats(embedder):
    ids, vectors = zip(*(embedder.oracle.embed({"text": text}) for text in TEXTS), strict=True)
    packed = embedder.openai.embeddings.create(model="model", input=TEXTS)
    plain = embedder.openai.embeddings.create(model="model", input=TEXTS, encoding_format="float")
    assert_close([each.embedding for each in packed.data], vectors)
    assert_close([each.embedding for each in plain.data], vectors)
    assert packed.usage.prompt_tokens == packed.usage.total_tokens == sum(map(len, ids))
    (short,) = embedder.openai.embeddings.create(model="model", input=ids[0], dimensions=8).data
    assert_close(short.embedding, vectors[0][:8] / np.linalg.norm(vectors[0][:8]))


def test_every_form_of_an_image_gives_qwens_vector(embedder):
    _, expected = embedder.oracle.embed({"image": PICTURE})
    url = IMAGE_PART["image_url"]["url"]
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Represent the user's input."}]},
        {"role": "user", "content": [IMAGE_PART, {"type": "text", "text": ""}]},
        {"role": "assistant", "content": [{"type": "text", "text": ""}]},
    ]
    found = [
        *embedded(embedder, messages=messages, continue_final_message=True, add_special_tokens=True),  # as vLLM's docs
        *embedded(embedder, messages=[messages[1:2], messages[:2]]),
        *embedded(embedder, input=[{"image": url}, {"image": url.partition(",")[2]}, {"content": [IMAGE_PART]}]),
        *embedder.cohere.embed(model="model", images=[url], input_type="image").embeddings.float_,
    ]
    assert_close(found, [expected] * 7)


def test_each_page_of_a_pdf_has_its_own_vector(embedder):
    pdf = saved(picture(1, 96, 64), "PDF", save_all=True, append_images=[picture(2, 96, 64)])
    url = f"data:application/pdf;base64,{base64.b64encode(pdf).decode()}"
    first, second, both = embedded(
        embedder, input=[{"file": url, "pages": 1}, {"file": url, "pages": 2}, {"file": url}]
    )
    assert max(np.dot(first, second), np.dot(first, both)) < 0.9999


def test_coheres_client_embeds_in_its_types(embedder):
    vectors = np.array([embedder.oracle.embed({"text": text})[1] for text in TEXTS])
    kinds = ["float", "ubinary"]
    found = embedder.cohere.embed(model="model", texts=TEXTS, input_type="search_document", embedding_types=kinds)
    assert_close(found.embeddings.float_, vectors)
    assert found.embeddings.ubinary == np.packbits(vectors >= 0, axis=1).tolist()


def test_coheres_clients_rerank(reranker):
    scores = [reranker.oracle.score({"text": "Paris"}, {"text": text})[1] for text in TEXTS]
    best = np.argsort(scores)[::-1].tolist()
    ranked = reranker.cohere.rerank(model="model", query="Paris", documents=TEXTS, top_n=2).results
    assert [each.index for each in ranked] == best[:2]
    assert_close([each.relevance_score for each in ranked], [scores[index] for index in best[:2]])
    documents = [{"text": text, "id": "7"} for text in TEXTS]
    ranked = reranker.cohere_v1.rerank(model="model", query="Paris", documents=documents, return_documents=True).results
    assert [each.document.text for each in ranked] == [TEXTS[index] for index in best]


def test_an_image_query_with_an_instruction_on_every_route(reranker):
    scores = [reranker.oracle.score({"image": PICTURE}, {"text": text}, "Find it")[1] for text in TEXTS]
    query = {"content": [IMAGE_PART]}
    ranked = post(reranker, "/rerank", shapes.RerankResponse, query=query, documents=TEXTS, instruction="Find it")
    assert_close([each["relevance_score"] for each in ranked["results"]], sorted(scores, reverse=True))
    assert ranked["usage"]["prompt_tokens_details"]["cached_tokens"] > ranked["usage"]["prompt_tokens"] / 2
    for body in {"queries": query, "documents": TEXTS}, {"text_1": [query] * 3, "text_2": TEXTS}:
        found = post(reranker, "/score", shapes.ScoreList, **body, chat_template_kwargs={"instruction": "Find it"})
        assert_close([each["score"] for each in found["data"]], scores)


def test_an_embedding_model_scores_by_the_cosine(embedder):
    query, *documents = embedded(embedder, input=["Paris", *TEXTS])
    found = post(embedder, "/v1/score", shapes.ScoreList, queries="Paris", documents=TEXTS)
    assert_close([each["score"] for each in found["data"]], np.dot(documents, query))


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", 7]}, "input[1]"),
        ({"input": ["a", {}]}, "input[1]"),
        ({"input": [["a", {"type": "audio"}]]}, "input[0].content[1].type"),
        ({"input": ["a", {"image": "data:image/png;base64,AAAA"}]}, "input[1].image"),
        ({"input": {"image": "/etc/hostname.png"}}, "input.image"),
        ({"input": {"text": "a", "image_url": data_url(PICTURE)}}, "input.image_url"),
        ({"input": ["a", "long " * 5000]}, "input[1]"),
        ({"input": [10**9]}, "input"),
        ({"input": ["a"] * 1025}, "input"),
        ({"input": "a", "dimensions": 97}, "dimensions"),
        ({"input": "a", "dimension": 8}, "dimension"),
        ({"input": "a", "output_dimension": 8}, "output_dimension"),
        ({"input": "a", "embedding_type": "binary"}, "embedding_type"),
        ({"input": "a", "late_chunking": True}, "late_chunking"),
        ({"input": "a", "modality": "image"}, "modality"),
        ({"messages": ["a"]}, "messages"),
        ({"messages": HELLO, "input": "a"}, "input"),
    ],
)
def test_a_bad_request_names_its_field(embedder, body, param):
    assert embedder.refusal(body, EMBEDDINGS)["param"] == param


def test_fields_that_change_nothing_are_accepted(embedder):
    (expected,) = embedded(embedder, messages=HELLO)
    extra = {"messages": HELLO, "late_chunking": False, "output_dtype": "float"}
    assert_close(
        embedder.openai.embeddings.create(model="model", input=[], extra_body=extra).data[0].embedding, expected
    )


def test_a_reranker_cuts_on_request_and_names_its_own_fields(reranker):
    ranked = post(reranker, "/rerank", shapes.RerankResponse, query="a", documents=["long " * 5000], truncate=True)
    assert 4090 < ranked["usage"]["prompt_tokens"] <= 4096
    assert "query and documents" in reranker.refusal({"query": "a", "texts": ["b"]}, "/rerank")["message"]


def test_a_route_that_the_model_is_not_for_says_what_it_is(embedder, reranker):
    assert "/v1/embeddings" in embedder.refusal({"messages": HELLO})["message"]
    assert "reranker" in reranker.refusal({"input": "a"}, EMBEDDINGS)["message"]


def test_requests_need_a_key_and_are_counted(embedder):
    def tokens():
        lines = embedder.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vl_key_prompt_tokens_total"))

    assert embedder.post(EMBEDDINGS, json={"input": "a"}, headers={"Authorization": "Bearer no"}).status_code == 401
    before, usage = tokens(), post(embedder, EMBEDDINGS, shapes.EmbeddingList, input=TEXTS)["usage"]
    assert tokens() - before == usage["prompt_tokens"]
