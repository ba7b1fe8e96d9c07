"""Writes four weeks of simulated orders, which end yesterday, and the restaurants to `data/`.

Each customer has a favorite cuisine and a usual price level, and orders mostly salads to the office.
"""

import shutil
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

DATA_DIRECTORY = Path(__file__).parent / "data"
TIMEZONE = ZoneInfo("America/Chicago")
CUISINES = ["Pizza", "Sushi", "Tacos", "Curry", "Salad"]
RESTAURANT_COUNT = 150
CUSTOMER_COUNT = 600
DAY_COUNT = 28
DAILY_ORDER_COUNT = 250
OFFICE_FRACTION = 0.3
SECONDS_PER_HOUR = 3600


def generate_restaurants(rng: np.random.Generator) -> pd.DataFrame:
    cuisines = np.resize(CUISINES, RESTAURANT_COUNT)
    return pd.DataFrame(
        {
            "restaurant_id": [f"r{index}" for index in range(RESTAURANT_COUNT)],
            "name": [f"{cuisine} House {index}" for index, cuisine in enumerate(cuisines)],
            "cuisine": cuisines,
            "price_level": rng.integers(1, 5, RESTAURANT_COUNT),
            "has_delivery": rng.random(RESTAURANT_COUNT) < 0.7,
        }
    )


def generate_orders(rng: np.random.Generator, restaurants: pd.DataFrame, day: pd.Timestamp) -> pd.DataFrame:
    customers = rng.integers(CUSTOMER_COUNT, size=DAILY_ORDER_COUNT)
    is_office = rng.random(DAILY_ORDER_COUNT) < OFFICE_FRACTION
    preferred_cuisines = np.where(is_office, "Salad", np.take(CUISINES, customers % 4))
    usual_price_levels = customers // 4 % 4 + 1
    is_preferred_cuisine = preferred_cuisines[:, None] == restaurants.cuisine.to_numpy()
    price_differences = np.abs(usual_price_levels[:, None] - restaurants.price_level.to_numpy())
    utilities = 5 * is_preferred_cuisine - price_differences + rng.gumbel(size=price_differences.shape)
    choices = restaurants.iloc[utilities.argmax(axis=1)]
    seconds = np.sort(rng.integers(11 * SECONDS_PER_HOUR, 22 * SECONDS_PER_HOUR, DAILY_ORDER_COUNT))
    return pd.DataFrame(
        {
            "customer_id": [f"c{customer}" for customer in customers],
            "restaurant_id": choices.restaurant_id.to_numpy(),
            "ordered_at": day + pd.to_timedelta(seconds, "s"),
            "order_value": (12 * choices.price_level.to_numpy() * rng.uniform(0.7, 1.3, DAILY_ORDER_COUNT)).round(2),
            "address_type": np.where(is_office, "office", "home"),
        }
    )


def write_data() -> None:
    rng = np.random.default_rng(0)
    shutil.rmtree(DATA_DIRECTORY, ignore_errors=True)
    (DATA_DIRECTORY / "orders").mkdir(parents=True)
    restaurants = generate_restaurants(rng)
    restaurants.to_csv(DATA_DIRECTORY / "restaurants.csv", index=False)
    yesterday = datetime.now(TIMEZONE).date() - timedelta(days=1)
    for day in pd.date_range(end=yesterday, periods=DAY_COUNT):
        orders = generate_orders(rng, restaurants, day)
        orders.to_csv(DATA_DIRECTORY / "orders" / f"{day.date()}.csv", index=False)


if __name__ == "__main__":
    write_data()
