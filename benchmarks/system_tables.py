"""Build the tables that cover every model, and the systems other than Naver Place's."""

import json
from functools import partial
from itertools import product
from statistics import mean
from typing import Any

from benchmarks.buzzvil import ARMS, measure_latencies, run_three_arm_experiment
from benchmarks.cold_start import evaluate_cold_start
from benchmarks.headlines import evaluate_winner_prediction
from benchmarks.model_tables import BUDGETS_BY_DATASET, SEEDS, Rows, format_ndcg_cell
from benchmarks.runner import BenchmarkRunner
from benchmarks.training import train_and_evaluate

MODELS = (
    "random",
    "topics",
    "popular",
    "als",
    "neumf",
    "latent",
    "youtube",
    "gru",
    "sasrec",
    "bert",
    "blend",
    "clicks",
)
# Each entry is a data set, a model, its setting overrides, and the published result.
PUBLISHED: list[tuple[str, str, dict[str, Any], str]] = [
    ("ml-1m", "gru", {}, "NDCG@10 0.1648"),
    ("ml-1m", "neumf", {}, "sampled HR@10 0.709"),
    ("ml-1m", "neumf", {"halves": "factors"}, ""),
    ("ml-1m", "neumf", {"halves": "perceptron"}, ""),
    ("ml-1m", "als", {}, ""),
    ("ml-1m", "youtube", {}, ""),
    ("beauty", "youtube", {}, ""),
]


def _format_label(model: str, overrides: dict[str, Any]) -> str:
    return ", ".join([f"`{model}`", *(f"`{key} = {json.dumps(value)}`" for key, value in overrides.items())])


def build_models_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements(
        {
            (dataset, model): partial(train_and_evaluate, dataset, model, 60)
            for model, dataset in product(MODELS[::-1], BUDGETS_BY_DATASET)
        }
    )
    return [
        ["Model", *BUDGETS_BY_DATASET],
        *(
            [f"`{model}`", *(format_ndcg_cell([results[dataset, model]]) for dataset in BUDGETS_BY_DATASET)]
            for model in MODELS
        ),
    ]


def build_published_table(runner: BenchmarkRunner) -> Rows:
    runs = {
        index: partial(
            train_and_evaluate, dataset, model, BUDGETS_BY_DATASET[dataset], overrides=overrides, sampled=True
        )
        for index, (dataset, model, overrides, _) in enumerate(PUBLISHED)
    }
    pairs = zip(PUBLISHED, runner.run_measurements(runs).values(), strict=True)
    return [
        ["Dataset", "Model", "NDCG@10", "Sampled HR@10", "Published"],
        *(
            [
                dataset,
                _format_label(model, overrides),
                format_ndcg_cell([run]),
                f"{run['sampled']:.3f}",
                published_result,
            ]
            for (dataset, model, overrides, published_result), run in pairs
        ),
    ]


def build_headlines_table(runner: BenchmarkRunner) -> Rows:
    methods = {"TF-IDF with ridge regression": [("ridge", 0)], "`clicks`": list(product(["clicks"], SEEDS))}
    results = runner.run_measurements(
        {
            pair: partial(evaluate_winner_prediction, pair[0], seed=pair[1])
            for pairs in methods.values()
            for pair in pairs
        }
    )

    def format_cell(accuracies: list[float]) -> str:
        return f"{mean(accuracies):.1%}" + f" ({min(accuracies):.1%} to {max(accuracies):.1%})" * (len(accuracies) > 1)

    return [
        [
            "Accuracy in picking the winner",
            "All {pairs:,} pairs".format(**results["ridge", 0]),
            f"The {results['ridge', 0]['unseen pairs']:,} with two unseen headlines",
        ],
        *(
            [label, *(format_cell([results[pair][subset] for pair in pairs]) for subset in ("all", "unseen"))]
            for label, pairs in methods.items()
        ),
    ]


def build_cold_start_table(runner: BenchmarkRunner) -> Rows:
    variants = [
        ("latent", {}),
        ("latent", {"text": False}),
        ("latent", {"categories": False}),
        ("bert", {}),
        ("random", {}),
    ]
    results = runner.run_measurements(
        {
            _format_label(*variant): partial(evaluate_cold_start, variant[0], overrides=variant[1])
            for variant in variants
        }
    )
    return [
        ["Model", "AUC", "NDCG@10"],
        *([label, f"{result['auc']:.3f}", f"{result['ndcg']:.3f}"] for label, result in results.items()),
    ]


def build_stages_table(runner: BenchmarkRunner) -> Rows:
    cities = {"Without topics": False, "With topics": True}
    runs = runner.run_measurements(
        {city: partial(run_three_arm_experiment, with_topics) for city, with_topics in cities.items()}
    ).values()
    latency_results = runner.run_measurements(
        {city: partial(measure_latencies, with_topics) for city, with_topics in cities.items()}, cores_per_process=2
    ).values()

    def format_decision(analysis: dict[str, Any]) -> str:
        low, high = analysis["interval"]
        upper_bound = "no limit" if high is None else f"{high:+.0%}"
        return (
            f"{analysis['lift']:+.0%} ({low:+.0%} to {upper_bound}), `{analysis['decision']}` on day {analysis['day']}"
        )

    analyses_by_arm = zip(
        *(sorted(run["looks"], key=lambda analysis: ARMS.index(analysis["arm"])) for run in runs), strict=True
    )
    names = {f"`{arm}`": arm for arm in ARMS} | {"Oracle": "best"}
    return [
        ["", *cities],
        *(
            ["Gate: `{arm}` against `{against}`".format(**analyses[0]), *map(format_decision, analyses)]
            for analyses in analyses_by_arm
        ),
        *(
            [f"{label}: click rate, AUC", *("{rate:.2%}, {auc:.3f}".format(**run["expected"][arm]) for run in runs)]
            for label, arm in names.items()
        ),
        [
            "`clicks`: mean predicted and true click probability",
            *("{:.3f}, {:.3f}".format(*run["expected"]["clicks"]["calibration"]) for run in runs),
        ],
        [
            "Median latency: `clicks`, `bert`",
            *(
                f"{latency['clicks']:.2f} ms, {latency['bert']:.2f} ms: {latency['clicks'] / latency['bert']:.1f} times"
                for latency in latency_results
            ),
        ],
    ]
