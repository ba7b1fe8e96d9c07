"""Tests of the data that the offline gate scores models on, and of the models that it rejects."""

import json
import subprocess
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dujour.core.process import build_module_command
from dujour.core.settings import SparkSettings
from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.deployment.state_store import read_state
from dujour.evaluation.snapshot_writer import SnapshotWriter
from dujour.evaluation.splits import split_by_time
from dujour.features.compute import FeatureSource
from dujour.inference.loaded_model import LoadedModel
from dujour.pipeline.launchers.local import run_local_job
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.recommend.candidates import RequestContext
from dujour.registry.artifacts import EVAL_MODEL
from dujour.registry.recipes import Recipe, load_recipe
from dujour.registry.releases import ReleaseRegistry
from dujour.snapshot.training_job import MODEL_DIRECTORY, TrainingJob
from tests.support.helpers import GROUP_COUNT, RUN_DAY, USER_COUNT, SampleWorkspace, create_workspace, get_day, run_cli
from tests.support.second_stage import score_all_places


def build_event(user_id, place_id, event, timestamp, request_id=None):
    return {"user_id": user_id, "place_id": place_id, "event": event, "timestamp": timestamp, "request_id": request_id}


def build_served_impression(user_id, place_id, timestamp, request_id):
    return build_event(user_id, place_id, "impression", timestamp, request_id) | {"arm": "champion", "release": 1}


def append_to_journal(workspace, events):
    with closing(open_journal(workspace)) as journal:
        journal.append(events)


def split_log(workspace, engine):
    """Return the whole log's feature source, its features at the end of `RUN_DAY`, and the offline gate's split."""
    log = EventLog.open(workspace)
    feature_source = FeatureSource(engine, log, list(log.days), workspace.settings)
    features = feature_source.compute_features(workspace.clock.get_day_end(RUN_DAY))
    return feature_source, features, split_by_time(feature_source, workspace, RUN_DAY, features)


def ingest_and_split(root, events, spark_master=""):
    """Ingest `events` and return the split. Ten old likes of user `u` keep `events` under half of the log."""
    workspace = create_workspace(root)
    old_likes = [build_event("u", f"old{index}", "visit", str(get_day(-40))) for index in range(10)]
    append_to_journal(workspace, [*old_likes, *events])
    ingest_sources(workspace)
    workspace = Workspace(root, workspace.settings.replace(spark=SparkSettings(master=spark_master)))
    with open_engine(workspace.settings) as engine:
        return split_log(workspace, engine)[2]


def read_manifests(workspace):
    return {manifest.recipe.name: manifest for manifest in ReleaseRegistry(workspace).list_manifests()}


@pytest.mark.parametrize("spark_master", ["", pytest.param("local[1]", marks=pytest.mark.long)])
def test_split_time_keeps_only_organic_likes_as_targets(tmp_path, spark_master):
    served_places = ("cited", "uncited_click", "revisited", "uncited_visit", "visited_first")
    events = [build_served_impression("u", place_id, f"{RUN_DAY} 10:00", "list") for place_id in served_places]
    events += [
        build_event("u", "cited", "like", f"{RUN_DAY} 09:59", "list"),  # the client's clock is behind
        build_event("u", "uncited_click", "click", f"{RUN_DAY} 10:01"),
        build_event("u", "revisited", "click", f"{RUN_DAY} 10:01", "list"),
        build_event("u", "revisited", "visit", f"{RUN_DAY} 19:00"),
        build_event("u", "uncited_visit", "visit", f"{RUN_DAY} 19:00"),
        build_event("u", "visited_first", "visit", f"{RUN_DAY} 08:00"),
        build_event("u", "visited_first", "click", f"{RUN_DAY} 10:01", "list"),
        build_event("u", "app_list", "impression", f"{RUN_DAY} 10:00", "search"),
        build_event("u", "app_list", "click", f"{RUN_DAY} 10:01", "search"),
        build_served_impression("u", "late_click", f"{get_day(-2)} 10:00", "old list"),
        build_event("u", "late_click", "click", f"{RUN_DAY} 10:01"),
    ]
    [targets] = ingest_and_split(tmp_path, events, spark_master).held_out["targets"].to_pylist()
    assert sorted(targets) == ["app_list", "late_click", "uncited_visit", "visited_first"]


