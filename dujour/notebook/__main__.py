"""The entry point of the subprocess of `call_in_worker`."""

import sys
from pathlib import Path

from dujour.notebook.worker_process import execute_call

execute_call(Path(sys.argv[1]))
