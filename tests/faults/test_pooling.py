"""Embeddings and reranking through the proxy, on published models."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from tests.support.encoders import E5, MINILM, RERANKER
from tests.support.faults import FAULT_INJECTION, slow_steps
from tests.support.fleet import ready_replicas
from tests.support.metrics import idle_scrape, scrape
from tests.support.server import start_server, wait_for
from tests.support.streams import sdk

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.5 million inhabitants.",
    "",
    "Ünïcödé 東京 🙂",
    "Bread needs flour. " * 40,
    "Berlin has museums.",
]


@pytest.fixture(scope="module")
def served():
    models = [{"model": MINILM, "served_model_name": "embedder"}, {"model": RERANKER, "served_model_name": "reranker"}]
    with start_server(models, FAULT_INJECTION) as server:
        wait_for(lambda: ready_replicas(server, "embedder") and ready_replicas(server, "reranker"), 120)
        yield server


@cache
def client(server):
    return sdk(server)


def embed(server, texts, model="embedder", **fields):
    return np.array(
        [each.embedding for each in client(server).embeddings.create(model=model, input=texts, **fields).data]
    )


def post(server, path, **body):
    return server.http.post(path, json=body)


@torch.no_grad()
def mean_pooled(texts):
    inputs = transformers.AutoTokenizer.from_pretrained(MINILM)(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(MINILM)(**inputs).last_hidden_state
    return torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1)).numpy()


def test_embeddings_are_transformers_in_every_form(served):
    expected, before = mean_pooled(TEXTS), idle_scrape(served)
    np.testing.assert_allclose(embed(served, TEXTS), expected, atol=1e-4)  # the SDK asks for base64
    np.testing.assert_allclose(embed(served, TEXTS[0], encoding_format="float"), expected[:1], atol=1e-4)
    ids = post(served, "/tokenize", model="embedder", prompt=TEXTS[0]).json()["tokens"]
    np.testing.assert_allclose(embed(served, [ids, ids]), expected[[0, 0]], atol=1e-4)
    short = expected[:1, :32] / np.linalg.norm(expected[0, :32])
    np.testing.assert_allclose(embed(served, ids, dimensions=32), short, atol=1e-4)
    long = ["one two three " * 50_000]
    np.testing.assert_allclose(
        embed(served, long, extra_body={"truncate_prompt_tokens": -1}), mean_pooled(long), atol=1e-4
    )
    usage = post(served, "/v1/embeddings", model="embedder", input=TEXTS[:1] * 3).json()["usage"]
    assert usage == {"prompt_tokens": 3 * len(ids), "total_tokens": 3 * len(ids)}
    wait_for(lambda: scrape(served)("request_success_total") == before("request_success_total") + 6)


def test_scores_are_transformers_and_reranking_sorts_by_them(served):
    texts = [*TEXTS, "Berlin is large. " * 400]
    inputs = transformers.AutoTokenizer.from_pretrained(RERANKER)(
        [QUERY] * 6, texts, padding=True, truncation=True, return_tensors="pt"
    )
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)(**inputs).logits[:, 0].detach()
    fields = {"model": "reranker", "truncate_prompt_tokens": -1}
    for activation, wanted in (False, expected), (True, expected.sigmoid()):
        scores = post(served, "/v1/score", text_1=QUERY, text_2=texts, use_activation=activation, **fields).json()[
            "data"
        ]
        assert [each["score"] for each in scores] == pytest.approx(wanted.tolist(), abs=1e-3)
    results = post(served, "/v1/rerank", query=QUERY, documents=texts, top_n=2, **fields).json()["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [
        (at, texts[at]) for at in expected.topk(2).indices
    ]
    pair = {"queries": "!" * 1900, "documents": "?" * 1900, "truncate_prompt_tokens": 5}
    assert post(served, "/v1/score", model="reranker", **pair).json()["usage"]["prompt_tokens"] == 5
    cosines = post(served, "/score", model="embedder", queries=QUERY, documents=TEXTS).json()["data"]
    assert [each["score"] for each in cosines] == pytest.approx(mean_pooled(TEXTS) @ mean_pooled([QUERY])[0], abs=1e-4)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": "a"}, "cannot generate. Use /v1/embeddings"),
        ("/v1/chat/completions", {"model": "reranker", "messages": [{"role": "user", "content": "a"}]}, "/v1/rerank"),
        ("/v1/embeddings", {"model": "reranker", "input": "a"}, "cannot embed"),
        ("/v1/embeddings", {}, "`input` is required"),
        ("/v1/embeddings", {"input": []}, "1 to 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "1 to 2048"),
        ("/v1/embeddings", {"input": ["a", []]}, "This concerns input[1]"),
        ("/v1/embeddings", {"input": ["a", 1]}, "must be a text"),
        ("/v1/embeddings", {"input": {"a": 1}}, "must be a text"),
        ("/v1/embeddings", {"input": [[1.5]]}, "`input`"),
        ("/v1/embeddings", {"input": [40000]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a " * 300}, "maximum context length is 256"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "`dimensions`"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "not supported"),
        ("/v1/rerank", {"query": "a", "documents": []}, "`documents` needs"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "one for each"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_cause(served, path, body, words):
    reply = post(served, path, **{"model": "embedder"} | body)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text


def test_64_requests_survive_a_killed_worker(served):
    rng = random.Random(0)
    batches = [[f"{number} " * rng.randrange(1, 40) for _ in range(6)] for number in range(64)]
    expected = embed(served, [text for batch in batches for text in batch])
    with ThreadPoolExecutor(64) as pool:
        with slow_steps(served):
            found = pool.map(lambda batch: embed(served, batch), batches)
            wait_for(lambda: scrape(served)("num_requests_waiting") > 64, what="a queue")
            (replica,) = ready_replicas(served, "embedder").values()
            os.kill(replica["workers"][0]["pid"], signal.SIGKILL)
        np.testing.assert_array_equal(np.concatenate(list(found)), expected)
    assert idle_scrape(served)("requests_resumed_total") > 0


@pytest.mark.exhaustive
def test_all_three_models_match_sentence_transformers(served):
    library = pytest.importorskip("sentence_transformers")
    np.testing.assert_allclose(embed(served, TEXTS), library.SentenceTransformer(MINILM).encode(TEXTS), atol=1e-4)
    scores = [
        each["score"] for each in post(served, "/v1/score", model="reranker", text_1=QUERY, text_2=TEXTS).json()["data"]
    ]
    assert scores == pytest.approx(library.CrossEncoder(RERANKER).predict([(QUERY, each) for each in TEXTS]), abs=1e-3)
    with start_server([{"model": E5}]) as server:
        np.testing.assert_allclose(embed(server, TEXTS, E5), library.SentenceTransformer(E5).encode(TEXTS), atol=1e-4)
