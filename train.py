"""The launcher's entry point: deepspeed train.py --config configs/ds.json"""

from minbert_fast.cli import launched

if __name__ == "__main__":
    launched()
