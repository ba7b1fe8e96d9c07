"""Tests the components of `dujour up` that do not need Airflow."""

import socket
import sys
import threading

import pytest
from sqlalchemy import create_engine, text

from dujour.core.errors import DujourError
from dujour.local.airflow_sqlite import CONNECT_ARGS
from dujour.local.process_supervisor import ProcessSupervisor, find_free_port


def test_sqlite_savepoint_reads_then_writes_despite_concurrent_writer(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path / 'airflow.db'}", connect_args=CONNECT_ARGS)

    def execute_statement(statement):
        with engine.begin() as db:
            db.execute(text(statement))

    execute_statement("PRAGMA journal_mode = WAL")
    execute_statement("CREATE TABLE runs (name)")
    scheduler = threading.Thread(target=execute_statement, args=["INSERT INTO runs VALUES ('scheduled')"])
    with engine.begin() as db, db.begin_nested():
        db.execute(text("SELECT * FROM runs")).all()
        scheduler.start()
        scheduler.join(0.3)
        db.execute(text("INSERT INTO runs VALUES ('backfill')"))
    scheduler.join()
    with engine.begin() as db:
        assert db.scalars(text("SELECT name FROM runs")).all() == ["backfill", "scheduled"]


def test_supervisor_reports_failed_command_once(tmp_path):
    with ProcessSupervisor(tmp_path) as supervisor:
        with pytest.raises(DujourError, match="exited with code 1"):
            supervisor.run("once", [sys.executable, "-c", "raise SystemExit(1)"], {})
        assert supervisor.wait_until(iter([None, "done"]).__next__, "the result") == "done"


def test_wait_until_raises_on_timeout_and_when_a_child_exits(tmp_path):
    with ProcessSupervisor(tmp_path) as supervisor:
        with pytest.raises(DujourError, match="Timed out after 0 s while waiting for the API"):
            supervisor.wait_until(lambda: None, "the API", timeout_seconds=0)
        supervisor.start_process("api", [sys.executable, "-c", "raise SystemExit(3)"])
        with pytest.raises(DujourError, match="api exited with code 3"):
            supervisor.wait_until(lambda: None, "the API")


def test_find_free_port_avoids_used_default_and_rejects_used_requested_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_port = listener.getsockname()[1]
        assert find_free_port(None, used_port, "--port") != used_port
        with pytest.raises(DujourError, match=f"Cannot bind 127.0.0.1:{used_port}.*--port"):
            find_free_port(used_port, 0, "--port")
