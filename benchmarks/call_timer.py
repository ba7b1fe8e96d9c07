"""Run a training job of any release, and print the start and end times of its compiled calls as JSON.

The arguments are the job's file and its number of steps. The process exits before the export.
"""

import json
import logging
import os
import runpy
import sys
import time
from typing import Any

from tensorflow.python.eager.context import Context


def time_compiled_calls(final_step: int) -> None:
    call_times = []
    call_function = Context.call_function

    def call_and_record(*arguments: Any, **keywords: Any) -> Any:
        started_at = time.perf_counter()
        result = call_function(*arguments, **keywords)
        call_times.append((started_at, time.perf_counter()))
        return result

    def exit_at_final_step(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith(f"step {final_step},"):
            print(json.dumps(call_times), flush=True)
            os._exit(0)
        return True

    Context.call_function = call_and_record
    logging.getLogger("dujour_trainers.job").addFilter(exit_at_final_step)
    runpy.run_module("dujour_trainers", run_name="__main__")


if __name__ == "__main__":
    time_compiled_calls(int(sys.argv[2]))
