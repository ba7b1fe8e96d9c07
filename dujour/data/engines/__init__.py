"""The engines that run queries over the whole log: DuckDB and Spark."""
