"""Tests that a tuning run's proposal reaches an A/B test through the daily steps, and that the holdout is served."""

from contextlib import closing

import pytest

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.core.process import import_tensorflow
from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.deployment.challenger_queue import record_tuning_run
from dujour.deployment.proposal import Proposal
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_state, update_state
from dujour.operations import manual_actions
from dujour.operations.maintenance import find_releases_in_use
from dujour.pipeline.challenger_tuning import build_proposed_recipe, choose_target, propose_challenger
from dujour.pipeline.graph import build_steps
from dujour.pipeline.launchers import local
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.recommend import service
from dujour.recommend.context_loader import ContextLoader
from dujour.registry.recipes import load_recipe
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.atomic_files import serialize_record
from tests.support.helpers import GROUP_COUNT, RUN_DAY, SampleWorkspace, get_day, run_cli, run_cli_json

pytestmark = pytest.mark.slow


@pytest.fixture
def new_sample(tmp_path, monkeypatch):
    """Return a workspace with no run. Its jobs train in this process, to save importing TensorFlow for each."""
    import_tensorflow()
    from dujour_trainers.job import run_job

    monkeypatch.setattr(local, "_run_subprocess", lambda job, _: run_job(job))
    sample = SampleWorkspace(tmp_path / "sample")
    sample.initialize_workspace()
    sample.update_settings("training", recipes=[], similar="popular")
    sample.update_settings("experiment", expect_feedback=True, ramp=[])
    return sample


def run_day(workspace, day):
    ingest_sources(workspace)
    run = plan_run(workspace, EventLog.open(workspace), day)
    for step in build_steps(workspace):
        step(workspace, run)
    return read_state(workspace)


def request_lists(workspace, user_count=40):
    loader = ContextLoader(workspace)
    loader.refresh_context()
    subjects = [RequestSubject.from_user_id(f"u{user % GROUP_COUNT}-{user}") for user in range(user_count)]
    return [service.recommend_places(loader.context, subject, RecommendationQuery()) for subject in subjects]


def write_list_traffic(workspace, results, clicked_results, day):
    """Log the impressions of `results` on `day`, and a click on the first place of each of `clicked_results`."""
    rows = [row | {"timestamp": f"{day}T12:00:00Z"} for result in results for row in result.impressions]
    for result in clicked_results:
        fields = {name: result.impressions[0][name] for name in ("user_id", "place_id", "request_id")}
        rows.append(fields | {"event": "click", "timestamp": f"{day}T12:01:00Z"})
    with closing(open_journal(workspace)) as journal:
        journal.append(rows)


def test_tuned_retriever_challenges_inside_ranker_on_s3(aws_mock, new_sample):
    aws_mock.configure_workspace(new_sample)
    new_sample.update_settings("storage", lease_seconds=60)
    new_sample.write_recipe(
        "poor", model="als", regularisation=1e9, width=2, tune={"width": [8], "regularisation": [20]}
    )
    new_sample.write_recipe("ranker", sources=["poor"], steps=60, max_requests=500, tune={"inputs": []})
    new_sample.update_settings("training", recipes=["ranker"])
    workspace = new_sample.workspace
    run_day(workspace, RUN_DAY)
    manual_actions.promote_recipe(workspace, "ranker")
    step_names = [step.name for step in build_steps(workspace)]

    text, proposal = propose_challenger(workspace, budget=6)
    assert proposal, text
    new_sample.write_log(get_day(1))
    state = run_day(workspace, get_day(1))

    assert (proposal.tuned_name, proposal.overrides) == ("poor", {"width": 8, "regularisation": 20})
    assert proposal.score > 1.5 * proposal.baseline_score
    assert [step.name for step in build_steps(workspace)] == step_names
    assert [key for key in aws_mock.list_object_keys() if "/runs/tuning-" in key] == []
    assert (state.champion.name, state.running_experiment.challenger_names) == ("ranker", "ranker-tuned1")
    [source] = ReleaseRegistry(workspace).read_manifest(state.arms["challenger"].release).recipe.sources
    assert (source.name, source.settings["width"]) == ("poor-tuned1", 8)
    served = {(result.response.recipe, result.response.source) for result in request_lists(workspace)}
    assert ("ranker-tuned1", "model") in served

    manifests = ReleaseRegistry(workspace).list_manifests()
    assert state.arms["challenger"].release in find_releases_in_use(state.replace(experiment=None), manifests)
    discarded_state = state.replace(experiment=None, proposals=[])
    assert state.arms["challenger"].release not in find_releases_in_use(discarded_state, manifests)


