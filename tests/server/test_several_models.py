"""A model that writes, two encoders and a reranker, in one process."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
from support.encoders import converted, write_bert_folder
from support.models import SMOLLM
from support.serving import Served

from refengine import Embedder, Model

ROOT = Path(__file__).parents[2]
TEXTS = ["one", "two words", "and three more"]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return converted(write_bert_folder(tmp_path_factory.mktemp("reranker"), n_labels=1))


@pytest.fixture(scope="module")
def served(talking_model, encoder, reranker, tmp_path_factory):
    other = converted(write_bert_folder(tmp_path_factory.mktemp("other")), "q8_0")
    names = "-a", "writer", "-a", "exact", "-a", "ranker", "-a", "rounded"
    with Served(talking_model, encoder, reranker, other, *names, "-t", 3) as served:
        yield served


def vectors(served, model, **options):
    reply = served.client.embeddings.create(model=model, input=TEXTS, **options)
    assert reply.model == model
    return np.float32([each.embedding for each in reply.data])


def test_a_name_picks_where_there_is_a_choice(served, encoder):
    assert [m.id for m in served.client.models.list()] == ["writer", "exact", "ranker", "rounded"]
    assert np.array_equal(vectors(served, "exact"), Embedder(Model.load(encoder)).embed(TEXTS))
    assert not np.array_equal(vectors(served, "exact"), vectors(served, "rounded"))
    for name in "writer", "text-embedding-3-small":
        with pytest.raises(openai.NotFoundError, match="exact or rounded"):
            vectors(served, name)
    assert served.post("/v1/completions", prompt="a", max_tokens=1, model="?")["model"] == "writer"
    ids = [served.post("/tokenize", content="a", model=name) for name in ("writer", "exact")]
    assert ids[0] != ids[1]


def test_all_compute_on_one_pool_of_threads(served, talking_model):
    def n_threads(served):
        served.post("/completion", prompt="a", n_predict=1)
        tasks = Path(f"/proc/{served.process.pid}/task")
        return min(len(list(tasks.iterdir())) for _ in range(2000))  # a request's may linger

    vectors(served, "exact"), vectors(served, "rounded")
    with Served(talking_model, "-t", 3) as alone:
        assert n_threads(served) == n_threads(alone)
        with pytest.raises(openai.BadRequestError, match="no model here embeds"):
            vectors(alone, "all-MiniLM-L6-v2")


def test_dimensions_cuts_and_normalizes(served):
    cut = vectors(served, "exact")[:, :5]
    expected = cut / np.linalg.norm(cut, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(served, "exact", dimensions=5), expected, atol=1e-6)


def test_llama_servers_route_takes_ids_and_gives_rows(served, encoder):
    embedder = Embedder(Model.load(encoder))
    inputs = [embedder.tokenize("one"), {"prompt_string": "one"}]
    expected = [{"index": i, "embedding": embedder.embed(["one"]).tolist()} for i in range(2)]
    assert served.post("/embedding", content=inputs) == expected


def test_reranking_in_both_forms(served, reranker):
    embedder = Embedder(Model.load(reranker))
    pairs = [embedder.tokenize("which", text) for text in TEXTS]
    scores = embedder.embed(pairs)[:, 0]
    best = np.argsort(-scores).tolist()

    reply = served.post("/v1/rerank", query="which", documents=TEXTS, top_n=2, model="any")
    assert reply["results"] == [{"index": i, "relevance_score": scores[i]} for i in best[:2]]
    assert reply["usage"]["total_tokens"] == sum(map(len, pairs))
    assert served.post("/rerank", query="which", texts=TEXTS, return_text=True) == [
        {"index": i, "score": scores[i], "text": TEXTS[i]} for i in best
    ]
    for documents in [], [1], None:
        response = served.http.post("/rerank", json={"query": "a", "documents": documents})
        assert response.status_code == 400 and "documents" in response.text
    response = served.http.post("/rerank", json={"query": "a", "texts": TEXTS, "raw_scores": True})
    assert response.status_code == 400 and "raw_scores" in response.text


def test_two_models_cannot_have_one_name(cli, talking_model):
    code, _, err = cli("serve", talking_model, talking_model, "--port", 0)
    assert code == 2 and "one name" in err


@pytest.mark.real_model
def test_the_example_answers_from_our_docs():
    models = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    with Served(SMOLLM, *models, "-q", "q8_0") as served:
        script = ROOT / "examples/clients/ask_the_docs.py"
        question = "Which command says whether a model wrote a saved reply?"
        done = subprocess.run(
            [sys.executable, script, question, served.url], capture_output=True, text=True
        )
    print(done.stdout)
    assert "refengine verify" in done.stdout and "serve.md" in done.stdout, done.stderr
