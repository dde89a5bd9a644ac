"""The products' innermost loops, as compiled. A sum on the stack is right, but far slower."""

import platform
import re
import subprocess
from pathlib import Path

import pytest

from minbert_fast.ops import native

MULTIPLIES = re.compile(r"vpdpbusd|vpmaddubsw")
# Fewer are not a tile's loop, and the compiler may unroll those as it likes.
LEAST_MULTIPLIES = 6


def innermost_loops(library):
    command = ["objdump", "--disassemble", "--no-show-raw-insn", library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"^ *(\w+):\t(.*)", listing, re.MULTILINE)
    places = {address: place for place, (address, _) in enumerate(found)}
    instructions = [instruction for _, instruction in found]
    last_end = 0
    for end, instruction in enumerate(instructions):
        jump = re.match(r"j\w+ +(\w+) ", instruction)
        if jump and last_end < (start := places.get(jump[1], end)) < end:
            loop = instructions[start:end]
            if len(MULTIPLIES.findall("\n".join(loop))) >= LEAST_MULTIPLIES:
                last_end = end
                yield loop


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 instructions")
@pytest.mark.parametrize("unit", ["avx512_vnni", "avx_vnni", "avx512", "avx2"])
def test_int8_sums_stay_in_registers(unit):
    library = Path(native.cpu_library()._name).with_name(f"product_int8_{unit}.so")
    if not library.exists():
        pytest.skip(f"the compiler does not know {unit}")
    loops = list(innermost_loops(library))
    assert len(loops) >= 3  # Training's, and prediction's for several heights.
    for loop in loops:
        assert not [line for line in loop if re.search(r"mm\d+,\S*\(%rsp\)", line)]