@pytest.mark.parametrize(("organic_days", "cutoff_day", "user_count"), [([], -1, 0), ([-2], -3, 1)])
def test_split_time_widens_only_for_organic_likes(tmp_path, organic_days, cutoff_day, user_count):
    events = [build_event("u", "organic", "visit", f"{get_day(day)} 12:00") for day in organic_days]
    for day in range(-5, 1):
        events.append(build_served_impression("u", f"p{day}", f"{get_day(day)} 10:00", str(day)))
        events.append(build_event("u", f"p{day}", "click", f"{get_day(day)} 10:01", str(day)))
    split = ingest_and_split(tmp_path, events)
    assert (split.last_day, len(split.held_out)) == (get_day(cutoff_day), user_count)


@pytest.mark.slow
def test_run_gives_the_serving_model_no_credit_for_clicks_on_its_lists(sample_workspace):
    run_cli(sample_workspace.root, "promote", "bert")
    sample_workspace.update_settings("training", recipes=[], similar="popular")
    previous_manifest = read_manifests(sample_workspace.workspace)["popular"]
    model = LoadedModel(ReleaseRegistry(sample_workspace.workspace).get_path(previous_manifest.number) / EVAL_MODEL)
    top_places = model.place_ids.take(np.argsort(-model.place_vectors[:, -1])[:3]).to_pylist()
    events = []
    for user in range(USER_COUNT):
        user_id = f"u{user % GROUP_COUNT}-{user}"
        events += [
            build_served_impression(user_id, place_id, f"{get_day(1)} 10:00", user_id) for place_id in top_places
        ]
        events.append(build_event(user_id, top_places[user % 3], "click", f"{get_day(1)} 10:01", user_id))
    append_to_journal(sample_workspace.workspace, events)
    sample_workspace.write_log(get_day(1), 100)
    run_cli(sample_workspace.root, "run", "--day", get_day(1))
    refreshed = read_manifests(sample_workspace.workspace)["popular"]
    assert refreshed.offline.scores["ndcg@10"] < 1.5 * previous_manifest.offline.scores["ndcg@10"]
    assert refreshed.day == get_day(1)
    assert refreshed.offline.passed


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    """Return the workspace and the output of a first run with no time to train, in which every place is blocked."""
    sample = SampleWorkspace(tmp_path_factory.mktemp("short-run") / "sample")
    sample.initialize_workspace()
    sample.update_settings("training", recipes=["bert", "youtube"])
    sample.write_recipe("bert", steps=1)
    sample.update_settings("serving", barred_categories=["food"])
    return sample.workspace, run_cli(sample.root, "run", "--day", RUN_DAY, "--budget", 0.01).stderr


@pytest.mark.slow
def test_run_trains_for_the_minimum_step_count_whatever_the_budget(short_run):
    workspace, output = short_run
    assert read_manifests(workspace)["youtube"].training.get("steps", 0) >= 40
    assert "youtube: The budget of 0.01 s allows too few steps" in output


@pytest.mark.slow
def test_run_keeps_an_untrained_network_from_every_role(short_run):
    workspace, output = short_run
    state = read_state(workspace)
    assert "bert" not in {arm.recipe.name for arm in state.arms.values()}
    assert state.champion.recipe.name == "popular"
    assert "Raise or remove `steps`" in output


@pytest.mark.slow
def test_offline_gate_lists_no_place_of_a_blocked_category(short_run):
    workspace, _ = short_run
    assert read_manifests(workspace)["popular"].offline.scores["ndcg@10"] == 0


@pytest.fixture
def click_workspace(tmp_path):
    """Return a workspace whose users visit low-numbered places, and whose sessions click high-numbered ones."""
    rng = np.random.default_rng(0)
    (tmp_path / "logs").mkdir()
    for day in map(get_day, range(-7, 1)):
        visits = pd.DataFrame({"user_id": rng.integers(400, size=400), "place_id": rng.geometric(0.1, 400) % 40})
        impressions = pd.DataFrame({"session_id": np.arange(150).repeat(8), "place_id": np.arange(1200) * 7 % 40})
        clicks = impressions[rng.random(1200) < np.where(impressions["place_id"] >= 25, 0.3, 0.03)]
        for event, rows in {"visit": visits, "impression": impressions, "click": clicks}.items():
            rows = rows.reindex(columns=["user_id", "session_id", "place_id"])
            rows.assign(event=event, timestamp=f"{day} 12:00").to_csv(tmp_path / f"logs/{day}-{event}.csv", index=False)
    run_cli(tmp_path, "init", ".", "--events", tmp_path / "logs")
    return Workspace.open(tmp_path)


