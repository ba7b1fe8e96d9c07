"""A simulated city, in which each user's latent cuisine preferences and home region determine visits and clicks."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, time

import numpy as np
import pandas as pd

from dujour.client import Client
from dujour.core.answers import Event

CUISINES = (
    "Noodle",
    "Barbecue",
    "Sushi",
    "Pizza",
    "Curry",
    "Taco",
    "Bakery",
    "Coffee",
    "Vegan",
    "Seafood",
    "Burger",
    "Tapas",
)
VENUE_SUFFIXES = ("House", "Corner", "Kitchen", "Yard", "Room", "Counter", "Table", "Garden")
PLACES_PER_REGION = 120
PREFERRED_CUISINE_PROBABILITY = 0.85  # that a visit's cuisine is sampled from the user's preferences
HOME_REGION_PROBABILITY = 0.75  # that a visit is in the user's home region
RATING_PROBABILITY = 0.5

_PREFERRED_MEAN_RATING = 4.7
_OTHER_MEAN_RATING = 3
_RATING_STANDARD_DEVIATION = 0.5
_PREFERRED_CLICK_PROBABILITY = 0.2
_OTHER_CLICK_PROBABILITY = 0.02
_OTHER_REGION_CLICK_FACTOR = 0.4
_POSITION_DECAY = 0.92


class CitySimulator:
    """Generates places, visits and clicks, reproducibly for a given `seed`."""

    def __init__(self, user_count: int = 1500, place_count: int = 720, seed: int = 0) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self.region_count = max(1, place_count // PLACES_PER_REGION)
        self.user_ids = np.char.add("u", np.arange(1, user_count + 1).astype(str))
        self.place_ids = np.char.add("p", np.arange(1, place_count + 1).astype(str))

        # A cell is one cuisine in one region. Places are sorted by cell, so each cell is a contiguous range of them.
        cells = np.arange(place_count) * (self.region_count * len(CUISINES)) // place_count
        self.place_regions, self.place_cuisines = np.divmod(cells, len(CUISINES))
        self.place_popularity = rng.lognormal(0, 0.6, place_count)
        self._cumulative_popularity = np.concatenate([[0], np.cumsum(self.place_popularity)])
        self._cell_edges = self._cumulative_popularity[np.searchsorted(cells, np.arange(cells[-1] + 2))]

        self.home_region = rng.integers(self.region_count, size=user_count)
        self.preferred_cuisines = self._sample_cuisine_pairs(user_count)
        self._activity_levels = rng.lognormal(-0.18, 0.6, user_count)  # The mean is 1.

    def _sample_cuisine_pairs(self, user_count: int) -> np.ndarray:
        """Return two different cuisines for each user, with the shape [user_count, 2]."""
        first_cuisines = self._rng.integers(len(CUISINES), size=user_count)
        second_cuisines = (first_cuisines + self._rng.integers(1, len(CUISINES), user_count)) % len(CUISINES)
        return np.column_stack([first_cuisines, second_cuisines])

    def shift_preferences(self) -> None:
        """Resample the preferred cuisines of every user."""
        self.preferred_cuisines = self._sample_cuisine_pairs(len(self.user_ids))

    def build_places_table(self) -> pd.DataFrame:
        """Return the columns `place_id`, `name`, `category` and `region` of every place."""
        cuisines = np.array(CUISINES)[self.place_cuisines]
        names = [
            f"{cuisine} {VENUE_SUFFIXES[row % len(VENUE_SUFFIXES)]} {row + 1}" for row, cuisine in enumerate(cuisines)
        ]
        regions = np.char.add("District ", (self.place_regions + 1).astype(str))
        return pd.DataFrame({"place_id": self.place_ids, "name": names, "category": cuisines, "region": regions})

    def generate_positions(self) -> dict[str, np.ndarray]:
        """Return each place's `lat` and `lon`. Regions lie on a circle, next to those that their users also visit."""
        angles = 2 * np.pi * self.place_regions / self.region_count
        lat_noise, lon_noise = np.random.default_rng(0).normal(0, 0.006, (2, len(angles)))
        return {
            "lat": (37.5 + 0.025 * np.sin(angles) + lat_noise).round(5),
            "lon": (127 + 0.03 * np.cos(angles) + lon_noise).round(5),
        }

    def _is_preferred(self, user_indices: np.ndarray, place_indices: np.ndarray) -> np.ndarray:
        """Return, for each pair of a user and a place, whether the place has one of the user's preferred cuisines."""
        return np.asarray((self.preferred_cuisines[user_indices] == self.place_cuisines[place_indices, None]).any(1))

    def generate_visits(self, day: date, visits_per_user: float = 0.6) -> pd.DataFrame:
        """Return the visits of `day` in time order, `visits_per_user` on average. Half have a rating, mostly high."""
        rng = self._rng
        visit_counts = rng.poisson(visits_per_user * self._activity_levels)
        user_indices = np.repeat(np.arange(len(self.home_region)), visit_counts)
        visit_count = len(user_indices)

        preferred_cuisines = self.preferred_cuisines[user_indices, rng.integers(2, size=visit_count)]
        follows_preference = rng.random(visit_count) < PREFERRED_CUISINE_PROBABILITY
        cuisines = np.where(follows_preference, preferred_cuisines, rng.integers(len(CUISINES), size=visit_count))

        home_regions = self.home_region[user_indices]
        nearby_regions = (home_regions + rng.choice([-2, -1, 1, 2], visit_count)) % self.region_count
        regions = np.where(rng.random(visit_count) < HOME_REGION_PROBABILITY, home_regions, nearby_regions)

        # Within its cell, a place is sampled in proportion to its popularity, by inverse transform sampling.
        cells = regions * len(CUISINES) + cuisines
        cumulative_samples = rng.uniform(self._cell_edges[cells], self._cell_edges[cells + 1])
        place_indices = np.searchsorted(self._cumulative_popularity, cumulative_samples, side="right") - 1

        is_preferred = self._is_preferred(user_indices, place_indices)
        mean_ratings = np.where(is_preferred, _PREFERRED_MEAN_RATING, _OTHER_MEAN_RATING)
        ratings = np.clip(np.rint(rng.normal(mean_ratings, _RATING_STANDARD_DEVIATION)), 1, 5)
        day_start = datetime.combine(day, time(), UTC).timestamp()
        epoch_seconds = day_start + rng.integers(8 * 3600, 23 * 3600, visit_count)
        columns = {
            "user_id": self.user_ids[user_indices],
            "place_id": self.place_ids[place_indices],
            "timestamp": pd.to_datetime(epoch_seconds, unit="s"),
            "rating": np.where(rng.random(visit_count) < RATING_PROBABILITY, ratings, np.nan),
        }
        return pd.DataFrame(columns).sort_values("timestamp", kind="stable")

    def compute_click_probabilities(self, user_index: int, recommended_ids: Sequence[str]) -> np.ndarray:
        """Return the click probability of each of `recommended_ids`.

        It is higher for a preferred cuisine, the home region and an early position. It does not depend on the arm.
        """
        place_indices = np.array([int(place_id[1:]) - 1 for place_id in recommended_ids], int)
        is_preferred = self._is_preferred(np.full(len(place_indices), user_index), place_indices)
        base_probabilities = np.where(is_preferred, _PREFERRED_CLICK_PROBABILITY, _OTHER_CLICK_PROBABILITY)
        is_home_region = self.place_regions[place_indices] == self.home_region[user_index]
        region_factors = np.where(is_home_region, 1, _OTHER_REGION_CLICK_FACTOR)
        position_factors = _POSITION_DECAY ** np.arange(len(place_indices))
        return np.asarray(base_probabilities * region_factors * position_factors)

    def simulate_traffic(self, client: Client, active_fraction: float = 0.4) -> tuple[int, int]:
        """Request recommendations for `active_fraction` of the users, and post their clicks.

        Returns:
            The number of recommendation requests, and the number of accepted clicks.
        """
        user_indices = np.flatnonzero(self._rng.random(len(self.home_region)) < active_fraction)
        clicks = []
        for user_index in user_indices.tolist():
            user_id = str(self.user_ids[user_index])
            response = client.recommendations(user_id)
            recommended_ids = [place.place_id for place in response.places]
            uniform_samples = self._rng.random(len(recommended_ids))
            is_clicked = uniform_samples < self.compute_click_probabilities(user_index, recommended_ids)
            clicks += [
                Event(user_id=user_id, place_id=recommended_ids[index], event="click", request_id=response.request_id)
                for index in np.flatnonzero(is_clicked)
            ]
        return len(user_indices), client.send(clicks).accepted
