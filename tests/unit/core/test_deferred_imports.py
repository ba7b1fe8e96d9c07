"""Tests of `defer_imports`."""

import importlib
import sys

import pytest

from dujour.core.deferred_imports import defer_imports


@pytest.fixture(autouse=True)
def slow_module(tmp_path, monkeypatch):
    """Make `slow_module` importable. Its `identity` is a new object each time it is executed."""
    (tmp_path / "slow_module.py").write_text("identity = object()\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("slow_module", None)


def test_deferred_module_is_imported_on_first_use():
    with defer_imports("slow_module"):
        proxy = importlib.import_module("slow_module")

    assert "slow_module" not in sys.modules
    assert proxy.identity is sys.modules["slow_module"].identity


def test_use_inside_the_block_imports_the_module_once():
    with defer_imports("slow_module"):
        from slow_module import identity

    assert identity is sys.modules["slow_module"].identity


def test_imported_module_is_not_replaced():
    module = importlib.import_module("slow_module")

    with defer_imports("slow_module"):
        assert importlib.import_module("slow_module") is module

    assert sys.modules["slow_module"] is module
