PYTHON ?= python3
VENV := $(CURDIR)/.venv
INSTALLED := $(VENV)/.installed
NATIVE_SOURCES := $(wildcard csrc/*/*)

export PATH := $(VENV)/bin:$(PATH)

.PHONY: install train test lint

install: $(INSTALLED)

train: install
	$(VENV)/bin/deepspeed train.py --config configs/ds.json

test: install
	$(VENV)/bin/pytest

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

$(INSTALLED): pyproject.toml CMakeLists.txt $(NATIVE_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --editable ".[dev]"
	touch $@
