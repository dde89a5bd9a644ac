"""`python -m minbert_fast`, for a checkout that is not installed."""

from minbert_fast.cli import app

if __name__ == "__main__":
    app(prog_name="minbert-fast")
