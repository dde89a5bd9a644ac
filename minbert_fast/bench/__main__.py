"""`make gpu-check`'s way in: SIZE ONLY OUTPUT. The real command needs typer, and so pydantic."""

import sys
from pathlib import Path

from minbert_fast.bench.suite import run

if __name__ == "__main__":
    size, only, output = sys.argv[1:]
    print(run(size, only, Path(output)))
