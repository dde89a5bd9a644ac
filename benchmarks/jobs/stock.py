"""The usual recipe for each kind: `Trainer`, or sentence-transformers' trainer, in batches of 16.

Each trains, goes through dev once, and saves a model. They import their libraries themselves, as
that is part of their time.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.jobs.jobs import Job

_BATCH_SIZE = 16


def _arguments(job: Job, folder: Path, rate: float) -> dict[str, Any]:
    sizes = dict.fromkeys(
        ("per_device_train_batch_size", "per_device_eval_batch_size"), _BATCH_SIZE
    )
    quiet = {"output_dir": str(folder), "save_strategy": "no", "disable_tqdm": True}
    return sizes | quiet | {"num_train_epochs": job.epochs, "learning_rate": rate}


def _fit(
    job: Job,
    folder: Path,
    model: Any,
    tokenizer: Any,
    rows: list[Any],
    rate: float,
    collator: Any = None,
    on_dev: Callable[[Any], Any] = lambda trainer: trainer.evaluate(),
) -> None:
    import transformers

    arguments = transformers.TrainingArguments(**_arguments(job, folder, rate))
    trainer = transformers.Trainer(model, arguments, collator, *rows, processing_class=tokenizer)
    trainer.train()
    on_dev(trainer)
    trainer.save_model()


def multi_label(job: Job, files: list[Path], folder: Path) -> None:
    import torch
    import transformers
    from sklearn.metrics import precision_recall_curve

    train, dev = map(pd.read_csv, files)
    names = sorted({name for cell in train.labels for name in cell.split(",")})
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        job.model, id2label=dict(enumerate(names)), problem_type="multi_label_classification"
    )

    # Without this start and the thresholds below, so short a run predicts no label at all.
    shares = train.labels.str.get_dummies(",")[names].mean()
    model.classifier.bias.data = torch.tensor(shares.to_numpy(), dtype=torch.float32).logit()

    def row(text: str, cell: str) -> dict[str, Any]:
        labels = [float(name in cell.split(",")) for name in names]
        return {**tokenizer(text, truncation=True), "labels": labels}

    def choose_thresholds(trainer: Any) -> None:
        logits, labels, _ = trainer.predict(trainer.eval_dataset)
        for place in labels.any(0).nonzero()[0]:
            precision, recall, cuts = precision_recall_curve(labels[:, place], logits[:, place])
            best = (precision * recall / (precision + recall).clip(1e-9)).argmax()
            model.classifier.bias.data[place] -= cuts[best] - 1e-4  # Lest it round to below.

    rows = [list(map(row, x.text, x.labels)) for x in (train, dev)]
    _fit(job, folder, model, tokenizer, rows, 2e-4, on_dev=choose_thresholds)


def tagging(job: Job, files: list[Path], folder: Path) -> None:
    import transformers

    def sentences(path: Path) -> list[list[list[str]]]:
        blocks = path.read_text().replace("\n\t\n", "\n\n").split("\n\n")
        return [
            [line.split("\t") for line in x.strip("\n").split("\n")] for x in blocks if x.strip()
        ]

    train, dev = map(sentences, files)
    names = sorted({tag for sentence in train for _, tag in sentence})
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    load = transformers.AutoModelForTokenClassification.from_pretrained

    def row(sentence: list[list[str]]) -> dict[str, Any]:
        words, tags = zip(*sentence, strict=True)
        inputs = tokenizer(list(words), is_split_into_words=True, truncation=True)
        numbers = inputs.word_ids()
        labels = [
            -100 if word in (None, before) else names.index(tags[word])
            for before, word in zip([None, *numbers], numbers, strict=False)
        ]
        return {**inputs, "labels": labels}

    model, rows = (
        load(job.model, id2label=dict(enumerate(names))),
        [list(map(row, x)) for x in (train, dev)],
    )
    _fit(
        job,
        folder,
        model,
        tokenizer,
        rows,
        1e-4,
        transformers.DataCollatorForTokenClassification(tokenizer),
    )


def question_answering(job: Job, files: list[Path], folder: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    options = {"truncation": "only_second", "max_length": 384, "stride": 128}

    def windows(question: Any, context: str) -> list[dict[str, Any]]:
        start, text = (question["answers"][0][key] for key in ("answer_start", "text"))
        found = tokenizer(question["question"], context, return_overflowing_tokens=True, **options)
        rows = []
        for each in found.encodings:
            span = [each.char_to_token(place, 1) for place in (start, start + len(text) - 1)]
            first, last = (0, 0) if None in span else span
            rows.append({"input_ids": each.ids, "start_positions": first, "end_positions": last})
        return rows

    def rows(path: Path) -> list[dict[str, Any]]:
        paragraphs = [
            x for article in json.loads(path.read_bytes())["data"] for x in article["paragraphs"]
        ]
        return [row for x in paragraphs for each in x["qas"] for row in windows(each, x["context"])]

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(job.model)
    _fit(job, folder, model, tokenizer, list(map(rows, files)), 3e-5)


def masked_words(job: Job, files: list[Path], folder: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    rows = [[tokenizer(x, truncation=True) for x in path.read_text().split("\n")] for path in files]
    model = transformers.AutoModelForMaskedLM.from_pretrained(job.model)
    _fit(
        job,
        folder,
        model,
        tokenizer,
        rows,
        5e-5,
        transformers.DataCollatorForLanguageModeling(tokenizer),
    )


def reranking(job: Job, files: list[Path], folder: Path) -> None:
    import datasets
    from sentence_transformers import cross_encoder

    train, dev = (pd.read_csv(path)[["qtext", "atext", "label"]] for path in files)
    model = cross_encoder.CrossEncoder(job.model)
    arguments = cross_encoder.CrossEncoderTrainingArguments(**_arguments(job, folder, 2e-5))
    rows = datasets.Dataset.from_pandas(train.astype({"label": float}))
    cross_encoder.CrossEncoderTrainer(model, arguments, rows).train()
    model.predict(dev[["qtext", "atext"]].to_numpy().tolist())
    model.save(str(folder))


def retrieval(job: Job, files: list[Path], folder: Path) -> None:
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    corpus, queries = (
        pd.read_json(files[0].parents[1] / f"{name}.jsonl", lines=True).set_index("_id")
        for name in ("corpus", "queries")
    )
    documents, (train, dev) = (
        corpus.title + " " + corpus.text,
        (pd.read_csv(x, sep="\t") for x in files),
    )
    pairs = {
        "anchor": queries.text[train["query-id"]].tolist(),
        "positive": documents[train["corpus-id"]].tolist(),
    }
    model = library.SentenceTransformer(job.model)
    rows = library.util.mine_hard_negatives(
        datasets.Dataset.from_dict(pairs),
        model,
        corpus=documents.tolist(),
        range_max=200,
        relative_margin=0.05,
        num_negatives=1,
    )
    arguments = library.SentenceTransformerTrainingArguments(
        **_arguments(job, folder, 2e-5), batch_sampler="no_duplicates"
    )
    loss = MultipleNegativesRankingLoss(model)
    library.SentenceTransformerTrainer(model, arguments, rows, loss=loss).train()
    model.encode([*documents, *queries.text[dev["query-id"].unique()]])
    model.save(str(folder))


RECIPES: dict[str, Callable[[Job, list[Path], Path], None]] = {
    recipe.__name__.replace("_", "-"): recipe
    for recipe in (multi_label, tagging, question_answering, masked_words, reranking, retrieval)
}