@pytest.mark.long
def test_run_passes_a_click_model_that_is_better_on_impressions_and_worse_on_likes(click_workspace):
    sample = SampleWorkspace(click_workspace.root)
    sample.write_recipe("clicks", sources=["popular"], steps=60)
    sample.update_settings("training", recipes=["clicks"], similar="popular")
    run_cli(sample.root, "run", "--day", RUN_DAY)
    manifests = read_manifests(sample.workspace)
    clicks = manifests["clicks"].offline
    popular = manifests["popular"].offline
    assert clicks.scores["ndcg@10"] < popular.scores["ndcg@10"] / 2
    assert clicks.passed, clicks.reason
    assert clicks.scores["user_auc"] > 0.65 > popular.scores["user_auc"]
    assert popular.beats == []


@pytest.mark.long
@pytest.mark.usefixtures("shared_job_server")
def test_click_evaluation_model_does_not_depend_on_popularity_after_the_cutoff(click_workspace):
    root = click_workspace.root
    snapshot = root / "snapshot"
    ingest_sources(click_workspace)
    with open_engine(click_workspace.settings) as engine:
        feature_source, features, split = split_log(click_workspace, engine)
        writer = SnapshotWriter(feature_source, click_workspace, [load_recipe("clicks")], root / "cache")
        writer.write_snapshot(snapshot, features, RUN_DAY, split.held_out_days, probe=split)

    def run_job(name, model, sources, **settings):
        source_recipes = [Recipe(name=source.name, model="popular") for source in sources]
        recipe = Recipe(name=model, model=model, settings=settings, sources=source_recipes)
        paths = {"snapshot": snapshot, "out": root / name, "tensorboard": root / f"{name}-curves"}
        job = TrainingJob(**paths, recipe=recipe, seed=0, budget=0, threads=1, sources=sources, is_source=not sources)
        run_local_job(job)
        return root / name

    source = run_job("source", "popular", [])
    outputs = [run_job("original", "clicks", [source], steps=40)]
    original_scores = score_all_places(outputs[0] / MODEL_DIRECTORY, snapshot, RequestContext())
    column_index = features.places.column_names.index("visitors")
    changed_places = features.places.set_column(column_index, "visitors", pa.array(np.arange(40) * 1000))
    pq.write_table(changed_places, snapshot / "places.parquet")
    outputs.append(run_job("changed", "clicks", [source], steps=40))

    def predict_scores(output, stage, snapshot_directory):
        return score_all_places(output / stage, snapshot_directory, RequestContext())

    assert np.array_equal(*(predict_scores(output, EVAL_MODEL, snapshot / EVAL_MODEL) for output in outputs))
    assert not np.allclose(original_scores, predict_scores(outputs[1], MODEL_DIRECTORY, snapshot))


@pytest.mark.parametrize(("values", "problem"), [({"widht": 8}, "widht: unknown key"), ({"layers": 0}, "layers: ")])
def test_doctor_and_run_reject_an_invalid_recipe_before_any_work(tmp_path, values, problem):
    sample = SampleWorkspace(tmp_path / "sample")
    sample.initialize_workspace()
    sample.write_recipe("bert", **values)
    assert problem in run_cli(sample.root, "doctor", exit_code=1).stdout
    assert problem in run_cli(sample.root, "run", exit_code=2).stderr
    assert not (sample.workspace.paths.runs).exists()


def test_trainer_reports_a_version_mismatch_before_parsing_the_job(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps({"version": "99.0", "new_field": 1}))
    assert subprocess.run(build_module_command("dujour_trainers", tmp_path / "job.json"), check=False).returncode == 2
    assert "the job has version 99.0" in (tmp_path / "job.error").read_text()
