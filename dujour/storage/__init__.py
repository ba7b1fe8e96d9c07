"""Where a workspace's files are stored: a local directory or S3, with atomic writes and leases."""
