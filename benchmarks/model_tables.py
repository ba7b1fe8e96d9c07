"""Build the tables about model quality, training speed and scale. Each function runs the measurements that it needs."""

from functools import partial
from itertools import product
from statistics import mean
from typing import Any

from benchmarks.runner import BenchmarkRunner
from benchmarks.scale import NAVER_SIZE, profile_daily_run
from benchmarks.training import train_and_evaluate

Rows = list[list[str]]

SEEDS = range(3)
MAX_REPEATED_RUN_SECONDS = 180
BUDGETS_BY_DATASET = {"ml-1m": 900, "beauty": 180, "yelp": 180, "nyc": 180}
RECORD_RECIPES = {"ml-1m-timed": "sasrec", "beauty": "ensemble", "yelp": "ensemble"}
RECORD_BUDGET_SECONDS = 300
# Each entry is a label, the data sets on which the overrides matter most, and the overrides.
ABLATIONS: list[tuple[str, str, dict[str, Any]]] = [
    ("Defaults", "ml-1m beauty yelp nyc nyc-by-time", {}),
    ("No SVD initialization", "ml-1m beauty", {"spectral_scale": 0}),
    ("Earlier likes count as negatives", "ml-1m", {"skip_liked": False}),
    ("Uniform negatives", "ml-1m", {"negative_power": 0}),
    ("Negatives sampled by the square root of popularity", "beauty yelp", {"negative_power": 0.5}),
    ("The dropout rate for dense data", "beauty", {"dropout": 0.1}),
    ("No rows with causal attention", "ml-1m", {"backward_share": 0}),
    ("The last place masked at the same rate as the rest", "beauty", {"last_mask_share": 0.3}),
    ("No categories", "beauty nyc", {"categories": False}),
    ("No regions", "nyc", {"regions": False}),
    ("No geographic anchors", "nyc", {"landmarks": False}),
    ("No trend", "nyc nyc-by-time", {"trend": False}),
    ("Sequence length 128", "ml-1m", {"max_length": 128}),
    ("Post-norm instead of Naver's pre-norm", "ml-1m", {"pre_norm": False}),
    ("No position bias, as at Naver", "ml-1m", {"positions": False}),
    ("Mean-pooled user embedding, as at Naver", "ml-1m", {"mean_taste": True}),
    ("Naver's `tiny`", "ml-1m", {"size": "tiny"}),
    ("Naver's `mini`", "ml-1m", {"size": "mini"}),
    ("Naver's `mini_small`", "ml-1m", {"size": "mini_small"}),
    ("Naver's `mini_small` with layer dropping", "ml-1m", {"size": "mini_small", "layer_keep": 0.5}),
]


def format_ndcg_cell(runs: list[dict[str, Any]]) -> str:
    scores = [run["ndcg"] for run in runs]
    spread = f" ({min(scores):.4f} to {max(scores):.4f})" if len(runs) > 1 else ""
    return f"{mean(scores):.4f}{spread} in {mean(run['seconds'] for run in runs):.0f} s"


def build_records_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements(
        {
            dataset: partial(train_and_evaluate, dataset, recipe, RECORD_BUDGET_SECONDS)
            for dataset, recipe in RECORD_RECIPES.items()
        }
    )
    return [
        ["Dataset", "Recipe", "NDCG@10"],
        *(
            [f"`{dataset}`", f"`{RECORD_RECIPES[dataset]}`", format_ndcg_cell([run])]
            for dataset, run in results.items()
        ),
    ]


def _build_default_measurement(dataset: str, model: str, seed: int) -> partial:
    return partial(
        train_and_evaluate,
        dataset,
        model,
        BUDGETS_BY_DATASET.get(dataset, 180),
        seed=seed,
        similar=seed == 0 and model != "popular",
    )


