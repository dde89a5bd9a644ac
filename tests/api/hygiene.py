"""Trains twice in a fresh process, and prints whatever that changed about the process."""

import ctypes
import inspect
import json
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from minbert_fast import train


def big_blocks_are_mapped():
    """False once malloc is told to keep them on its heap."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo"):
        return True
    libc.mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_int * 10)]}
    )
    before = libc.mallinfo().n[3]
    block = np.empty(1 << 30, np.uint8)
    return libc.mallinfo().n[3] > before and block is not None


def module_init():
    """Without the wrapper that any use of `torch.compile` adds, as in DeepSpeed's import."""
    init = torch.nn.Module.__init__
    if init.__module__ == "torch._dynamo.mutation_guard":
        return inspect.getclosurevars(init).nonlocals["init"]
    return init


def state(folder):
    return {
        "environment": dict(os.environ),
        "signals": [
            repr(signal.getsignal(x)) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        ],
        "torch's threads": torch.get_num_threads(),
        "torch's generator": torch.get_rng_state().tolist(),
        "other generators": [random.getstate(), np.random.get_state()[1].tolist()],
        "gradients": torch.is_grad_enabled(),
        "torch's functions": [torch.nn.functional.linear, torch.empty, module_init()],
        "malloc": big_blocks_are_mapped(),
        "process group": torch.distributed.is_initialized(),
        "excepthook": repr(sys.excepthook),
        "threads": sum(not each.daemon for each in threading.enumerate()),
        "open files": [x.path for x in psutil.Process().open_files() if x.path.startswith(folder)],
    }


def main(model, folder, settings):
    rows = [{"text": f"film {index}", "label": index % 2} for index in range(40)]

    def run(name):
        return train(rows, model=model, output=Path(folder, name), settings=json.loads(settings))

    torch.set_grad_enabled(False)
    before = state(folder)
    first = run("first")
    with ThreadPoolExecutor(1) as other_thread:
        second = other_thread.submit(run, "second").result()
    first.predictor.export(Path(folder, "stock"))
    after = state(folder)
    weights = {(each.folder / "model/model.safetensors").read_bytes() for each in (first, second)}
    found = {
        "changed": [key for key in before if before[key] != after[key]],
        "variables": sorted(dict(before["environment"].items() ^ after["environment"].items())),
        "repeats": len(weights) == 1,
        "engine": first.metrics["train"]["engine"],
        "imports deepspeed": "deepspeed" in sys.modules,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
