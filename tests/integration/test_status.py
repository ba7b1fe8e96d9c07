"""Tests that `dujour status` and `dujour doctor` report problems with the stored log."""

import shutil

from tests.support.helpers import SampleWorkspace, run_cli, run_cli_json


def test_status_and_doctor_report_a_held_table_and_a_lost_batch(tmp_path):
    sample = SampleWorkspace(tmp_path)
    sample.initialize_workspace()
    for category in ("food", "Unknown"):
        SampleWorkspace.generate_places().assign(category=category).to_csv(tmp_path / "places.csv", index=False)
        run_cli(sample.root, "ingest")
    [alert] = run_cli_json(sample.root, "status")["alerts"]
    assert (alert["code"], alert["parameters"]["table"]) == ("table_held", "places")
    assert "dujour accept places" in run_cli(sample.root, "status").stdout
    assert "dujour accept places" in run_cli(sample.root, "doctor", exit_code=1).stdout

    shutil.rmtree(sample.workspace.paths.data / "logs" / "000002")
    [alert] = run_cli_json(sample.root, "status")["alerts"]
    assert alert["code"] == "record_unreadable"
    log_error = alert["text"].partition("workspace. ")[2]
    assert "missing" in log_error
    assert log_error in run_cli(sample.root, "doctor", exit_code=1).stdout
