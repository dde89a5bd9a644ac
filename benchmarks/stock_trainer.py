"""The peer: stock transformers, trained on the batches that a minbert_fast run would take.

Padded batches, SDPA, torch's fused AdamW and, where the hardware has it, bf16 autocast. Prints one
JSON object. train_speed.py runs this.
"""

import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from torch import Tensor, nn

from minbert_fast.tasks.losses import Loss
from minbert_fast.training.allocator import keep_freed_memory
from minbert_fast.training.config import Config, load_config
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.engine_config import has_native_bf16
from minbert_fast.training.job import load_model
from minbert_fast.training.plan import plan_stages
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.results import peak_host_memory_gib

# A step's task, padded inputs, labels and learning rate.
Step = tuple[str, Any, Tensor, float]


def planned_steps(config: Config) -> tuple[list[Step], dict[str, Loss]]:
    corpus = Corpus.read(config.settings)
    model, tokeniser = load_model(config, corpus)
    (plan,) = plan_stages(config, corpus, model, tokeniser)
    steps = []
    for step, source, rows in plan.batches():
        task = source.objective.name
        texts = ([column[row] for row in rows] for column in corpus.train[task].texts)
        inputs = tokeniser.tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")
        labels = torch.from_numpy(corpus.train[task].labels[rows]).float()
        steps.append((task, inputs, labels, plan.learning_rate(step)))
    return steps, {task: spec.build_loss(task) for task, spec in model.specs.items()}


def main(config: Path, data: str, model: str, steps: int, tuned_allocator: bool = False) -> None:
    if tuned_allocator:
        keep_freed_memory()
    loaded = load_config(config, flags={"data": data, "model": model, "max_steps": steps})
    batches, losses = planned_steps(loaded)
    device = Ranks.from_environment().device
    bf16 = has_native_bf16(device)
    bert = transformers.BertModel.from_pretrained(
        model, attn_implementation="sdpa", add_pooling_layer=False
    )
    width, rate = bert.config.hidden_size, bert.config.hidden_dropout_prob
    heads = {
        task: nn.Sequential(nn.Dropout(rate), nn.Linear(width, loss.outputs))
        for task, loss in losses.items()
    }
    params = list(nn.ModuleList([bert, *heads.values()]).to(device).train().parameters())
    optimizer = torch.optim.AdamW(params, fused=True)

    started = time.perf_counter()
    for task, inputs, labels, lr in batches:
        optimizer.param_groups[0]["lr"] = lr
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            outputs = heads[task](bert(**inputs.to(device)).last_hidden_state[:, 0])
        loss = losses[task](outputs.float(), labels.to(device)).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(params, loaded.deepspeed["gradient_clipping"])
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for a GPU, as a run that logs its loss does.
    seconds = time.perf_counter() - started

    tokens = sum(int(inputs["attention_mask"].sum()) for _, inputs, _, _ in batches)
    result = {
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "precision": "bf16" if bf16 else "fp32",
        "peak_host_memory_gib": peak_host_memory_gib(),
    }
    print(json.dumps({"train": result}))


if __name__ == "__main__":
    typer.run(main)
