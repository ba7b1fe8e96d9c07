"""Tests of the dashboard in headless Chromium, on a local workspace and on one with a mock of S3 and a real Redis.

`assert_shows` and `read_text` check each page at desktop and phone widths.
"""

import re
import shlex
import uuid
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import httpx
import pytest

from dujour.deployment.api_keys import add_key, remove_key
from dujour.deployment.assignment import assign_arm
from dujour.deployment.run_status import StepStatus, record_log_wait
from dujour.deployment.state_store import read_state, update_state
from dujour.deployment.transitions import withdraw_champion
from dujour.monitoring.metrics import write_daily_metrics
from dujour.pipeline.steps.ingest import ingest_with_journal
from dujour.registry.releases import OfflineGateResult, ReleaseRegistry
from dujour.storage.factory import get_store
from dujour_serving.dashboard.rendering import PAGE_PATHS
from tests.support.browser import assert_shows, launch_browser, read_text
from tests.support.dashboard_sample import (
    BAD_TIME_COUNT,
    LONG_TEXT,
    MISSING_ID_COUNT,
    UNFINISHED_DAY,
    UNSAFE_TEXT,
    build_dashboard_sample,
    create_daily_metrics,
)
from tests.support.faults import fail_trigger
from tests.support.helpers import (
    RUN_DAY,
    SampleWorkspace,
    get_day,
    query_event_log,
    run_api_server,
    run_cli,
    wait_until,
)

pytestmark = pytest.mark.slow

HEALTHY_TEXT = "Nothing needs attention."


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def dashboard_sample(trained_sample, tmp_path_factory):
    return build_dashboard_sample(trained_sample, tmp_path_factory.mktemp("dashboard"))


@pytest.fixture(scope="module", params=["local", "s3"])
def api(request, dashboard_sample, tmp_path_factory):
    """Serve a copy of the sample, and yield a client that also has its `workspace` and an admin `key`."""
    sample = dashboard_sample.copy(tmp_path_factory.mktemp(request.param))
    if request.param == "s3":
        request.getfixturevalue("aws_mock_server").configure_workspace(sample)
        run_cli(sample.root, "upload")
    key = add_key(sample.workspace, "browser", "admin")
    with run_api_server(sample.root, key=key) as api:
        api.workspace = sample.workspace
        api.key = key
        yield api


@pytest.fixture
def page(browser, api):
    """Yield a logged-in page, and assert afterward that it loaded nothing from another host and logged no error."""
    credentials = {"username": "", "password": api.key}
    with closing(browser.new_context(base_url=api.url, http_credentials=credentials)) as context:
        page = context.new_page()
        requested_urls = []
        console_messages = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        yield page
    assert all(url.startswith(api.url) for url in requested_urls)
    assert console_messages == []


@contextmanager
def restore_workspace(api):
    """Undo the block's changes to the state, the releases and the records that alerts are computed from."""
    workspace = api.workspace
    store = get_store(workspace)
    registry = ReleaseRegistry(workspace)
    paths = workspace.paths
    status_paths = store.fetch_files(store.list_files(paths.step_statuses))
    contents = {path: store.read_bytes(path) for path in (*status_paths, paths.validation_results, paths.daily_metrics)}
    state = read_state(workspace)
    release_numbers = {manifest.number for manifest in registry.list_manifests()}
    try:
        yield workspace
    finally:
        store.remove_path(paths.step_statuses)
        for path, content in contents.items():
            store.update_bytes(path, lambda _, content=content: content)
        for number in {manifest.number for manifest in registry.list_manifests()} - release_numbers:
            store.remove_path(registry.get_path(number))
        if read_state(workspace).revision != state.revision:
            marker = uuid.uuid4().hex
            update_state(workspace, lambda _: state.append_change(workspace.clock.now(), marker))
            headers = {"Authorization": f"Bearer {api.key}"}
            wait_until(lambda: marker in httpx.get(f"{api.url}/v1/status", headers=headers).text)


