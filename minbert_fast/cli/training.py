"""`train`, which unlike the function of that name has its process to itself."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from minbert_fast.cli.exits import one_line_errors
from minbert_fast.cli.options import (
    Encoding,
    Ignored,
    KindFlag,
    Label,
    NoHeader,
    Texts,
    TrustsCode,
)
from minbert_fast.storing import as_json


@one_line_errors()
def train(
    train_file: Annotated[
        str | None, Option("--train", metavar="FILE", help="A task of your own.")
    ] = None,
    dev: Annotated[
        str | None, Option(metavar="FILE", help="Default: a tenth of --train is set aside.")
    ] = None,
    texts: Texts = None,
    label: Label = None,
    kind: KindFlag = None,
    no_header: NoHeader = False,
    encoding: Encoding = None,
    ignore_label: Ignored = None,
    task: Annotated[
        str, Option(metavar="NAME", help="The task that the flags above describe.")
    ] = "task",
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A DeepSpeed config; ours is its minbert section.")
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="SST-5, Quora and STS. Default, without --train: a tiny bundled sample.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME", help="A Hub name or a folder. Default: google-bert/bert-base-uncased."
        ),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="Default: a new folder under runs/.")
    ] = None,
    epochs: Annotated[
        float | None, Option(metavar="N", help="Passes over the data. Default: to suit its size.")
    ] = None,
    lr: Annotated[
        float | None,
        Option(metavar="RATE", help="The peak learning rate. Default: to suit the model."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Examples in a step, over all ranks. Default: 32.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The score that chooses the best weights, such as macro_f1 or auc. Default: "
            "accuracy, an F1 for unbalanced classes, or the first of the kind's scores.",
        ),
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="NAME", help="auto, fp32, bf16, fp16 or int8. Default: auto.")
    ] = None,
    max_steps: Annotated[
        int | None, Option(metavar="N", help="Train for N steps; the schedule is fitted to them.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the last complete checkpoint in --output.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="Override a setting by its dotted path. Repeatable."
        ),
    ] = None,
    trust_remote_code: TrustsCode = False,
    local_rank: Annotated[int, Option("--local_rank", hidden=True)] = 0,
) -> None:
    """Fine-tune BERT on your tasks, or on SST-5, Quora and STS at once."""
    from minbert_fast.cli.takeover import AnyStop, ask_for_huge_pages, share_cores

    stop_requests = AnyStop()  # Before the slow imports.
    ask_for_huge_pages()

    from minbert_fast.process import tune_memory
    from minbert_fast.training.loop import Trainer
    from minbert_fast.training.request import Request
    from minbert_fast.training.stopping import Stopped

    request = Request(
        train=train_file,
        dev=dev,
        text=texts,
        label=label[0] if label and len(label) == 1 else label or None,
        kind=kind,
        task=task,
        no_header=no_header,
        encoding=encoding,
        ignore_label=ignore_label,
        data=data,
        model=model,
        trust_remote_code=trust_remote_code,
        output=output,
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        max_steps=max_steps,
        metric=metric,
        precision=precision,
        resume=resume,
        config=config,
        assignments=assignments or (),
    )
    share_cores()
    try:
        with request.prepared() as job:
            if job.ranks.device.type == "cpu":
                tune_memory(job.ranks.count)
            metrics = Trainer(job, stop_requests).run()
    except Stopped as stop:
        raise typer.Exit(stop.exit_status) from None
    if job.ranks.is_first:
        print(as_json({key: metrics[key] for key in ("dev", "train")}))