def test_run_continues_without_failing_proposal_and_measures_lift_over_holdout(new_sample):
    new_sample.update_settings("experiment", min_users=20)
    new_sample.update_settings("improvement", holdout=0.3)
    workspace = new_sample.workspace
    proposal = Proposal(
        recipe=load_recipe("als").with_overrides({"width": 1}).as_proposal(1),
        day=RUN_DAY,
        tuned_name="als",
        overrides={"width": 1},
        metric_name="ndcg@10",
        baseline_score=0.1,
        score=0.2,
        trial_count=1,
    )
    update_state(workspace, lambda state: record_tuning_run(state, proposal, workspace.clock.now(), proposal.summary))

    workspace.paths.simulated_time.write_text(f"{get_day(1)}T02:00:00")
    state = run_day(workspace, RUN_DAY)

    assert (state.champion.day, state.experiment) == (RUN_DAY, None)
    results = request_lists(workspace, 120)
    arms = {(result.response.arm, result.impressions[0]["arm"]) for result in results}
    assert arms == {("champion", "champion"), ("holdout", "holdout")}
    status = run_cli_json(new_sample.root, "status")
    assert (status["holdout"]["share"], status["proposals"][0]["recipe"]) == (0.3, "als-tuned1")
    assert "The total lift over popular is not known yet" in run_cli(new_sample.root, "experiment", "show").stdout
    assert "There is nothing to tune" in run_cli(new_sample.root, "propose").stdout

    holdout_results = [result for result in results if result.response.arm == "holdout"]
    other_results = [result for result in results if result.response.arm != "holdout"]
    write_list_traffic(workspace, results, [*holdout_results[:10], *other_results], get_day(1))
    new_sample.write_log(get_day(1))
    workspace.paths.simulated_time.write_text(f"{get_day(2)}T02:00:00")
    run_day(workspace, get_day(1))

    result = run_cli_json(new_sample.root, "status")["holdout"]["lift"]
    assert (result["holdout"]["users"], result["others"]["users"]) == (len(holdout_results), len(other_results))
    assert result["lift"] == pytest.approx(len(holdout_results) / 10 - 1)
    assert 0 < result["interval"][0] < result["lift"]


def test_tuning_rotates_through_ranker_and_retrievers_and_accumulates_changes(sample_workspace):
    workspace = sample_workspace.workspace
    manual_actions.promote_recipe(workspace, "ranker")
    state = read_state(workspace)
    tuned_names = []
    for number in range(1, 6):
        target = choose_target(workspace, state)
        tuned_names.append(target.stage.name)
        recipe = build_proposed_recipe(target, {"weight_decay": number}, number)
        state = state.replace(champion=state.champion.replace(recipe=recipe), tuning_count=number)
        state = DeploymentState.model_validate_json(serialize_record(state))
        assert state.champion.key == recipe.key

    assert tuned_names == ["ranker", "bert", "youtube", "ranker-tuned3", "bert-tuned2"]
    stages = (state.champion.recipe, *state.champion.recipe.sources)
    weight_decays = {stage.name: stage.settings["weight_decay"] for stage in stages}
    assert weight_decays == {"ranker-tuned5": 4, "bert-tuned5": 5, "youtube-tuned3": 3}


def test_tuning_selects_best_other_recipe_if_champion_has_no_search_space(sample_workspace):
    workspace = sample_workspace.workspace
    manual_actions.promote_recipe(workspace, "popular")
    manifests = [
        manifest for manifest in ReleaseRegistry(workspace).list_manifests() if manifest.recipe.name != "popular"
    ]
    best_manifest = max(manifests, key=lambda manifest: manifest.offline.scores["ndcg@10"])
    assert choose_target(workspace, read_state(workspace)).recipe.key == best_manifest.recipe.key
