"""Build the tables about serving."""

from functools import partial
from itertools import product

from benchmarks import filters, serving
from benchmarks.materialization import measure_materialization
from benchmarks.model_tables import Rows
from benchmarks.runner import BenchmarkRunner


def build_requests_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements({"all": partial(serving.measure_throughput)}, cores_per_process=2)["all"]
    format_cells = "{rate:,.0f} | {median:.1f} ms | {p99:.1f} ms | {failures}".format
    return [
        ["Request", "Requests per second", "Median", "p99", "Failed"],
        *([name, format_cells(**result)] for name, result in results.items()),
    ]


def build_recall_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements({"all": partial(serving.measure_recall)}, cores_per_process=2)["all"]
    return [["Search", "Recall@10"], *([name, f"{value:.3f}"] for name, value in results.items())]


def measure_city_filters(*, runner: BenchmarkRunner) -> dict[str, dict[str, float]]:
    return filters.measure_filters(serving.prepare_city_workspace(runner))


def build_filters_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements({"all": partial(measure_city_filters)}, cores_per_process=2)["all"]
    return filters.format_filter_rows(results)


def measure_city_scenarios(*, runner: BenchmarkRunner) -> dict[str, float]:
    return filters.measure_scenarios(serving.prepare_city_workspace(runner))


def build_scenarios_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements({"all": partial(measure_city_scenarios)}, cores_per_process=2)["all"]
    return filters.format_scenario_rows(results)


def build_switching_table(runner: BenchmarkRunner) -> Rows:
    result = runner.run_measurements({"all": partial(serving.measure_release_switching)}, cores_per_process=2)["all"]
    values = [f"{result['requests']:,}", str(result["failures"]), str(result["mixed"]), f"{result['slowest']:.1f} s"]
    header = ["Requests", "Failed", "Inconsistent", "Slowest", "Memory in GB after every fourth switch"]
    return [header, [*values, ", ".join(f"{size:.2f}" for size in result["gb"])]]


def build_materialization_table(runner: BenchmarkRunner) -> Rows:
    stores = ("SQLite", "Redis")
    cases = ((50_000, True), (50_000, False), (500_000, False))
    results = runner.run_measurements(
        {key: partial(measure_materialization, key[0], *key[1]) for key in product(stores, cases)}, cores_per_process=2
    )
    rows = [["Store", "Feast, 50,000 users", "dujour, 50,000", "Speedup", "dujour, 500,000"]]
    for store in stores:
        feast_run, dujour_run, _ = runs = [results[store, case] for case in cases]
        formatted_runs = ["{seconds:.1f} s, {gb:.2f} GB".format(**run) for run in runs]
        rows.append(
            [store, *formatted_runs[:2], f"{feast_run['seconds'] / dujour_run['seconds']:.1f}", formatted_runs[2]]
        )
    return rows