# Unlike most of `tests.support.faults`, these add nothing to the event log, so `restore_workspace` can undo them.
def time_out_scheduled_run(workspace):
    record_log_wait(workspace, get_day(1), deadline=datetime.now(UTC))


def kill_run(workspace):
    """Store what SIGKILL leaves: a running step whose lock no process holds."""
    status = StepStatus(
        step="features", run="killed", day=get_day(1), steps=["features"], state="running", started=datetime.now(UTC)
    )
    get_store(workspace).write_record(workspace.paths.step_statuses / "features.json", status)


def roll_back_automatically(workspace):
    update_state(workspace, lambda state: withdraw_champion(state, workspace.clock.now(), "failed on 100 requests."))


def block_two_refreshes(workspace):
    registry = ReleaseRegistry(workspace)
    manifest = registry.read_manifest(read_state(workspace).champion.release)
    gate_result = OfflineGateResult(worse_than=["serving"], reason="It is worse than the serving release.")
    model_directory = workspace.root / "empty-model"
    model_directory.mkdir(exist_ok=True)
    for day in (get_day(1), get_day(2)):
        registry.publish_release(model_directory, manifest.replace(day=day, offline=gate_result), lambda path: None)
    update_state(workspace, lambda state: state.replace(day=get_day(2)))


def drop_click_rate(workspace):
    write_daily_metrics(workspace, {get_day(1): create_daily_metrics(get_day(1), click_rate=0.015)})


@pytest.mark.parametrize(
    ("inject_fault", "code", "expected_text", "expected_remedy", "expected_step_state"),
    [
        (time_out_scheduled_run, "run_timed_out", "timed out", "dujour accept", "timed out"),
        (kill_run, "run_killed", "killed in the step features", "dujour run", "killed"),
        (fail_trigger, "step_failed", "The step ingest failed", "dujour run", "failed"),
        (roll_back_automatically, "rolled_back", "rolled back automatically", "dujour dismiss", "done"),
        (block_two_refreshes, "refresh_blocked", "blocked 2 refreshes", "dujour releases", "done"),
        (drop_click_rate, "click_rate_drop", "6.6%", "dujour rollback", "done"),
    ],
)
def test_today_lists_fault_with_remedy(
    api, page, inject_fault, code, expected_text, expected_remedy, expected_step_state
):
    with restore_workspace(api) as workspace:
        inject_fault(workspace)
        page.goto("/")
    assert_shows(page, f"#attention [data-code={code}]", expected_text)
    assert_shows(page, f"#attention [data-code={code}] .remedy", expected_remedy)
    assert_shows(page, "#steps", expected_step_state)
    assert "running" not in read_text(page, "#steps")
    assert HEALTHY_TEXT not in read_text(page, "main")


def test_accept_command_on_today_works_after_timeout_and_then_disappears(api, page):
    with restore_workspace(api) as workspace:
        time_out_scheduled_run(workspace)
        page.goto("/")
        command = page.inner_text("#attention code:has-text('accept')")
        run_cli(workspace.root, *shlex.split(command)[1:])
        page.reload()
    assert_shows(page, "#attention", f"dujour run --day {get_day(1)}")
    assert "accept" not in read_text(page, "main")
    assert "timed out" not in read_text(page, "#attention")


def test_today_shows_every_serving_release_tests_and_total_lift(api, page):
    state = read_state(api.workspace)
    page.goto("/")
    assert_shows(page, "#attention", HEALTHY_TEXT)
    assert_shows(page, "#champion", "popular", f"Release {state.champion.release}", "30 hours ago")
    assert_shows(page, "#standby", f"Release {state.rollout.previous.release}", "10% of the champion's users")
    assert_shows(page, "#challenger", "bert", "50% of users")
    assert_shows(page, "#holdout", "5% of users")
    assert_shows(page, "#total-lift", "+31.0%", "+18.0% to +46.0%")
    assert_shows(page, "#tests", "bert against popular", "Ahead so far", "southern against base", "Too early to tell")


