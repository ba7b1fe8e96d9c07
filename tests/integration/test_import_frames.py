"""Tests that a step which imports a large library does not keep its tables for the rest of the run."""

import subprocess
import sys

import pytest

SCRIPT = """
import gc, weakref
from dujour.core.process import import_tensorflow, prepare_environment

class Table: ...

def run_step():
    table = Table()
    import dujour.features.feast.repository
    import great_expectations
    import_tensorflow()
    return weakref.ref(table)

prepare_environment()
reference = run_step()
gc.collect()
print(reference())
"""


@pytest.mark.slow
def test_imports_keep_no_local_variable_of_the_importing_function():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "None\n"
