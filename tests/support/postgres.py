"""Runs a real PostgreSQL server on loopback, with its data in a temporary directory."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from dujour.local.process_supervisor import find_free_port
from tests.support.helpers import wait_until

USER = "reader"
PASSWORD = "s3cret@/:%word"
_UNPRIVILEGED_USER = "nobody"  # PostgreSQL refuses to run as root.


class PostgresServer:
    def __init__(self, port):
        self.port = port

    def format_url(self, password):
        return f"postgresql://{USER}:{password}@127.0.0.1:{self.port}/postgres"

    def connect(self, *, autocommit=True):
        return psycopg.connect(
            host="127.0.0.1", port=self.port, user=USER, password=PASSWORD, dbname="postgres", autocommit=autocommit
        )

    def execute(self, statement):
        with self.connect() as connection:
            connection.execute(statement)

    def is_ready(self):
        with suppress(psycopg.OperationalError), self.connect():
            return True
        return False


def _find_program_directory():
    """Return the directory of `initdb`, which Debian does not put on the PATH."""
    paths = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    initdb_path = next(filter(None, paths), None)
    if not initdb_path:
        pytest.skip("PostgreSQL is not installed.")
    return Path(initdb_path).resolve().parent


@contextmanager
def run_postgres():
    """Yield a PostgresServer that requires PASSWORD. Its time zone is not UTC, as on many real servers."""
    program_directory = _find_program_directory()
    # pytest's temporary directories are accessible only to their owner.
    with tempfile.TemporaryDirectory(prefix="postgres-") as directory:
        options = {"cwd": directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:
            shutil.chown(directory, _UNPRIVILEGED_USER)
            options["user"] = _UNPRIVILEGED_USER
        password_path = Path(directory, "password")
        password_path.write_text(PASSWORD)
        password_path.chmod(0o644)
        initdb_options = ["--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [program_directory / "initdb", "data", f"--username={USER}", f"--pwfile={password_path}", *initdb_options],
            check=True,
            **options,
        )
        server = PostgresServer(find_free_port(None, 0, "--port"))
        settings = {
            "port": server.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "fsync": "off",
            "timezone": "America/Los_Angeles",
        }
        arguments = [
            program_directory / "postgres",
            "-D",
            "data",
            *(f"--{name}={value}" for name, value in settings.items()),
        ]
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL, **options) as process:
            try:
                wait_until(server.is_ready, timeout=30)
                yield server
            finally:
                process.send_signal(signal.SIGINT)
