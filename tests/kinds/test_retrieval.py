import csv
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import pytrec_eval
import torch

from minbert_fast import InputError
from minbert_fast.report.run_files import read_history
from tests.kinds.samples import WORDS, write_lines
from tests.models import REAL_DATA, needs_real_data
from tests.training.jobs import Run

DOCUMENTS = [" ".join(each) for each in np.random.default_rng(0).choice(WORDS, (40, 8))]


@pytest.fixture
def beir(tmp_path):
    corpus = [
        {"_id": f"d{x}", "title": "a" * (x % 2), "text": text} for x, text in enumerate(DOCUMENTS)
    ]
    write_lines(tmp_path / "corpus.jsonl", [*corpus, corpus[0] | {"_id": "twin"}])
    write_lines(
        tmp_path / "queries.jsonl", [{"_id": x, "text": DOCUMENTS[x][:20]} for x in range(10)]
    )
    judged = "".join(f"{x}\td{x}\t1\n" for x in range(10)) + "0\td1\t2\n0\td20\t0\n"
    (tmp_path / "qrels").mkdir()
    (path := tmp_path / "qrels/train.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    return path


def prepared(model, path, **task):
    settings = {"minbert.tasks.own": {"train": str(path), "dev": str(path), **task}}
    return Run(model, path.with_name("run"), settings, config=None)


def test_an_unknown_id_costs_that_row_alone(learn, beir):
    beir.write_text(beir.read_text() + "3\tnone\t1\n77\td1\t1\n")
    _, examples, kind = learn(beir)
    assert (kind.name, len(examples), len(examples.documents)) == ("retrieval", 10, 41)
    assert [(x["document"], x["grade"]) for x in examples.labels[0]] == [
        ("d1", 2),
        ("d0", 1),
        ("d20", 0),
    ]
    assert [note.partition("skipped ")[2] for note in examples.notes] == [
        "1 row with a document that corpus.jsonl lacks (line 14)",
        "1 row with a query that queries.jsonl lacks (line 15)",
    ]


@pytest.mark.parametrize(
    "content",
    [
        "anchor,positive,negative\nq,a,b\nq,c,a\nr,b,\n",
        "query,document,negative_1,negative_2\nq,a,b,a\nq,c,,\nr,b,,\n",
        [{"query": "q", "pos": ["a", "c"], "neg": ["b"]}, {"query": "r", "pos": ["b"], "neg": []}],
    ],
)
def test_pairs_and_triplets_show_the_kind(learn, content):
    _, examples, _ = learn(content)
    graded = [
        {examples.documents[int(x["document"])]: x["grade"] for x in y} for y in examples.labels
    ]
    assert graded == [{"a": 1, "b": 0, "c": 1}, {"b": 1}]


def test_labelled_pairs_are_not_all_taken_as_matches(learn):
    with pytest.raises(InputError, match="has the column label, and retrieval takes every pair"):
        learn("query,document,label\nq,a,0\n", "retrieval")
    with pytest.raises(InputError, match="say what they teach with --kind"):
        learn("sentence1,sentence2\nq,a\n")


def test_a_corpus_past_the_limit_is_refused(learn, beir, monkeypatch):
    monkeypatch.setattr("minbert_fast.data.documents.MAX_DOCUMENTS", 30)
    with pytest.raises(InputError, match="more than 30 documents, the limit"):
        learn(beir)


def test_a_known_relevant_document_is_never_a_negative(tiny_bert, tmp_path):
    (path := tmp_path / "x.csv").write_text("query,positive\nq,a\nq,b\nr,a\nr,b\n")
    job = prepared(tiny_bert, path).prepare()
    objective = job.plans[0].sources[0].objective
    assert objective.loss(job.model, objective.rows, objective.rows, 0) == 0


def test_mined_negatives_are_the_nearest_that_are_not_judged(tiny_bert, beir, monkeypatch):
    from minbert_fast.training import mining

    monkeypatch.setattr(mining, "_MOST_OF_A_RELEVANT", 2.0)
    found, choose = [], mining._negatives
    monkeypatch.setattr(mining, "_negatives", lambda *x: found.extend(choose(*x)) or found)
    run = prepared(tiny_bert, beir, mined_negatives=3).but({"minbert.lr": 0}).train()
    assert "own: mined 30 negatives" in read_history(run.output)["notes"]
    first = json.loads((run.output / "dev-predictions.jsonl").read_text().splitlines()[0])
    others = [
        x["document"]
        for x in first["prediction"]
        if x["document"] not in ("d0", "d1", "d20", "twin")
    ]
    assert [f"d{place}" for place in found[0]] == others[:3]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_mining_scores_step_0_in_its_pass(tiny_bert, beir, monkeypatch, precision):
    from minbert_fast.kinds.retrieval.head import RetrievalHead

    monkeypatch.setattr("minbert_fast.training.int8_trial.MIN_WIDTH", 0)
    monkeypatch.setattr("minbert_fast.training.head_fits.HeadFits.has_trained_head", True)
    settings = {"minbert.keep_best": True, "minbert.eval_every": 0, "minbert.precision": precision}
    passes, search = [], RetrievalHead.search
    monkeypatch.setattr(RetrievalHead, "search", lambda *x: passes.append(x) or search(*x))
    starts = []
    for count in (0, 1):
        passes.clear()
        run = prepared(tiny_bert, beir, mined_negatives=count).but(settings)
        run = replace(run, output=run.output.with_name(f"mining-{count}")).train()
        assert len(passes) == 2
        starts.append(read_history(run.output)["dev_curve"][0])
    assert starts[0]["step"] == 0 and starts[1] == pytest.approx(starts[0], abs=1e-5)


@pytest.mark.parametrize(
    ("is_trained", "stated", "expected"), [(0, None, 0), (1, None, 1), (1, 0, 0)]
)
def test_only_a_model_that_can_search_mines_unasked(
    tiny_bert, beir, tmp_path, is_trained, stated, expected
):
    from sentence_transformers import SentenceTransformer

    if is_trained:
        SentenceTransformer(str(tiny_bert)).save(str(tiny_bert := tmp_path / "sentences"))
    task = {} if stated is None else {"mined_negatives": stated}
    job = prepared(tiny_bert, beir, **task).but({"minbert.recipe": "auto"}).prepare()
    assert job.config.settings.tasks["own"].mined_negatives == expected
    assert (
        any("mined" in x and "negatives" in x for x in job.corpus.notes if x[:4] == "own:")
        == expected
    )


def test_both_passes_of_a_cached_step_draw_the_same_dropout(tiny_bert, beir, monkeypatch):
    from minbert_fast.training.contrasting import Contrasting

    seen, vectors = [], Contrasting.vectors
    monkeypatch.setattr(Contrasting, "vectors", lambda *x: seen.append(vectors(*x)) or seen[-1])
    monkeypatch.setattr("minbert_fast.training.stepping._MOST_TOKENS_UNCACHED", 50)
    # In fp32, as the two passes round differently in bf16.
    settings = {"minbert.max_steps": 1, "minbert.dropout": 0.3, "minbert.precision": "fp32"}
    prepared(tiny_bert, beir).but(settings).train()
    parts = len(seen) // 2
    assert parts > 1 and [x.is_leaf for x in seen] == [True] * parts + [False] * parts
    torch.testing.assert_close(seen[:parts], seen[parts:])


def test_prompts_hold_in_search_embed_and_the_export(
    tiny_bert, beir, command, tmp_path, monkeypatch
):
    from sentence_transformers import SentenceTransformer

    from minbert_fast import Predictor

    monkeypatch.setattr("minbert_fast.kinds.retrieval.head._DOCUMENTS_AT_ONCE", 7)
    run = prepared(tiny_bert, beir, query_prompt="what ", document_prompt="the film ").train()
    (model := Predictor(run.output / "model")).export(tmp_path / "stock")
    stock, queries = SentenceTransformer(str(tmp_path / "stock")), ["a dog", "the man"]
    np.testing.assert_allclose(
        model.embed(queries, prompt_name="query"), stock.encode_query(queries), atol=1e-5
    )
    cosines = stock.similarity(stock.encode_query(queries), stock.encode_document(DOCUMENTS))
    for name, lines in {"queries.txt": queries, "documents.txt": DOCUMENTS}.items():
        (tmp_path / name).write_text("\n".join(lines))
    flags = tmp_path / "queries.txt", "--corpus", tmp_path / "documents.txt", "--top=3"
    rows = list(
        csv.DictReader(command("predict", run.output / "model", *flags).stdout.splitlines())
    )
    assert [(x["id"], x["rank"]) for x in rows] == [(x, y) for x in "01" for y in "123"]
    assert [int(x["document"]) for x in rows] == cosines.topk(3).indices.flatten().tolist()


@needs_real_data
def test_the_scores_are_trec_evals_on_scifact(quickly, command):
    path = REAL_DATA / "tasks/scifact/qrels/dev.tsv"
    run = quickly(path, dev=path, settings={"minbert.max_length": 32, "minbert.eval_every": 0})
    printed = command(
        "predict", run.folder / "model", path.parents[1] / "queries.jsonl", "--top=100"
    )
    judged, found = {}, {}
    for query, document, grade in pd.read_csv(path, sep="\t").itertuples(index=False):
        judged.setdefault(str(query), {})[str(document)] = grade
    for row in csv.DictReader(printed.stdout.splitlines()):
        found.setdefault(row["id"], {})[row["document"]] = -float(row["rank"])
    names = ["ndcg_cut_10", "recip_rank", "recall_100"]
    theirs = pd.DataFrame(pytrec_eval.RelevanceEvaluator(judged, {*names}).evaluate(found)).T
    theirs["recip_rank"] *= theirs["recip_rank"] >= 0.1
    ours = [run.metrics["dev"]["task"][name] for name in ("ndcg@10", "mrr@10", "recall@100")]
    assert ours == pytest.approx(theirs[names].mean().tolist(), abs=1e-3) and ours[2] > 0
