"""A workspace's SQL feature views: `features/NAME.sql`, read as `NAME:column`."""
