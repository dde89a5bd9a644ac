"""`make gpu-check`'s way in, which needs only torch, Triton and transformers.

python -m minbert_fast.bench kernels | steps | SIZE ONLY OUTPUT [PEER...]
"""

import sys
from pathlib import Path

from minbert_fast.bench import check, suite

if __name__ == "__main__":
    if sys.argv[1:] in (["kernels"], ["steps"]):
        sys.exit(check.report(check.check() if sys.argv[1] == "kernels" else check.check_steps()))
    size, only, output, *peers = sys.argv[1:]
    results = suite.run(size, only, Path(output), peers, goes_on=True)
    print(results.tables())
    sys.exit(1 if results.failed_cases else 0)
