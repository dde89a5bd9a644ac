"""The same job in plain PyTorch: stock transformers on padded batches, with torch's AdamW.

It takes the starting weights, the batches and the rates from a prepared job. The heads and the
per-example losses are the product's, which other tests check by hand.
"""

import copy
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.updates import assert_same_updates


@dataclass
class Result:
    start: dict
    weights: dict = field(default_factory=dict)
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)


class Plain(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.heads = job, copy.deepcopy(job.model.heads)
        self.bert = transformers.AutoModel.from_config(copy.deepcopy(job.model.bert.config))
        self.bert.load_state_dict(job.model.bert.state_dict())

    def rate_scales(self, decay):
        layers = next(each for each in self.bert.modules() if isinstance(each, nn.ModuleList))
        depths = dict.fromkeys(self.bert.parameters(), len(layers) + 1)
        for name, depth in (("pooler", 0), ("final_norm", 1), ("LayerNorm", 1)):
            depths |= dict.fromkeys(
                (getattr(self.bert, name, None) or nn.Identity()).parameters(), depth
            )
        for depth, layer in enumerate(reversed(layers), 1):
            depths |= dict.fromkeys(layer.parameters(), depth)
        return {param: decay**depth for param, depth in depths.items()}

    def pool(self, pooling, *texts):
        inputs = self.job.tokeniser.tokenizer(*texts, padding=True, return_tensors="pt")
        output, real = self.bert(**inputs), inputs["attention_mask"][..., None]
        states = output.last_hidden_state
        return {
            "cls": states[:, 0],
            "pooler": output.get("pooler_output"),
            "mean": (states * real).sum(1) / real.sum(1),
            "max": states.masked_fill(real == 0, -torch.inf).amax(1),
        }[pooling]

    def ranking(self, pairs, pooling, scale):
        if not pairs:
            return 0
        u, v = (self.pool(pooling, list(side)) for side in zip(*pairs, strict=True))
        related = torch.tensor([[bool({*a} & {*b}) for b in pairs] for a in pairs])
        scores = scale * F.cosine_similarity(u[:, None], v[None], dim=2)
        scores = scores.masked_fill(related.fill_diagonal_(False), -torch.inf)
        return F.cross_entropy(scores, torch.arange(len(pairs)))

    def loss(self, name, rows):
        task, *only_ranking = name.split()
        examples, spec = self.job.corpus.train[task], self.job.model.specs[task]
        chosen, separate = self.job.config.settings.active_tasks[task], spec.separate
        texts = [[column[row] for row in rows] for column in examples.texts]
        labels = torch.tensor(examples.labels[rows]).float()
        pairs = [pair for *pair, label in zip(*texts, labels, strict=True) if label == 1]
        ranked = pairs, spec.pooling if separate else "mean", chosen.ranking_scale
        if only_ranking:
            return self.ranking(*ranked)
        inputs = [[side] for side in texts] if separate else [texts]
        outputs = self.heads[task](*(self.pool(spec.pooling, *each) for each in inputs))
        loss = spec.build_loss()(outputs, labels).mean()
        return (
            loss + chosen.ranking_weight * self.ranking(*ranked) if chosen.ranking_weight else loss
        )


def train_plainly(run):
    job = run.but({}, f"{run.output.name}-plain").prepare()
    model, settings = Plain(job).train(), job.config.settings
    result = Result(copy.deepcopy(model.state_dict()))
    for plan in job.plans:
        params = [model.get_parameter(name) for name in plan.trainable]
        scales = model.rate_scales(plan.stage.layer_lr_decay)
        groups = [
            {"params": [p], "weight_decay": plan.stage.weight_decay * (p.dim() > 1)} for p in params
        ]
        optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps)
        for step, source, rows in plan.batches():
            for group in optimizer.param_groups:
                group["lr"] = plan.learning_rate(step) * scales.get(group["params"][0], 1)
            model.zero_grad()
            loss = model.loss(source.objective.name, rows)
            (loss * source.loss_weight).backward()
            limit = job.config.deepspeed["gradient_clipping"] or torch.inf
            result.norms.append(nn.utils.clip_grad_norm_(params, limit).item())
            result.losses.append(loss.item())
            before = nn.utils.parameters_to_vector(params).detach()
            optimizer.step()
            if radius := plan.stage.proximal_radius:
                update = nn.utils.parameters_to_vector(params).detach() - before
                nn.utils.vector_to_parameters(
                    before + update * min(1, radius / update.norm()), params
                )
    result.weights = model.state_dict()
    return result


def assert_trains_as_plain_pytorch(run, plain=None):
    plain = plain or train_plainly(run)
    assert run.logged("loss") == pytest.approx(plain.losses, rel=1e-4, abs=1e-5)
    assert run.logged("grad_norm") == pytest.approx(plain.norms, rel=1e-3)
    assert_same_updates(run.weights, plain.weights, plain.start)
