"""Runs Great Expectations suites in an in-memory context, so that tasks share no files, and builds their Data Docs."""

import copy
import html
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dujour.core.deferred_imports import defer_imports
from dujour.core.process import prepare_environment

_COUNT_KEYS = ("element_count", "missing_count", "missing_percent", "unexpected_count", "unexpected_percent")
_NO_EXCEPTION = {"raised_exception": False, "exception_message": None, "exception_traceback": None}
# The expectations whose observed value describes a whole column or table. Any other may be the value of one row.
_AGGREGATE_TYPE_PATTERN = re.compile(r"^expect_table_|_(mean|stdev|sum|proportion|unique_value_count|type)(_|$)")


def import_great_expectations() -> Any:
    """Import and return Great Expectations, which takes seconds."""
    prepare_environment()
    with defer_imports("altair", "scipy.stats"):  # Only expectations about distributions use them.
        import great_expectations

    return great_expectations


def get_aggregates(result: Any) -> dict[str, Any]:
    """Return the counts and the aggregate of one expectation's `result`, without the value of any row."""
    keys = [*_COUNT_KEYS] if "unexpected_percent" in result.result else []
    if _AGGREGATE_TYPE_PATTERN.search(result.expectation_config.type):
        keys.append("observed_value")
    return {key: result.result[key] for key in keys if key in result.result}


def _prepare_for_docs(expectation: Any) -> Any:
    """Return a copy of `expectation` whose description is escaped, since Data Docs would render it as HTML."""
    escaped_expectation = copy.copy(expectation)
    escaped_expectation.description = expectation.description and html.escape(expectation.description)
    return escaped_expectation


class SuiteRunner:
    """Validates data frames, and keeps the results for Data Docs."""

    def __init__(self) -> None:
        self._gx = import_great_expectations()
        from great_expectations.data_context.types import base

        config = base.DataContextConfig(
            store_backend_defaults=base.InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
            analytics_enabled=False,
            progress_bars=base.ProgressBarsConfig(globally=False),
        )
        self._context = self._gx.get_context(project_config=config, mode="ephemeral")
        self._validations: list[tuple[Any, str, Any]] = []  # each with its suite and the name of its data

    def run_suite(
        self,
        name: str,
        expectations: Sequence[Any],
        frame: Any,
        data_name: str,
        result_format: str,
        parameters: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Validate the pandas or Spark `frame`, and return the results of the expectations that failed or raised.

        Args:
            name: The name of the suite in Data Docs.
            expectations: The suite's Expectation objects.
            frame: The data.
            data_name: The name of the data in Data Docs, which is distinct among the runs of one suite.
            result_format: The level of detail of the results, such as `BASIC`.
            parameters: The values of the suite's `$PARAMETER` references.
        """
        data_sources = self._context.data_sources
        add_source = data_sources.add_pandas if isinstance(frame, pd.DataFrame) else data_sources.add_spark
        asset = add_source(f"source-{len(self._validations)}").add_dataframe_asset(data_name)
        batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": frame})
        # The name becomes a path and unescaped HTML.
        suite = self._gx.ExpectationSuite(re.sub(r"[^\w-]", "_", name), list(map(_prepare_for_docs, expectations)))
        validation = batch.validate(suite, result_format=result_format, expectation_parameters=parameters or None)
        self._validations.append((suite, data_name, validation))
        return [result for result in validation.results if not result.success]

    def build_data_docs(self, output_directory: Path, run_name: str) -> None:
        """Write a Data Docs site of every suite that has run. It has no row's value, so none has to be erased."""
        from great_expectations.data_context.types import resource_identifiers as identifiers

        run_id = self._gx.core.RunIdentifier(run_name)
        for suite in {suite.name: suite for suite, _, _ in self._validations}.values():
            self._context.suites.add(suite)
        for suite, data_name, validation in self._validations:
            for result in validation.results:
                result.result = get_aggregates(result)
                result.exception_info = dict(_NO_EXCEPTION)  # A message may quote a value.
            validation.meta["run_id"] = run_id
            key = identifiers.ValidationResultIdentifier(
                identifiers.ExpectationSuiteIdentifier(suite.name), run_id, data_name
            )
            self._context.validation_results_store.set(key, validation)
        site_config = {
            "class_name": "SiteBuilder",
            "show_how_to_buttons": False,
            "store_backend": {"class_name": "TupleFilesystemStoreBackend", "base_directory": str(output_directory)},
            "site_index_builder": {"class_name": "DefaultSiteIndexBuilder"},
        }
        self._context.add_data_docs_site("dujour", site_config)
        self._context.build_data_docs()
        shutil.rmtree(output_directory / "static")  # 4 MB of fonts and images that no page uses
