"""Build the tables about the A/B gate."""

from functools import partial
from itertools import product
from statistics import median

from benchmarks.gate import simulate_gate_decisions, simulate_random_click_interleaving, simulate_thompson_sampling
from benchmarks.interleaving import compare_sample_sizes, compute_lists
from benchmarks.model_tables import Rows
from benchmarks.public_experiments import analyze_cookie_cats, replay_asos
from benchmarks.revenue import Effect, simulate_revenue_tests
from benchmarks.runner import BenchmarkRunner
from dujour.core.settings import ExperimentSettings

RUN_COUNT = 2000
CASES = {
    "Identical arms": {},
    "Identical, 200 users per arm": {"users": 200},
    "Identical, 20,000 users per arm": {"users": 20_000},
    "Identical, three challengers": {"challengers": 3},
    "Identical, weekly seasonality during the ramp": {"ramp": True, "weekly_seasonality": True},
    "Identical, with CUPED": {"history": True},
    **{
        f"Identical, bots that click {rate:.0%} of 500 in the {name}'s arm": {"bots": (arm, 500, rate)}
        for (arm, name), rate in product(enumerate(("champion", "challenger")), (0.9, 0))
    },
    "Identical, bots that click 0% of 100 in the champion's arm": {"bots": (0, 100, 0)},
    "Identical, bots that click 90% of 10 in the challenger's arm": {"bots": (1, 10, 0.9)},
    "+25%": {"lift": 0.25},
    "+25%, with the ramp": {"lift": 0.25, "ramp": True},
    "+10%": {"lift": 0.1},
    "+10%, with CUPED": {"lift": 0.1, "history": True},
    "-25%": {"lift": -0.25},
    "-25%, with the ramp": {"lift": -0.25, "ramp": True},
}

_FEWER_ORDERS = Effect(clicks=1.1, orders=0.75)
_CHEAPER_ORDERS = Effect(clicks=1.1, orders=1.1, order_value=0.75 / 1.1)
_BETTER = Effect(clicks=1.25, orders=1.25)
# The users per arm, the metric, the guardrail, and the label and the effect of each of the concurrent tests.
REVENUE_CASES = [
    (1000, "revenue", None, {"Identical arms": Effect()}),
    (1000, "revenue", "clicks", {"Identical, first of two at once": Effect(), "Identical, second of two": Effect()}),
    (1000, "clicks", "revenue", {"+25% clicks and revenue": _BETTER, "Identical, at once with that test": Effect()}),
    (1000, "clicks", "revenue", {"+10% clicks, -25% revenue from fewer orders": _FEWER_ORDERS}),
    (4000, "clicks", "revenue", {"+10% clicks, -25% revenue from fewer orders": _FEWER_ORDERS}),
    (4000, "clicks", "revenue", {"+10% clicks, -25% revenue from cheaper orders": _CHEAPER_ORDERS}),
]
MIN_DAYS_CASES = (3, ExperimentSettings().min_days, 14, 365)


def build_revenue_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements(
        {
            index: partial(simulate_revenue_tests, RUN_COUNT, user_count, list(effects.values()), metric, guardrail)
            for index, (user_count, metric, guardrail, effects) in enumerate(REVENUE_CASES)
        }
    )
    rows = [["Challenger", "Users per arm", "Metric", "Guardrail", "Promoted", "Vetoed", "Median last day"]]
    for (user_count, metric, guardrail, effects), summaries in zip(REVENUE_CASES, results.values(), strict=True):
        for label, summary in zip(effects, summaries, strict=True):
            fractions = (f"{summary[name]:.1%}" for name in ("promote", "veto"))
            rows.append([label, f"{user_count:,}", metric, guardrail or "", *fractions, f"{summary['day']:.0f}"])
    return rows


def build_gate_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements(
        {label: partial(simulate_gate_decisions, RUN_COUNT, **case) for label, case in CASES.items()}
    )
    return [
        ["Challenger", "Promoted", "Rejected", "Invalid", "Median last day"],
        *(
            [label, *(f"{result[name]:.1%}" for name in ("promote", "reject", "invalid")), f"{result['day']:.0f}"]
            for label, result in results.items()
        ),
    ]


def build_agreement_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements(
        {metric: partial(analyze_cookie_cats, metric) for metric in ("retention_1", "retention_7", "sum_gamerounds")}
    )
    format_estimate = "{:+.3%} ({:+.3%} to {:+.3%}), z = {:.3f}".format
    return [
        ["Cookie Cats", "dujour", "tea-tasting", "Excluded as bots"],
        *(
            [f"`{name}`", *(format_estimate(*estimate) for estimate in result.values()), str(result["dujour"][-1])]
            for name, result in results.items()
        ),
    ]


def build_replays_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements({"all": partial(replay_asos, ExperimentSettings().min_days)})["all"]
    decisions = ("promote", "hold", "reject")
    rows = [
        ["Sequential decision", *(f"Fixed horizon: {name}" for name in decisions), "Median fraction of the days used"]
    ]
    for decision in decisions:
        matches = [result for result in results if result["decision"] == decision]
        duration_cell = f"{median(result['day'] / result['days'] for result in matches):.0%}" if matches else ""
        rows.append(
            [
                f"`{decision}`",
                *(str(sum(result["final"] == name for result in matches)) for name in decisions),
                duration_cell,
            ]
        )
    return rows


def build_min_days_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements({min_days: partial(replay_asos, min_days) for min_days in MIN_DAYS_CASES})
    rows = [["`min_days`", "Promotions", "Not a significant win at the end", "Median day of promotion"]]
    for min_days, comparisons in results.items():
        promotions = [comparison for comparison in comparisons if comparison["decision"] == "promote"]
        faded_count = sum(promotion["final"] != "promote" for promotion in promotions)
        median_day = median(promotion["day"] for promotion in promotions)
        rows.append([str(min_days), str(len(promotions)), str(faded_count), f"{median_day:.0f}"])
    return rows


def build_interleaving_table(runner: BenchmarkRunner) -> Rows:
    lists = runner.run_measurements(
        {model: partial(compute_lists, model) for model in ("popular", "als", "youtube", "bert")}
    )
    header = ["`bert` against", "Days", "User bias", "Lift", "Preference", "Users: A/B", "Users: interleaving", "Ratio"]
    rows = [header]
    for model, days, has_user_bias in product(("popular", "als", "youtube"), (3, 14), (False, True)):
        result = compare_sample_sizes(lists[model], lists["bert"], days, has_user_bias)
        lifts = (f"{result[key]:+.1%}" for key in ("lift", "preference"))
        user_counts = (f"{result[key]:,.0f}" for key in ("ab", "interleaving"))
        rows.append(
            [
                f"`{model}`",
                str(days),
                "varied" if has_user_bias else "uniform",
                *lifts,
                *user_counts,
                f"{result['ab'] / result['interleaving']:.1f}",
            ]
        )
    return rows


def build_allocation_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements(
        {
            "random": partial(simulate_random_click_interleaving, RUN_COUNT),
            "thompson": partial(simulate_thompson_sampling, 100, (-0.1, 0.1)),
        }
    )
    return [
        ["Simulation", "Result"],
        [
            "Interleaving under random clicks",
            "{promote:.1%} won, {reject:.1%} lost; mean z {z:+.2f}".format(**results["random"]),
        ],
        [
            "Thompson sampling over arms of 0, -10% and +10%",
            "{gain:+.1%} clicks, against {even:+.1%} for an equal split; the best arm ends with {share:.0%}".format(
                **results["thompson"]
            ),
        ],
    ]
