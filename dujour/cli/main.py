"""The command line. Each command imports what it needs when it runs, so that `--help` is fast."""

import sys

# Importing these modules registers their commands.
from dujour.cli import (  # noqa: F401
    api_keys,
    deployment,
    evaluate,
    experiment,
    experiment_analysis,
    init,
    maintenance,
    monitoring,
    pipeline,
    recommend,
    serve,
    tune,
)
from dujour.cli.options import app
from dujour.core.errors import DujourError, detect_disk_full_error
from dujour.core.process import install_sigterm_handler, log_to_stderr, prepare_environment, reduce_gc_frequency


def _move_workspace_option(arguments: list[str]) -> list[str]:
    """Return `arguments` with `-C DIR` first, so that the option is also accepted after the command."""
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    index = options.index("-C") if "-C" in options[:-1] else 0
    return arguments[index : index + 2] + arguments[:index] + arguments[index + 2 :]


def main() -> None:
    prepare_environment()
    reduce_gc_frequency()
    log_to_stderr()
    install_sigterm_handler()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(_move_workspace_option(sys.argv[1:]), prog_name="dujour")
    except (DujourError, ModuleNotFoundError, OSError) as exception:
        if isinstance(exception, DujourError):
            error = exception
        elif isinstance(exception, ModuleNotFoundError):
            error = DujourError(
                f"This command cannot run, because `{exception.name}` is not installed.",
                "Run it in the Airflow image, or install dujour with all its dependencies.",
            )
        else:
            error = detect_disk_full_error(str(exception)) or DujourError(str(exception))
        print(f"Error: {error.cause}\n{error.hint}".strip(), file=sys.stderr)
        sys.exit(error.exit_code)
