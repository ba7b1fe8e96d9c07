"""Tests of the checkpoint files."""

import numpy as np

from dujour_trainers.training.checkpoint import Checkpoint


def test_each_save_has_a_new_filename_and_the_latest_is_restored(tmp_path):
    filenames = []
    for step in range(11):
        Checkpoint(tmp_path / "bert.0a1b.checkpoint", 60).save_variables([np.zeros(1)], f"step {step}", step)
        filenames += [path.name for path in tmp_path.iterdir()]

    assert len(filenames) == len(set(filenames)) == 11
    assert Checkpoint(tmp_path / "bert.0a1b.checkpoint", 60).restore_variables([]) == ("step 10", 10)
    assert not Checkpoint(tmp_path / "bert.2c3d.checkpoint", 60).path.exists()
