"""The packaged defaults with which each model was first released.

A recipe's key hashes the user's values over these, so it does not depend on the installed version's defaults.
Add an entry for a new model. Never edit one: that would change the key of every stored recipe of that model.
"""

from typing import Any

INITIAL_DEFAULTS: dict[str, dict[str, Any]] = {
    "als": {"width": 128, "iterations": 15},
    "bert": {"pre_norm": True, "positions": True, "layer_keep": 1.0},
    "blend": {"als_weights": [0, 2, 4, 8, 16, 32]},
    "clicks": {"sources": ["bert", "youtube"], "candidates": 40, "impression_days": 60, "weight_by_time": False},
    "ensemble": {"networks": 3, "width": 128, "layers": 1, "negatives": 1024, "transition_width": 1024},
    "gru": {"loss": "cross_entropy"},
    "latent": {"click_weight": 1, "conversion_weight": 2},
    "neumf": {"halves": "both", "candidates": 100},
    "popular": {"window_days": [7, 28, 91, 0], "region_weights": [0, 4, 16, 64]},
    "random": {},
    "ranker": {"sources": ["bert", "youtube"]},
    "sasrec": {"pre_norm": True, "positions": True, "layer_keep": 1.0},
    "topics": {"likeness": 0.5},
    "youtube": {"width": 64, "pools": 3, "hidden": [256]},
}
