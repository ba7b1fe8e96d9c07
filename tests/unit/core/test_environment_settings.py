"""`DUJOUR__SECTION__KEY` variables override the settings file."""

import pytest

from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace


@pytest.fixture
def root(tmp_path):
    (tmp_path / "dujour.toml").write_text('[training]\nseed = 7\n[logs]\ncolumns = {user_id = "person"}\n')
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("TRAINING__RECIPES", '["bert"]', ["bert"]),
        ("TRAINING__RECIPES", "[]", []),
        ("TRAINING__BUDGET", "1.5", 1.5),
        ("LOGS__RATING_SCALE", "[0, 10]", (0, 10)),
        ("LOGS__COLUMNS", '{"place_id": "Venue"}', {"place_id": ["Venue"]}),
        ("LOGS__EVENTS", "[ab]/*.csv", "[ab]/*.csv"),
        ("LOGS__PLACES", "2026", "2026"),
        ("LOGS__USERS", "", ""),
        ("SERVING__HOSTS", "api.example", ["api.example"]),
        ("SERVING__HOSTS", "[::1]", ["[::1]"]),
        ("SERVING__BARRED_CATEGORIES", "18", ["18"]),
        ("SAGEMAKER__SPOT", "false", False),
        ("SPARK__CONFIG", '{"spark.driver.maxResultSize": "1g"}', {"spark.driver.maxResultSize": "1g"}),
    ],
)
def test_variable_overrides_one_setting(root, monkeypatch, name, text, expected):
    monkeypatch.setenv(f"DUJOUR__{name}", text)
    settings = Workspace.open(root).settings
    section, key = name.lower().split("__")
    assert getattr(getattr(settings, section), key) == expected
    assert settings.training.seed == 7


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("TRAINING__RECIPES", "[bert", "training.recipes"),
        ("TRAINING__SEDE", "1", "sede"),
        ("TRAIN__SEED", "1", "train"),
    ],
)
def test_invalid_variable_raises_error_naming_setting(root, monkeypatch, name, text, message):
    monkeypatch.setenv(f"DUJOUR__{name}", text)
    with pytest.raises(UsageError, match=f"(?i){message}"):
        Workspace.open(root)