def test_monitoring_shows_metrics_by_day_and_scenario(page):
    page.goto(PAGE_PATHS["monitoring"])
    assert_shows(page, "#latest", "Mar 20, 2026", "home", "6.6%", "search")
    titles = ("Click rate", "Fallback share", "Empty lists", "Short lists", "Coverage", "Model age", "Score drift")
    assert_shows(page, "#charts", *titles, "Feature drift", "places:rating")
    click_rate_points = page.locator("svg[aria-label='Click rate'] circle")
    assert click_rate_points.count() == 2 * 28
    page.click(".tabs >> text=home")
    assert "search" not in read_text(page, "#charts")
    assert click_rate_points.all_text_contents()[-1] == "home, Mar 20: 6.6%"


def test_scenarios_page_describes_rules_and_variants(page):
    page.goto(PAGE_PATHS["scenarios"])
    assert_shows(page, "#scenario-default", "No rules")
    assert_shows(page, "#scenario-search", "At most 4 of one category", "10% of slots go to new places")
    assert_shows(page, "#scenario-home .variant >> nth=0", "Serving", "1.5 times", "Position 1: Place p5-5", "30%")
    assert_shows(page, "#scenario-home .variant >> nth=1", "Tested on 50% of users", "region = 'south'", "1.5 times")


def test_experiments_page_gives_dates_id_confidence_and_verdicts_in_words(api, page):
    model_test, variant_test = read_state(api.workspace).experiments
    page.goto(PAGE_PATHS["experiments"])
    for summary in page.locator("summary").all():
        summary.click()
    dates = ("First day Mar 16, 2026", "Planned last day Mar 29, 2026", "Days analyzed 5 of 14")
    results = ("+20.0% click rate", "6.60% over 5,000 users", "7.92%", "A win needs 7 days.", "revenue per user")
    assert_shows(page, f"#{model_test.id}", model_test.id, "Confidence level 95%", *dates, *results)
    assert_shows(page, f"#{variant_test.id}", variant_test.id, "Scenario home", "-2.0% click rate", *dates)
    assert_shows(page, f"#{model_test.id} .breakdowns", "exploratory", "returning", UNSAFE_TEXT, "+11.0% to +30.0%")
    assert_shows(page, "#ended", "youtube against popular", "Vetoed by a guardrail", "Harmed", "-25.0%", "Last day")
    assert_shows(page, "#next", "ranker", "bert-tuned1", "width = 128")
    assert not re.search(r"\bz\b|boundar", read_text(page, "main"))
    assert len({section.bounding_box()["y"] for section in page.locator("#current section").all()}) == 1


def test_models_page_shows_releases_with_their_roles(api, page):
    page.goto(PAGE_PATHS["models"])
    assert_shows(page, "main", "NDCG@10 on held-out days", "Coverage", "Training loss", "Champion", "Previous release")
    page.locator("#releases a").first.click()
    assert_shows(page, "#scores", "ndcg@10")


def test_data_page_omits_unfinished_day_from_chart_and_pages_through_days(page):
    page.goto(PAGE_PATHS["data"])
    assert_shows(page, "#checks", f"{UNFINISHED_DAY} unfinished", f"{RUN_DAY} passed")
    labels = [label for label in page.locator("#volume circle").all_text_contents() if label.startswith("events")]
    assert (len(labels), labels[-1]) == (14, "events, Mar 20: 250")
    page.click("#checks >> text=Next")
    assert_shows(page, "#checks", str(get_day(-13)))


