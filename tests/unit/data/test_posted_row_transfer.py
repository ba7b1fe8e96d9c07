"""Tests the posted rows that `dujour upload` copies between journals."""

from contextlib import closing

from dujour.data.journal.factory import open_journal
from dujour.operations.workspace_transfer import _copy_posted_data
from dujour.pipeline.steps.ingest import ingest_with_journal
from tests.support.helpers import create_workspace as create_empty_workspace
from tests.unit.data.test_posted_rows import create_workspace, ingest_places, put_rows


def test_copied_row_has_value_that_later_file_changed(tmp_path):
    source = create_workspace(tmp_path)
    target = create_empty_workspace(tmp_path / "target")
    put_rows(source, "places", {"a": {"name": "Posted", "price": 5}})
    ingest_with_journal(source)
    ingest_places(source, "place_id,name,price\na,Alpha,9\nb,Beta,2\n")

    _copy_posted_data(source, target)

    with closing(open_journal(target)) as journal:
        [row] = journal.read_rows_after(0)
    assert row.values == {"place_id": "a", "name": "Posted", "number__price": 9}
