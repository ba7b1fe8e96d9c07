"""Reads the log of an external A/B test: `day,user_id,arm,impressions`, a column per metric, and any `experiment`."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import duckdb
import numpy as np

from dujour.core.columns import AttributeType, Column, DataType, TableSchema
from dujour.core.errors import DataValidationError, UsageError
from dujour.core.schema import USER_ID
from dujour.core.settings import MAX_CHALLENGERS, ExperimentSettings, LogSettings, Metric
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.readers.attribute_values import format_column_sql
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.value_macros import install_macros, quote_literal
from dujour.data.validation import row_rules
from dujour.experiments.observations import Observations

_KEY_COLUMNS = ("day", "user_id", "arm")
_DEFAULT_EXPERIMENT_SETTINGS = ExperimentSettings()

# Data frames write integers as 12.0 or 1e+05. 1.000 and 1,000 are rejected, as they may have a thousands separator.
_PARSE_COUNT_SQL = r"""CASE WHEN NOT regexp_matches({0}, '[.,]\d\d\d$') AND parse_number({0}, 0, 1e12) % 1 = 0
    THEN parse_number({0}, 0, 1e12) END"""


def _list_value_columns(metric: Metric) -> list[Column]:
    """Return the columns that may hold `metric`: the one with its name, and then the one with that of its `value`."""
    if metric.name == "clicks":
        return [Column("clicks")]
    names = [metric.name, metric.definition.value if metric.definition else ""]
    return [Column(name, DataType.FLOAT64, attribute_type=AttributeType.NUMBER) for name in names if name]


def _build_schema(metrics: Sequence[Metric]) -> TableSchema:
    """Return the columns to read. If every metric is per user, `impressions` is optional."""
    value_columns = dict.fromkeys(column for metric in metrics for column in _list_value_columns(metric))
    required_names = [*_KEY_COLUMNS]
    if not all(metric.is_per_user for metric in metrics):
        required_names.append("impressions")
    if any(metric.name == "clicks" for metric in metrics):
        required_names.append("clicks")
    return TableSchema(
        "experiment",
        (Column("day", DataType.DATE), USER_ID, *map(Column, ("arm", "impressions", "experiment")), *value_columns),
        tuple((name,) for name in required_names),
    )


def _format_value_sql(path: Path, metric: Metric, alias: str, stored_names: Collection[str]) -> tuple[str, str]:
    """Return SQL that parses the column of `metric` as `alias`, and the WHEN clauses that reject its invalid values."""
    if metric.name == "clicks":
        checks = f"""WHEN {alias} IS NULL THEN 'clicks is not an integer without a thousands separator'
            WHEN {alias} > 0 AND impression_count = 0 THEN 'there are clicks and no impressions'"""
        return f"{_PARSE_COUNT_SQL.format('clicks')} AS {alias}", checks
    candidates = _list_value_columns(metric)
    column = next((column for column in candidates if column.stored_name in stored_names), None)
    if column is None:
        raise DataValidationError(
            f"{path} has no column for the metric {metric.name}.",
            f"Add a column named {' or '.join(candidate.name for candidate in candidates)}, or change `--metric`, "
            "`--guardrail` or their settings in [experiment].",
        )
    name = column.stored_name
    number = format_column_sql(dataclasses.replace(column, name=name), "raw_rows")
    value = f"CASE WHEN coalesce(is_present({name}), false) THEN {number} ELSE 0 END AS {alias}"
    return value, f"WHEN {alias} IS NULL THEN '{column.name} is not a number, or its separator is ambiguous'"


def _parse_rows(
    db: duckdb.DuckDBPyConnection, path: Path, metrics: Sequence[Metric], stored_names: Collection[str]
) -> None:
    """Create `parsed_rows` from `raw_rows`, with the values of `metrics` as `value_0`, `value_1` and so on."""
    fragments = [
        _format_value_sql(path, metric, f"value_{index}", stored_names) for index, metric in enumerate(metrics)
    ]
    values = ", ".join(value for value, _ in fragments)
    value_checks = " ".join(checks for _, checks in fragments)
    impression_count = _PARSE_COUNT_SQL.format("impressions") if "impressions" in stored_names else "1::DOUBLE"
    has_experiment_column = "experiment" in stored_names
    db.execute(rf"""
    CREATE TABLE days AS
    SELECT day, CASE WHEN regexp_full_match(day, '\d{{1,5}}([.,]00?)?') THEN replace(day, ',', '.')::DOUBLE::INT END
            AS integer_day,
        coalesce(
            integer_day,
            coalesce(local_day(parse_timestamp(day)), try_strptime(day, '%Y%m%d')::DATE) - DATE '1970-01-01'
        ) AS day_number
    FROM (SELECT DISTINCT day FROM raw_rows);
    CREATE TABLE parsed_rows AS
    SELECT row, experiment, user_id, lower(arm) AS arm, day_number AS day,
        {impression_count} AS impression_count, COLUMNS('^value_'),
        CASE
            WHEN malformed_text IS NOT NULL THEN {quote_literal(row_rules.MALFORMED_ROW_REASON)}
            WHEN day_number IS NULL THEN 'day is neither an integer nor an ISO date (see logs.time_format)'
            WHEN user_id IS NULL THEN 'user_id is empty'
            WHEN is_corrupted_id(user_id) THEN {quote_literal(row_rules.CORRUPTED_ID_REASON)}
            WHEN NOT coalesce(regexp_full_match(lower(arm), 'champion|challenger(\d+|[ _-]\w+)?'), false)
                THEN 'arm is not champion, challenger, or a name such as challenger2 or challenger_b'
            WHEN impression_count IS NULL THEN 'impressions is not an integer without a thousands separator'
            {value_checks}
            WHEN experiment IS NULL AND {has_experiment_column} THEN 'experiment is empty'
        END AS failure_reason
    FROM (SELECT *, {values} FROM raw_rows) LEFT JOIN days USING (day)""")


def _validate_rows(db: duckdb.DuckDBPyConnection, path: Path) -> None:
    failures = db.sql("""
        SELECT min(row), failure_reason, count(*) FROM parsed_rows
        WHERE failure_reason NOTNULL GROUP BY failure_reason ORDER BY 1""").fetchall()
    if failures:
        first_row, failure_reason, row_count = failures[0]
        raise DataValidationError(
            f"{path}, row {first_row}: {failure_reason}.",
            f"Correct or remove the rows with this error ({row_count:,} in all).",
        )
    if not db.sql("FROM parsed_rows WHERE impression_count > 0 LIMIT 1").fetchall():
        raise DataValidationError(
            f"{path} has no impressions.",
            f"It needs the columns {', '.join(_KEY_COLUMNS)}, impressions and each metric.",
        )
    if db.sql("SELECT count(integer_day) NOT IN (0, count(*)) FROM days").fetchall() == [(True,)]:
        raise DataValidationError(
            f"In {path}, some days are dates and some are numbers.", "Use either dates or integers in the column `day`."
        )


def read_experiments(
    path: Path, settings: LogSettings, experiment_config: ExperimentSettings = _DEFAULT_EXPERIMENT_SETTINGS
) -> Iterator[tuple[str | None, Observations]]:
    """Yield each experiment's name and observations, in file order, for the metrics of `experiment_config`.

    The name is None if the file has no `experiment` column. An experiment's first day is day 1, and rows with the
    same user, arm and day are summed.

    Raises:
        UsageError: If `path` is not a file.
        DataValidationError: If a row is invalid, or an experiment lacks a champion or 1 to MAX_CHALLENGERS challengers.
    """
    if not path.is_file():
        raise UsageError(f"{path} is not a file.", "Correct the path.")
    metrics = [experiment_config.get_metric(name) for name in (experiment_config.metric, *experiment_config.guardrails)]
    value_names = [f"value_{index}" for index in range(len(metrics))]
    value_sums = ", ".join(f"sum({name})" for name in value_names)
    has_value = " OR ".join(f"{name} <> 0" for name in value_names)
    with open_duckdb(settings.timezone, limit_memory=True) as db:
        install_macros(db, settings)
        raw_rows, column_mapping = read_rows(db, path, _build_schema(metrics), settings)
        db.register("raw_rows", raw_rows)
        _parse_rows(db, path, metrics, column_mapping.mapping)
        db.unregister("raw_rows")
        del raw_rows
        _validate_rows(db, path)
        db.execute("""
            CREATE TABLE experiments AS
            SELECT experiment, min(row) AS first_row, min(day) AS first_day, list_sort(list(DISTINCT arm)) AS arms
            FROM parsed_rows WHERE impression_count > 0 GROUP BY experiment""")
        experiments = db.sql("SELECT experiment, arms, first_row FROM experiments ORDER BY first_row").fetchall()
        table = db.sql(f"""
            SELECT first_row, dense_rank() OVER (PARTITION BY first_row ORDER BY user_id) - 1 AS user_index,
                (list_position(arms, arm) % len(arms))::TINYINT AS arm, day - first_day + 1,
                sum(impression_count), {value_sums}
            FROM parsed_rows JOIN experiments ON parsed_rows.experiment IS NOT DISTINCT FROM experiments.experiment
            WHERE impression_count > 0 OR (({has_value}) AND day >= first_day AND list_contains(arms, arm))
            GROUP BY first_row, user_id, 3, 4 ORDER BY first_row""").to_arrow_table()
    first_rows, *columns = (column.to_numpy() for column in table.columns)
    for name, arms, first_row in experiments:
        *challengers, champion = arms  # "champion" sorts after every "challenger"
        if champion != "champion" or not 0 < len(challengers) <= MAX_CHALLENGERS:
            subject = f"Experiment {name!r}" if name else path
            raise DataValidationError(
                f"{subject} has the arms {arms[:12]}.",
                f"An experiment needs a champion and from 1 to {MAX_CHALLENGERS} challengers.",
            )
        start, stop = np.searchsorted(first_rows, [first_row, first_row + 1])
        user, arm, day, impressions, responses, *guardrail_columns = (column[start:stop] for column in columns)
        guardrail_responses = dict(zip(experiment_config.guardrails, guardrail_columns, strict=True))
        yield name, Observations([champion, *challengers], user, arm, day, impressions, responses, guardrail_responses)
