"""Tests the TensorFlow Serving config file, without a model server."""

import subprocess
import sys

import pytest
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from dujour.core.settings import ServingSettings, Settings
from dujour.core.workspace import Workspace
from dujour.deployment.tf_serving_config import sync_config


def create_workspace(root, **serving_settings):
    return Workspace.create(root, Settings(serving=ServingSettings(**serving_settings)))


def parse_config(workspace):
    return text_format.Parse(workspace.paths.tf_serving_config.read_text(encoding="utf-8"), ModelServerConfig())


def test_sync_config_lists_each_version_once_and_escapes_base_path(tmp_path):
    base_path = '/models/"café" versions: 99\\x'
    labels = {"champion": 7, "similar": 7, "previous": 3}
    workspace = create_workspace(tmp_path, model_server_path=base_path)
    sync_config(workspace, labels)
    [model] = parse_config(workspace).model_config_list.config
    assert (model.base_path, dict(model.version_labels)) == (base_path, labels)
    assert list(model.model_version_policy.specific.versions) == [3, 7]


@pytest.mark.parametrize("old_text", ["", "model_config_list {", "model_config_list {}"])
def test_sync_config_replaces_unusable_file_with_empty_model_list(tmp_path, old_text):
    workspace = create_workspace(tmp_path, model_server="127.0.0.1:1")  # Without labels, no connection is opened.
    workspace.paths.data.mkdir(exist_ok=True)
    workspace.paths.tf_serving_config.write_text(old_text)
    sync_config(workspace, {})
    assert parse_config(workspace) == text_format.Parse("model_config_list {}", ModelServerConfig())


def test_manual_actions_do_not_import_tensorflow():
    script = "import sys, dujour.operations.manual_actions; print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