def build_quality_table(runner: BenchmarkRunner) -> Rows:
    models = ("popular", "als", "bert", "blend")
    networks = ("bert", "blend")
    first_runs = runner.run_measurements(
        {pair: _build_default_measurement(*pair, 0) for pair in product(BUDGETS_BY_DATASET, models)}
    )
    seeds = {
        (dataset, model): SEEDS if model in networks and round(run["seconds"]) < MAX_REPEATED_RUN_SECONDS else SEEDS[:1]
        for (dataset, model), run in first_runs.items()
    }
    results = runner.run_measurements(
        {(*pair, seed): _build_default_measurement(*pair, seed) for pair in seeds for seed in seeds[pair]}
    )
    return [
        ["Model", *BUDGETS_BY_DATASET],
        *(
            [
                f"`{model}`",
                *(
                    format_ndcg_cell([results[dataset, model, seed] for seed in seeds[dataset, model]])
                    for dataset in BUDGETS_BY_DATASET
                ),
            ]
            for model in models
        ),
    ]


def build_similar_users_table(runner: BenchmarkRunner) -> Rows:
    datasets = (*BUDGETS_BY_DATASET, "city")
    models = ("als", "blend", "bert")
    results = runner.run_measurements(
        {pair: _build_default_measurement(*pair, 0) for pair in product(datasets, models)}
    )

    def build_row(label: str, model: str, method: str = "vectors", group: str = "lift") -> list[str]:
        metrics = [results[dataset, model]["similar"][method] for dataset in datasets]
        lifts = (f"{dataset_metrics[group]:.2f}" if group in dataset_metrics else "" for dataset_metrics in metrics)
        return [label, *lifts, f"{metrics[-1]['same taste']:.1%}" if group == "lift" else ""]

    groups = [group for group in results["beauty", "bert"]["similar"]["vectors"] if group != "lift"]
    return [
        ["Similarity", *datasets, "city: same cuisines"],
        build_row("Jaccard", "bert", "jaccard"),
        *(build_row(f"`{model}`", model) for model in models),
        *(build_row(f"`bert`, users with {group.split()[1]} likes", "bert", group=group) for group in groups),
    ]


def build_ablation_table(runner: BenchmarkRunner) -> Rows:
    def build_measurement(dataset: str, overrides: dict[str, Any]) -> partial:
        options = {"by_time": True} if dataset.endswith("-by-time") else {"similar": dataset == "ml-1m"}
        return partial(
            train_and_evaluate,
            dataset.removesuffix("-by-time"),
            "bert",
            60,
            overrides=overrides,
            validation=True,
            **options,
        )

    results = runner.run_measurements(
        {
            (label, dataset): build_measurement(dataset, overrides)
            for label, datasets, overrides in ABLATIONS
            for dataset in datasets.split()
        }
    )
    datasets = ABLATIONS[0][1].split()
    rows = [["`bert`", *datasets, "ml-1m: similar users' lift"]]
    for label, _, _ in ABLATIONS:
        scores = (
            f"{results[label, dataset]['ndcg']:.4f}" if (label, dataset) in results else "" for dataset in datasets
        )
        dense_result = results.get((label, "ml-1m"))
        rows.append([label, *scores, f"{dense_result['similar']['vectors']['lift']:.2f}" if dense_result else ""])
    return rows


def build_scale_table(runner: BenchmarkRunner) -> Rows:
    sizes = [tuple(round(count / divisor) for count in NAVER_SIZE) for divisor in (10, 1)]
    runs = runner.run_measurements(
        {size: partial(profile_daily_run, *size) for size in sizes}, cores_per_process=2
    ).values()
    steps, recipes = (list(next(iter(runs))[part]) for part in ("steps", "ndcg"))
    return [
        ["Step", *("{:,} users, {:,} places, {:,} events".format(*size) for size in sizes)],
        *([step, *("{seconds:.0f} s, {gb:.1f} GB".format(**run["steps"][step]) for run in runs)] for step in steps),
        *([f"NDCG@10 of `{recipe}`", *(f"{run['ndcg'][recipe]:.3f}" for run in runs)] for recipe in recipes),
    ]
