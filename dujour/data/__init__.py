"""The event log: readers, ingest, validation, the journal and the query engines."""
