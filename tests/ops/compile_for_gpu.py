"""Compiles every Triton configuration for one architecture, with no GPU: `python -m ... 90`.

The real launchers run, with a stand-in driver, and stop short of the launch. So Triton specialises
each kernel just as it would on a card. Prints one JSON line for each compiled kernel.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from minbert_fast.ops.abi import ACTIVATIONS
from minbert_fast.ops.distances import Distances
from minbert_fast.ops.rows import MAX_NORM_WIDTH, chunk_sums
from minbert_fast.ops.triton import activation, adamw, attention, embedding, layer_norm, rotary

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# One for each tile width. 26 also takes the path for rows that are not aligned.
HEAD_SIZES = (26, 64, 128)
WIDTHS = (26, 384, 768, 2048, 4096, MAX_NORM_WIDTH)
DROPOUTS = ((0.0, None), (0.1, torch.tensor(1)))
TOKENS = 40


def launch_attention(dtype, head_size, dropout):
    qkv = torch.empty(TOKENS, 3, 12, head_size, dtype=dtype)
    out, stats = qkv[:, 0].contiguous(), torch.empty(TOKENS, 12, 2)
    batch = torch.tensor([0, TOKENS]), TOKENS, *dropout
    bias = torch.empty(12, 2 * TOKENS - 1)
    others = [Distances(window=8), Distances(bias=bias)] if head_size == 64 else []
    if head_size == 128 and dropout[0]:  # The most shared memory.
        others = [Distances(8, bias)]
    for distances in [Distances(), *others]:
        attention.forward(qkv, *batch, distances, out, stats)
        attention.backward(out, qkv, out, stats, *batch, distances, qkv, bias)
    if head_size == 64 and dtype != torch.float32:  # Long sequences take a larger tile.
        qkv, out, batch = qkv.repeat(2, 1, 1, 1), out.repeat(2, 1, 1), (*batch, Distances())
        attention.forward(qkv, *batch, out, stats)
        attention.backward(out, qkv, out, stats, *batch, qkv, bias)


def launch_rotary(dtype):
    for size in HEAD_SIZES:
        qkv, angles = torch.empty(TOKENS, 3, 12, size, dtype=dtype), torch.empty(TOKENS, size // 2)
        rotary.turn(qkv, angles, angles, 1.0, qkv)


def launch_row_kernels(dtype, stream_dtype, width, dropout):
    x, stream = (torch.empty(TOKENS, width, dtype=each) for each in (dtype, stream_dtype))
    vector, sums = stream[0], chunk_sums("triton", x, 3)
    options = 1e-12, *dropout
    layer_norm.forward(x, vector, stream, vector, vector, *options, stream)
    layer_norm.backward(stream, x, vector, stream, vector, *options, x, stream, sums)
    if dtype != stream_dtype:
        layer_norm.forward(x, vector, stream, vector, vector, *options, stream, x)
        layer_norm.backward(stream, x, vector, stream, vector, *options, x, stream, sums, x)
    if dropout[1] is None:
        layer_norm.forward(x, None, None, vector, vector, *options, x)
        layer_norm.backward(x, x, None, None, vector, *options, x, x, sums)
    ids = torch.zeros(3, TOKENS, dtype=torch.long)
    embedding.forward(ids, [stream] * 3, vector, vector, *options, stream)
    embedding.backward(stream, ids, [stream] * 3, vector, *options, x.float(), sums)
    for name in ACTIVATIONS if width == 768 else ACTIVATIONS[:1]:
        activation.forward(x, vector, name, x)
        activation.backward(x, x, vector, name, x, sums)
    if width == 768:
        activation.gate_forward(x, "gelu", *dropout, x)
        activation.gate_backward(x, x, "gelu", *dropout, x)
        layer_norm.forward(stream, None, None, vector, None, 1e-5, 0.0, None, stream)


def launch_adamw(dtype):
    tables = torch.zeros(3, 9, dtype=torch.long), torch.zeros(3, 8)
    adamw.step(*tables, 5, None, dtype, dtype, amsgrad=True, skips_nan=False)
    adamw.step(*tables, 5, torch.ones(()), dtype, torch.float32, amsgrad=False, skips_nan=True)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"shared": kernel.metadata.shared, "registers": registers, "spilled": stack}


def main(architecture):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run, seen, case = JITFunction.run, set(), {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            name = f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}"
            print(json.dumps({"kernel": name, "grid": grid, **case, **resources(kernel)}))

    JITFunction.run = compile_only
    attention._takes_large_tiles = lambda device: architecture == 90
    # Before Ampere there is no bf16, and attention is torch's.
    dtypes = [each for each in DTYPES if architecture >= 80 or each != torch.bfloat16]
    head_sizes = HEAD_SIZES if architecture >= 80 else ()
    for dtype in dtypes:
        case = {"dtype": str(dtype), "size": 768, "dropout": 0}
        launch_adamw(dtype)
        launch_rotary(dtype)
    for dtype, size, dropout in itertools.product(dtypes, head_sizes, DROPOUTS):
        case = {"dtype": str(dtype), "size": size, "dropout": dropout[0]}
        launch_attention(dtype, size, dropout)
    for dtype, size, dropout in itertools.product(dtypes, WIDTHS, DROPOUTS):
        case = {"dtype": str(dtype), "size": size, "dropout": dropout[0]}
        launch_row_kernels(dtype, dtype, size, dropout)
        if size == 768:  # Autocast's mix: 16-bit products, fp32 weights and residual.
            launch_row_kernels(dtype, torch.float32, size, dropout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
