"""Kinds that the package does not ship. They show that one file is enough for another."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from minbert_fast.kinds.head import Encoded, HeadSpec
from minbert_fast.kinds.kind import Kind
from minbert_fast.kinds.metrics import Metric, ratio_of_sums

TAGS = ("O", "X")


def objects(items):
    return np.fromiter(items, object)


class Simple(HeadSpec):
    @classmethod
    def chosen(cls, task, choices):
        return cls(task)

    def build_head(self, width, dropout, config):
        return nn.Linear(width, 2)


class PointHead(Simple):
    def outputs(self, model, batch):
        (vectors,) = model.pool([(batch.inputs[0], "mean")])
        return model.heads[self.task.name](vectors).float()

    def losses(self, outputs, batch):
        return (outputs - torch.tensor(batch.targets).to(outputs)).square().mean(1)

    def predictions(self, outputs, batch):
        return outputs.numpy()


def distances(labels, predictions):
    return np.linalg.norm(labels - predictions, axis=1, keepdims=True)


@dataclass(frozen=True)
class Point(Kind):
    """A target that is a vector, and a metric that needs every example."""

    name = "point"
    metrics = (
        Metric("nearness", distances, lambda x: 1 / (1 + np.median(x).item()), is_additive=False),
        Metric("furthest", distances, lambda x: x.max().item(), is_additive=False),
    )

    @classmethod
    def learn(cls, rows, stated):
        return (kind := cls(rows.columns.label)).read(rows), kind

    def parse(self, text):
        parts = text.split()
        return list(map(int, parts)) if len(parts) == 2 and "".join(parts).isdecimal() else None

    def __str__(self):
        return "two whole numbers"

    def stack(self, targets):
        return np.array(targets, float).reshape(-1, 2)

    def decode(self, targets):
        return targets

    def encode(self, values):
        return self.stack(values)

    def cell(self, value):
        return " ".join(map(str, value))

    @staticmethod
    def head_class():
        return PointHead


class TagHead(Simple):
    def encode(self, tokeniser, texts, targets):
        def starts(text):
            encode = partial(tokeniser.tokenizer, add_special_tokens=False)
            sizes = [len(encode(word).input_ids) for word in str(text).split()]
            return np.cumsum([1, *sizes[:-1]])

        return Encoded([tokeniser(texts)], targets, objects(map(starts, texts[0])))

    def outputs(self, model, batch):
        (texts,) = batch.inputs
        tokens = [
            x for start, own in zip(texts.starts, batch.layout, strict=True) for x in start + own
        ]
        return model.heads[self.task.name](model.states(texts, np.array(tokens, np.int64))).float()

    def losses(self, outputs, batch):
        tags = torch.tensor([tag for each in batch.targets for tag in each], dtype=torch.long)
        owners = torch.tensor([i for i, each in enumerate(batch.layout) for _ in each]).long()
        by_word = F.cross_entropy(outputs, tags.to(outputs.device), reduction="none")
        return by_word.new_zeros(len(batch.layout)).index_add(0, owners.to(outputs.device), by_word)

    def predictions(self, outputs, batch):
        parts = outputs.argmax(1).split(list(map(len, batch.layout)))
        return objects(part.tolist() for part in parts)

    def terms(self, encoded, rows):
        return sum(map(len, encoded.layout[rows]))


def tag_hits(labels, predictions):
    return np.array(
        [[np.equal(*each).sum(), len(each[0])] for each in zip(labels, predictions, strict=True)]
    )


@dataclass(frozen=True)
class Tags(Point):
    """A target for each word, and a head on tokens."""

    name = "tags"
    metrics = (Metric("word_accuracy", tag_hits, ratio_of_sums),)

    def parse(self, text):
        return list(map(TAGS.index, text.split())) if {*text.split()} <= {*TAGS} else None

    def __str__(self):
        return "O or X for each word"

    def stack(self, targets):
        return objects(targets)

    def decode(self, targets):
        return objects([TAGS[tag] for tag in each] for each in targets)

    def encode(self, values):
        return objects(list(map(TAGS.index, each)) for each in values)

    @staticmethod
    def head_class():
        return TagHead


OTHERS = {kind.name: kind for kind in (Point, Tags)}
