"""Checks the docs against the product: the settings reference, the links and the README's commands."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from dujour.core.settings import Settings, render_settings
from dujour.core.settings.scenarios import ScenarioSettings
from tests.support.helpers import SampleWorkspace, get_day, run_cli, run_stack_command

REPOSITORY_ROOT = Path(__file__).parents[2]
README_PATH = REPOSITORY_ROOT / "README.md"
SETTINGS_PAGE_PATH = REPOSITORY_ROOT / "docs" / "settings.md"
PAGE_PATHS = [README_PATH, REPOSITORY_ROOT / "CHANGELOG.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")  # The groups are the file and the anchor.


def read_shell_blocks(page_path):
    """Return each `sh` block of the page as a list of commands, and each command as a list of arguments."""
    blocks = re.findall(r"```sh\n(.*?)```", page_path.read_text(), re.S)
    return [[shlex.split(line, comments=True) for line in block.splitlines()] for block in blocks]


def read_anchors(page_path):
    """Return the anchor that GitHub generates for each heading of the page."""
    headings = re.findall(r"^#+ (.*)", page_path.read_text().lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def build_settings_rows():
    """Return the Markdown table row of each setting, with its default and its description."""
    settings = Settings()
    tables = {name: table for name, table in settings if name not in ("format", "scenarios")}
    rows = []
    for section, table in (tables | {"scenarios.NAME": ScenarioSettings()}).items():
        defaults = table.model_dump(mode="json")
        for key, field in type(table).model_fields.items():
            description = field.description.replace("|", r"\|")
            rows.append(f"| `{section}.{key}` | `{json.dumps(defaults[key])}` | {description} |")
    return rows


def test_settings_page_matches_settings_model():
    page_lines = SETTINGS_PAGE_PATH.read_text().splitlines()
    documented_rows = [line for line in page_lines if line.startswith("| `")]
    assert documented_rows == build_settings_rows()


def test_render_settings_comments_out_every_default():
    rendered_text = render_settings(Settings())
    defaults = Settings().model_dump(mode="json")
    empty_sections = {section: {} for section in defaults}
    assert tomllib.loads(rendered_text) == empty_sections | {"format": defaults["format"]}
    uncommented_text = re.sub(r"^# ", "", rendered_text, flags=re.M)
    assert tomllib.loads(uncommented_text) == defaults


def test_links_resolve_to_file_and_heading():
    for page_path in PAGE_PATHS:
        for file_name, anchor in RELATIVE_LINK_PATTERN.findall(page_path.read_text()):
            target_path = page_path.parent / file_name if file_name else page_path
            assert target_path.exists(), (page_path.name, file_name)
            if anchor:
                assert anchor in read_anchors(target_path), (page_path.name, anchor)


@pytest.mark.long
def test_readme_commands_serve_recommendations(tmp_path, monkeypatch):
    """The `make` commands are only dry-run, because `dujour demo` has its own test."""
    make_commands, quickstart_commands = read_shell_blocks(README_PATH)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    dry_run_outputs = [
        subprocess.check_output([*command, "--dry-run"], cwd=REPOSITORY_ROOT, env=environment, text=True)
        for command in make_commands
    ]
    assert "dujour demo" in dry_run_outputs[0]
    assert "pytest" in dry_run_outputs[1]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DUJOUR__TRAINING__BUDGET", "1")
    (tmp_path / "logs").mkdir()
    for day in map(get_day, range(-6, 1)):
        visits = SampleWorkspace.generate_visits(day).rename(columns={"place_id": "venue_id"})
        numeric_user_ids = visits.user_id.str[3:].astype(int) % 60  # The README asks for user 42.
        visits.assign(user_id=numeric_user_ids).to_csv(f"logs/{day}.csv", index=False)
    SampleWorkspace.generate_places().rename(columns={"place_id": "venue_id"}).to_csv("places.csv", index=False)

    _activate_command, init_command, run_command, up_command, curl_command = quickstart_commands
    for program, *arguments in (init_command, run_command):
        assert program == "dujour"
        run_cli(".", *arguments)
    with run_stack_command(".", *up_command[1:]) as addresses:
        curl_command = [argument.replace("http://127.0.0.1:8000", addresses["api"]) for argument in curl_command]
        assert addresses["api"] in curl_command[-1]
        response = json.loads(subprocess.check_output(curl_command))
    assert (response["source"], len(response["places"])) == ("model", 5)
