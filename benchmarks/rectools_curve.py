"""Train one of RecTools' transformers, and print its held-out NDCG@10 against the training time, as JSON.

It runs in an environment of its own. The clock covers reading the files, building the model and training, and stops for
imports and for scoring. It is the CPU time of one thread, or with `--gpu` the wall-clock time.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytorch_lightning as lightning
import torch
from rectools.dataset import Dataset
from rectools.models import HSTUModel, SASRecModel
from rectools.models.nn.transformers.ligr import LiGRLayers

# Name -> the class and its fixed arguments. These data sets' timestamps carry no time for HSTU to attend to.
MODELS = {
    "SASRec": (SASRecModel, {}),
    "eSASRec": (SASRecModel, {"transformer_layers_type": LiGRLayers}),
    "HSTU": (HSTUModel, {"relative_time_attention": False, "lightning_module_kwargs": {"logits_t": 0.05}}),
}


class LearningCurveCallback(lightning.Callback):
    """Scores the model at `point_count` equal intervals of `budget_seconds`, and then stops the training."""

    def __init__(self, budget_seconds: float, point_count: int, read_clock: Callable[[], float]) -> None:
        self.interval_seconds = budget_seconds / point_count
        self.point_count = point_count
        self.read_clock = read_clock
        self.start_time = read_clock()
        self.points = []
        self.compute_ndcg = None

    def __deepcopy__(self, memo: dict) -> "LearningCurveCallback":
        return self  # RecTools copies its trainer

    def on_train_batch_end(self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: Any) -> None:
        elapsed_seconds = self.read_clock() - self.start_time
        if elapsed_seconds >= (len(self.points) + 1) * self.interval_seconds:
            self.points.append({"seconds": elapsed_seconds, "ndcg": self.compute_ndcg(), "epoch": module.current_epoch})
            print(self.points[-1], file=sys.stderr, flush=True)
            module.train()
            trainer.should_stop = len(self.points) >= self.point_count
            self.start_time = self.read_clock() - elapsed_seconds


def _read_split(directory: Path, validation: bool) -> tuple[Dataset, pd.DataFrame]:
    """Return the training data with the places' categories, and each user's last event, or the one before it."""
    events = pd.read_csv(directory / "events.csv.gz").rename(columns={"place_id": "item_id"})
    events = events.assign(datetime=pd.to_datetime(events["timestamp"], unit="s"), weight=1)
    events = events.sort_values("datetime", kind="stable")
    if validation:
        events = events[events.duplicated("user_id", keep="last")]
    is_training = events.duplicated("user_id", keep="last")
    places = pd.read_csv(directory / "places.csv.gz")
    categories = pd.DataFrame({"id": places["place_id"], "feature": "category"})
    categories = categories.assign(value=places["category"].str.split("|")).explode("value").dropna()
    categories = categories[categories["id"].isin(events["item_id"][is_training])]
    dataset = Dataset.construct(events[is_training], item_features_df=categories, cat_item_features=["category"])
    return dataset, events[~is_training]


def measure_learning_curve(options: argparse.Namespace) -> list[dict[str, float]]:
    torch.set_num_threads(1)
    lightning.seed_everything(0, verbose=False)
    device = "cuda" if options.gpu else "cpu"
    torch.zeros(1, device=device)  # Starting the device is not timed.
    torch.set_float32_matmul_precision("high" if options.gpu else "highest")
    curve = LearningCurveCallback(options.seconds, options.points, time.monotonic if options.gpu else time.process_time)
    dataset, held_out = _read_split(options.directory, options.validation)
    trainer_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    model_class, fixed_arguments = MODELS[options.model]
    model = model_class(
        **fixed_arguments,
        **options.settings,
        recommend_torch_device=device,
        get_trainer_func=lambda: lightning.Trainer(
            accelerator=device, max_epochs=-1, callbacks=[curve], **trainer_options
        ),
    )

    def compute_ndcg() -> float:
        model.is_fitted = True
        hits = model.recommend(held_out["user_id"], dataset, 10, filter_viewed=True).merge(held_out)
        return (1 / np.log2(hits["rank"] + 1)).sum() / len(held_out)

    curve.compute_ndcg = compute_ndcg
    model.fit(dataset)
    return curve.points


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory of one data set")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("settings", type=json.loads, help="the model's arguments, as JSON")
    parser.add_argument("seconds", type=float, help="the training time")
    parser.add_argument("--points", type=int, default=1, help="the number of times that the model is scored")
    parser.add_argument("--validation", action="store_true", help="remove each user's last event first")
    parser.add_argument("--gpu", action="store_true")
    print(json.dumps(measure_learning_curve(parser.parse_args())))