def test_every_quarantined_row_is_reachable_and_can_be_filtered(page):
    def read_rows():
        read_text(page, "#rows")
        return page.locator("#rows tbody tr").all_inner_texts()

    def select_filter(name, label_prefix):
        value = page.get_attribute(f"#{name} option:has-text('{label_prefix}')", "value")
        page.select_option(f"#{name}", value)
        page.click("button")

    page.goto(PAGE_PATHS["data"])
    page.click("#quarantine .button")
    assert_shows(page, "#rows", UNSAFE_TEXT, "timestamp is neither")
    rows = read_rows()
    while page.locator("a:text-is('Next')").count():
        page.click("a:text-is('Next')")
        rows += read_rows()
    assert len(set(rows)) == len(rows) == BAD_TIME_COUNT + 2 * MISSING_ID_COUNT

    select_filter("reason", "place_id")
    assert len(read_rows()) == 2 * MISSING_ID_COUNT
    select_filter("file", "other.csv")
    assert [row.split()[0] for row in read_rows()] == ["other.csv"] * MISSING_ID_COUNT
    select_filter("reason", "timestamp")
    assert_shows(page, "#rows", "No quarantined row matches.")
    select_filter("file", "bad-times.csv")
    page.click("a:text-is('Last')")
    assert_shows(page, "#rows", f"Rows 101 to {BAD_TIME_COUNT} of {BAD_TIME_COUNT}")


def submit_field(page, selector, value):
    page.fill(selector, value)
    with page.expect_navigation():
        page.press(selector, "Enter")


def test_explorer_finds_places_by_name_and_tells_branches_apart(page):
    page.goto(PAGE_PATHS["explorer"])
    suggested_name = page.inner_text("#popular a >> nth=0")
    submit_field(page, "#place", suggested_name)
    assert_shows(page, "#matches, #lists >> nth=0", suggested_name)
    submit_field(page, "#place", "noodle house")
    assert_shows(page, "#matches", "2 matching places", "north", "south", "p1-1", "p1-2")
    page.click("#matches tr:has-text('south') a")
    assert_shows(page, "#lists", "This place p1-1", "Similar places", "kind 1")
    submit_field(page, "#place", "noodle north")
    assert_shows(page, "#lists", "This place p1-2")
    for name in (UNSAFE_TEXT, LONG_TEXT):
        submit_field(page, "#place", name)
        assert_shows(page, "#lists", name)
    for text in (f'"><b>{UNSAFE_TEXT}x', "p0-home"):
        submit_field(page, "#place", text)
        assert_shows(page, "#error", "No such place")
        assert page.input_value("#place") == text


def test_explorer_lists_trending_places_of_api(api, page):
    page.goto(PAGE_PATHS["explorer"])
    places = httpx.get(f"{api.url}/v1/places/trending?k=8").json()["places"]
    assert len(places) == 8
    assert_shows(page, "#trending", *(place["name"] for place in places))


def test_explorer_says_that_unknown_user_does_not_exist(page):
    page.goto(PAGE_PATHS["explorer"])
    submit_field(page, "#user", UNSAFE_TEXT)
    assert_shows(page, "#error", "No such user", UNSAFE_TEXT)
    assert not page.locator("#lists li").count()
    for user_id in ("newcomer", "u0-6"):  # Both are in the users table.
        submit_field(page, "#user", user_id)
        assert_shows(page, "#lists", "Champion")


@pytest.mark.parametrize(
    ("role", "expected_text", "expected_title"),
    [
        ("champion", "in the champion arm", "Champion"),
        ("challenger", "in the challenger arm", "Challenger"),
        ("standby", "stays on the previous release", "Previous release"),
        ("holdout", "in the holdout", "Holdout"),
    ],
)
def test_explorer_names_arm_of_user_and_marks_list_that_api_serves(api, page, role, expected_text, expected_title):
    state = read_state(api.workspace)
    user_ids = SampleWorkspace.generate_visits(RUN_DAY)["user_id"]
    user_id = next(user_id for user_id in user_ids if assign_arm(user_id, state).arm == role)
    page.goto(PAGE_PATHS["explorer"])
    submit_field(page, "#user", user_id)
    response = api.recommendations(user_id, 10)
    assert_shows(page, "#assignment", expected_text, f"{response.recipe}, release {response.release}")
    assert_shows(page, "#lists", "Latest likes", "Champion", "Previous release", "Challenger")
    assert_shows(page, "#lists .assigned h2", expected_title, "Served")
    assert page.locator("#lists .assigned li > a").all_inner_texts() == [place.name for place in response.places]
    assert page.locator("#map circle").count() == page.locator("#lists li").count()
    assert_shows(page, "#similar", user_id[:3])


