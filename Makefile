VENV := $(CURDIR)/.venv
INSTALLED := $(VENV)/.installed
NATIVE_SOURCES := $(wildcard csrc/*/*)

export PATH := $(VENV)/bin:$(PATH)

# Two workers, each with whole files, as a file's tests share their fixtures. Many tests are about
# the CPU, so a GPU is hidden from them; gpu-check tests that.
PYTEST := CUDA_VISIBLE_DEVICES= $(VENV)/bin/pytest --numprocesses 2 --dist loadfile

.PHONY: install train test test-quick lint bench gpu-check

install: $(INSTALLED)

train: install
	$(VENV)/bin/deepspeed train.py --config configs/ds.json

test: install
	$(PYTEST)
	$(VENV)/bin/pytest benchmarks --size tiny --quiet --benchmark-quiet --output "$$(mktemp -d)"

test-quick: install
	$(PYTEST) --quiet -m "not slow and not large and not gpu"

bench: install
	$(VENV)/bin/pytest benchmarks

# Without a .venv it takes the Python that it finds, so that it needs no network.
gpu-check: $(if $(wildcard $(INSTALLED)),install)
	$(if $(wildcard $(INSTALLED)),$(VENV)/bin/python,$(or $(PYTHON),python3)) benchmarks/gpu_check.py

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES) tests/ops/emulated/*

$(INSTALLED): .python-version pyproject.toml CMakeLists.txt $(NATIVE_SOURCES)
	rm -rf minbert_fast/lib  # gpu-check's libraries would hide the new ones.
	$(or $(PYTHON),python$(shell cat .python-version)) -m venv $(VENV)
	$(VENV)/bin/pip install --editable ".[dev]"
	touch $@
