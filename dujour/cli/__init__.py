"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import errno
import sys

from dujour.cli import asking, daily, experiments, keys, operating, servers, starting, tuning  # noqa: F401  (each adds its commands)
from dujour.cli.shell import app
from dujour.core.errors import DujourError
from dujour.core.process import log_to_stderr


def _workspace_first(arguments: list[str]) -> list[str]:
    """`-C DIR` may also come after the command."""
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    at = options.index("-C") if "-C" in options[:-1] else 0
    return arguments[at : at + 2] + arguments[:at] + arguments[at + 2 :]


def main() -> None:
    log_to_stderr()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(_workspace_first(sys.argv[1:]), prog_name="dujour")
    except DujourError as error:
        print(f"Error: {error.cause}\n{error.remedy}".strip(), file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        remedy = "Free some space, and run it again." if error.errno == errno.ENOSPC else ""
        print(f"Error: {error}\n{remedy}".strip(), file=sys.stderr)
        sys.exit(1)
