"""What a test needs besides the checkout. Without it the test skips, and under CI it fails."""

import os
from contextlib import contextmanager
from importlib import import_module

import pytest


def is_ci():
    return bool(os.environ.get("CI"))


def lacking(reason):
    (pytest.fail if is_ci() else pytest.skip)(reason)


def package(name):
    try:
        return import_module(name)
    except ModuleNotFoundError:
        return lacking(f"needs {name}")


@contextmanager
def download(name):
    try:
        yield
    except OSError:
        lacking(f"{name} does not download here")
