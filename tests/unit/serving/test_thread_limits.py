"""Tests the import order on which a worker's thread limits depend."""

import subprocess
import sys


def test_server_module_imports_no_math_library_before_threads_are_limited():
    script = "import sys, dujour_serving.__main__; print(*sys.modules)"

    module_names = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert "dujour_serving.protocol" in module_names.split()
    assert {"numpy", "faiss", "tensorflow"}.isdisjoint(module_names.split())
