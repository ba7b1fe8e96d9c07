"""Print the tables of docs/benchmarks.md. Each measurement is saved, and a saved measurement is not repeated."""

import argparse
from pathlib import Path

from benchmarks import (
    commands,
    engines,
    gate_tables,
    kills,
    kuairand,
    model_tables,
    serving_tables,
    system_tables,
    temporal,
    time_to_match,
)
from benchmarks.runner import BenchmarkRunner


def build_ranker_ablation_table(runner: BenchmarkRunner) -> model_tables.Rows:
    from benchmarks import ranker_ablation  # It imports TensorFlow, which no other table needs in this process.

    return ranker_ablation.build_ablation_table(runner)


def build_unattended_table(runner: BenchmarkRunner) -> model_tables.Rows:
    from benchmarks import unattended  # It imports the whole pipeline.

    return unattended.build_unattended_table(runner)


# The keys are the values of `--only` and, capitalized, the printed headings.
TABLES = {
    "speed": time_to_match.build_speed_table,
    "records": model_tables.build_records_table,
    "quality": model_tables.build_quality_table,
    "similar": model_tables.build_similar_users_table,
    "ablation": model_tables.build_ablation_table,
    "scale": model_tables.build_scale_table,
    "models": system_tables.build_models_table,
    "published": system_tables.build_published_table,
    "headlines": system_tables.build_headlines_table,
    "kuairand": kuairand.build_kuairand_table,
    "temporal": temporal.build_discovery_table,
    "next-visit": temporal.build_next_visit_table,
    "retail-attributes": temporal.build_retail_attributes_table,
    "ranker-ablation": build_ranker_ablation_table,
    "cold": system_tables.build_cold_start_table,
    "stages": system_tables.build_stages_table,
    "gate": gate_tables.build_gate_table,
    "agreement": gate_tables.build_agreement_table,
    "replays": gate_tables.build_replays_table,
    "revenue": gate_tables.build_revenue_table,
    "min-days": gate_tables.build_min_days_table,
    "interleaving": gate_tables.build_interleaving_table,
    "allocation": gate_tables.build_allocation_table,
    "unattended": build_unattended_table,
    "requests": serving_tables.build_requests_table,
    "recall": serving_tables.build_recall_table,
    "filters": serving_tables.build_filters_table,
    "scenarios": serving_tables.build_scenarios_table,
    "switching": serving_tables.build_switching_table,
    "materialising": serving_tables.build_materialization_table,
    "engines": engines.build_engines_table,
    "commands": commands.build_commands_table,
    "kills": kills.build_kills_table,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds the data sets")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES), help="the tables to print")
    parser.add_argument("--results", type=Path, default=Path("benchmark-results"), help="where measurements are saved")
    options = parser.parse_args()
    runner = BenchmarkRunner(options.data.resolve(), options.results.resolve())
    for name in options.only:
        header, *rows = TABLES[name](runner)
        lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
        print(f"\n## {name.capitalize()}\n", *lines, sep="\n", flush=True)
