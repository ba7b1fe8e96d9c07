"""Compares the metrics of a server with the alert rules."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

ALERTS_PATH = Path(__file__).parents[2] / "infra" / "prometheus" / "alerts.yml"


def assert_alert_series_exist(metrics_text):
    """Assert that `metrics_text` has each series, with each label, that an alert selects."""
    families = text_string_to_metric_families(metrics_text)
    labels_by_name = {sample.name: sample.labels for family in families for sample in family.samples}
    selectors = re.findall(r"(dujour_\w+)(\{.*?\})?", ALERTS_PATH.read_text())
    assert selectors
    for name, matchers in selectors:
        assert name in labels_by_name
        assert set(re.findall(r"(\w+)=", matchers)) <= labels_by_name[name].keys()
