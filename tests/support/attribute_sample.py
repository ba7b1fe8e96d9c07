"""A workspace whose planted preferences depend on attributes and on the request context.

A user visits only the places of one price level. Users on the family plan visit places with the tag `kids`, and in
the rain everyone visits indoor places. Orders at premium places are larger, but not more frequent.
"""

import numpy as np
import pandas as pd

from tests.support.helpers import RUN_DAY, SECONDS_PER_DAY, SampleWorkspace, get_day, run_cli

PLACE_COUNT = 384
UNVISITED_PLACE_COUNT = 48  # the last ones
USER_COUNT = 600
DAY_COUNT = 14
VISITS_PER_DAY = 300

ATTRIBUTES = {
    "places": {
        "price_level": "number",
        "is_indoor": "boolean",
        "is_premium": "boolean",
        "tags": "categories",
        "listed_at": "timestamp",
    },
    "users": {"plan": "category", "joined_at": "timestamp"},
    "events": {"weather": "category", "party_size": "number", "order_value": "number"},
    "context": ["party_size"],
    "weight": "order_value",
}
FEATURE_VIEWS = {
    "place_orders": "SELECT place_id, count(*) AS total FROM events WHERE event = 'visit' GROUP BY place_id",
    "user_orders": "SELECT user_id, avg(party_size) AS party FROM events GROUP BY user_id",
    "pair_orders": "SELECT user_id, place_id, count(*) AS total FROM events GROUP BY user_id, place_id",
}


def generate_places():
    """Return the places, by id. Their attributes are independent of each other."""
    numbers = np.arange(PLACE_COUNT)
    return pd.DataFrame(
        {
            "price_level": 1 + numbers % 3,
            "is_indoor": numbers // 3 % 2 == 1,
            "tags": np.where(numbers // 6 % 2, "wifi|kids", "wifi"),
            "is_premium": numbers // 12 % 2 == 1,
            "listed_at": pd.Timestamp(get_day(-400)) + pd.to_timedelta(numbers * 7 % 300, "D"),
        },
        pd.Index([f"p{number}" for number in numbers], name="place_id"),
    )


def generate_users():
    """Return the users, by id, with the `price_level` of their places, which is not an attribute."""
    numbers = np.arange(USER_COUNT + 2)  # The last two have no events.
    return pd.DataFrame(
        {
            "price_level": 1 + numbers % 3,
            "plan": np.where(numbers % 2, "family", "single"),
            "joined_at": pd.Timestamp(get_day(-400)) + pd.to_timedelta(numbers % 97, "D"),
        },
        pd.Index([f"u{number}" for number in numbers], name="user_id"),
    )


def generate_events():
    """Return the visits. Each follows an impression of its place and of three random ones."""
    rng = np.random.default_rng(0)
    places = generate_places()[:-UNVISITED_PLACE_COUNT]
    users = generate_users()[:USER_COUNT]
    ids_by_kind = places.groupby(["price_level", "is_indoor", places["tags"].str.contains("kids")]).groups
    rows = []
    for seconds in np.sort(rng.integers(DAY_COUNT * SECONDS_PER_DAY, size=DAY_COUNT * VISITS_PER_DAY)):
        user = users.iloc[rng.integers(USER_COUNT)]
        weather = rng.choice(["rain", "sun"])
        place_id = rng.choice(ids_by_kind[user["price_level"], weather == "rain", user["plan"] == "family"])
        request = {
            "user_id": user.name,
            "timestamp": pd.Timestamp(get_day(1 - DAY_COUNT)) + pd.Timedelta(seconds=seconds),
            "weather": weather,
            "party_size": rng.integers(1, 5),
        }
        shown_ids = dict.fromkeys([place_id, *rng.choice(places.index, 3)])
        rows += [request | {"place_id": shown_id, "event": "impression"} for shown_id in shown_ids]
        order_value = 80 if places.loc[place_id, "is_premium"] else 10
        rows.append(request | {"place_id": place_id, "event": "visit", "order_value": order_value})
    return pd.DataFrame(rows)


def build_attribute_sample(root):
    """Return a workspace after one run of `ranker`, `clicks` and their retriever `youtube`."""
    sample = SampleWorkspace(root)
    root.mkdir()
    generate_events().to_csv(root / "events.csv", index=False)
    generate_places().to_csv(root / "places.csv")
    generate_users().drop(columns="price_level").to_csv(root / "users.csv")
    source_options = [text for name in ("events", "places", "users") for text in (f"--{name}", root / f"{name}.csv")]
    attribute_options = [
        f"--attribute={table}.{name}={attribute_type}"
        for table in ("places", "users", "events")
        for name, attribute_type in ATTRIBUTES[table].items()
    ]
    run_cli(root, "init", ".", *source_options, *attribute_options)
    sample.update_settings("attributes", context=ATTRIBUTES["context"], weight=ATTRIBUTES["weight"])
    (root / "features").mkdir(exist_ok=True)
    for name, query in FEATURE_VIEWS.items():
        (root / "features" / f"{name}.sql").write_text(query)
    sample.write_recipe("youtube", steps=100)
    sample.write_recipe("ranker", steps=150, sources=["youtube"], max_requests=4000)
    sample.write_recipe("clicks", steps=200, sources=["youtube"], max_requests=500)
    sample.update_settings("training", recipes=["youtube", "ranker", "clicks"])
    run_cli(root, "run", "--day", RUN_DAY)
    return sample
