"""The journal, which buffers posted events and served lists until an ingest reads them."""