def test_explorer_applies_chosen_scenario_and_logs_no_impressions(api, page):
    def list_logged_users():
        ingest_with_journal(api.workspace, events=[], places=[], users=[])
        rows = query_event_log(api.workspace, "SELECT DISTINCT user_id FROM stored_events WHERE scenario = 'home'")
        return [user_id for (user_id,) in rows]

    page.goto(PAGE_PATHS["explorer"])
    page.select_option("#scenario", "home")
    submit_field(page, "#user", "u1-1")
    is_southern = "the variant southern" in read_text(page, "#assignment")
    lists = [page.locator("#lists .assigned"), page.locator("#lists section:has-text('Variant')")]
    southern_list, base_list = lists if is_southern else reversed(lists)
    assert base_list.locator("li > a").first.inner_text() == "Place p5-5"
    assert ["· south" in text for text in southern_list.locator("li").all_inner_texts()] == [True] * 10
    base_list.locator("li > a").first.click()
    assert_shows(page, "#lists", "Similar places")
    assert page.input_value("#scenario") == "home"

    api.recommendations("u2-2", scenario="home")  # Impressions are flushed in order, so this one is the last.
    wait_until(list_logged_users)
    assert list_logged_users() == ["u2-2"]


def test_errors_are_html_pages_and_dashboard_path_redirects(api, browser):
    credentials = {"username": "", "password": "wrong"}
    with closing(browser.new_context(base_url=api.url, http_credentials=credentials)) as context:
        page = context.new_page()
        for path, expected_status, expected_text in [
            (PAGE_PATHS["explorer"], 401, "Login required"),
            ("/dashboard/absent", 404, "Page not found"),
            ("/dashboard/models/999", 404, "There is no release 999."),
            (f"{PAGE_PATHS['monitoring']}?scenario={UNSAFE_TEXT}", 404, "<script>alert(1)</script>"),
            (f"{PAGE_PATHS['data']}?page=0", 422, "Invalid request"),
            ("/dashboard", 200, "Today"),
            ("/dashboard/", 200, "Today"),
        ]:
            assert page.goto(path).status == expected_status
            assert_shows(page, "main", expected_text)
    assert httpx.get(f"{api.url}/v1/absent").json() == {"error": "Not Found"}


def test_personal_pages_require_admin_key_and_basic_auth_opens_no_api_route(api):
    def get_status_code(path, key=None, method="GET"):
        return httpx.request(method, api.url + path, auth=("", key) if key else None, timeout=60).status_code

    open_paths = [path for name, path in PAGE_PATHS.items() if name != "explorer"]
    assert {get_status_code(path) for path in open_paths} == {200}
    for path in (PAGE_PATHS["explorer"], f"{PAGE_PATHS['data']}?rows=true"):
        assert [get_status_code(path, key) for key in (None, "wrong", api.key)] == [401, 401, 200]
    assert get_status_code("/v1/features", api.key, "POST") == 401
    assert get_status_code("/", api.key, "POST") == 405
    serve_key = add_key(api.workspace, "app", "serve")
    try:
        wait_until(lambda: get_status_code("/dashboard") == 401)
        assert {get_status_code(path, serve_key) for path in open_paths} == {401}
        assert get_status_code("/", api.key) == 200
    finally:
        remove_key(api.workspace, "app")
        wait_until(lambda: get_status_code("/dashboard") != 401)
