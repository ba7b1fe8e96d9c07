"""Real logs, cut at one time into a training part and a test period."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

ONE_DAY = pd.Timedelta(days=1)
MIN_LIKED_RATING = 4
EVENT_COLUMNS = ["user_id", "place_id", "timestamp"]

Tables = tuple[pd.DataFrame, pd.DataFrame]  # the events, with UTC timestamps, and the places


@dataclass(frozen=True)
class TemporalSplit:
    """`later_events` follow `train_events` in time order. Those with `is_target` are to be predicted."""

    train_events: pd.DataFrame
    places: pd.DataFrame
    later_events: pd.DataFrame
    timezone: str = "UTC"
    users: pd.DataFrame | None = None
    attributes: tuple[str, ...] = ()  # the values of `init --attribute`


def _read_yelp(directory: Path) -> Tables:
    names = {"business_id": "place_id", "city": "region"}
    reviews = pd.read_csv(directory / "yelp-restaurants/reviews.csv.gz").rename(columns=names)
    restaurants = pd.read_csv(directory / "yelp-restaurants/restaurants.csv.gz").rename(columns=names)
    reviews = reviews[reviews["timestamp"] < 2e9]  # Some rows are dated 2069 or later.
    reviews["timestamp"] = pd.to_datetime(reviews["timestamp"], unit="s", utc=True)
    return reviews, restaurants[["place_id", "category", "region"]]


def _read_nyc(directory: Path) -> Tables:
    names = {"user": "user_id", "venue_id": "place_id", "category_name": "category"}
    checkins = pd.read_csv(directory / "foursquare-nyc/checkins.csv.gz", dtype={"user": str}).rename(columns=names)
    checkins["timestamp"] = pd.to_datetime(checkins["utc_date_time"], utc=True)
    return checkins[EVENT_COLUMNS], checkins[["place_id", "category", "lat", "lon"]]


def _read_deskdrop(directory: Path) -> Tables:
    names = {"personId": "user_id", "contentId": "place_id"}
    table = pd.read_csv(directory / "deskdrop/interactions.csv.gz", dtype=dict.fromkeys(names, str))
    table = table.rename(columns=names).assign(timestamp=pd.to_datetime(table["timestamp"], unit="s", utc=True))
    return table[EVENT_COLUMNS], table[["place_id"]]


def _read_retail(directory: Path) -> Tables:
    lines = pd.read_parquet(directory / "online-retail/invoices.parquet")
    purchases = lines[lines["Quantity"] > 0].rename(columns={"CustomerID": "user_id", "StockCode": "place_id"})
    purchases["timestamp"] = pd.to_datetime(purchases["InvoiceDate"], utc=True)
    return purchases[EVENT_COLUMNS], purchases[["place_id"]]


# Name -> the reader, the first day of the test period, and its length in days.
DISCOVERY_DATASETS: dict[str, tuple[Callable[[Path], Tables], str, int]] = {
    "yelp": (_read_yelp, "2021-11-21", 56),
    "nyc": (_read_nyc, "2013-01-18", 28),
    "deskdrop": (_read_deskdrop, "2017-01-31", 28),
    "retail": (_read_retail, "2011-11-24", 14),
}


def load_discovery_split(directory: Path, name: str, validation: bool) -> TemporalSplit:
    """Return a split whose targets are first visits with no low rating, by users who have such a visit in training.

    With `validation`, the period is the one before the test period.
    """
    read_tables, first_day, day_count = DISCOVERY_DATASETS[name]
    events, places = read_tables(directory)
    events = events.dropna(subset=["user_id", "place_id"]).drop_duplicates().sort_values("timestamp", kind="stable")
    cutoff = pd.Timestamp(first_day, tz="UTC") - validation * day_count * ONE_DAY
    events = events[events["timestamp"] < cutoff + day_count * ONE_DAY]
    is_train = events["timestamp"] < cutoff
    is_liked = events.get("rating", pd.Series(MIN_LIKED_RATING, events.index)) >= MIN_LIKED_RATING
    has_history = events["user_id"].isin(events["user_id"][is_train & is_liked])
    is_target = is_liked & has_history & ~events.duplicated(["user_id", "place_id"])
    places = places.drop_duplicates("place_id", keep="last")
    train_places = places[places["place_id"].isin(events["place_id"][is_train])]
    return TemporalSplit(events[is_train], train_places, events.assign(is_target=is_target)[~is_train])


def add_retail_attributes(split: TemporalSplit, directory: Path) -> TemporalSplit:
    """Add each product's median `price` and each customer's last `country`, from the invoices before the cutoff."""
    lines = pd.read_parquet(directory / "online-retail/invoices.parquet")
    is_train = pd.to_datetime(lines["InvoiceDate"], utc=True) <= split.train_events["timestamp"].max()
    purchases = lines[is_train & (lines["Quantity"] > 0)].dropna(subset="CustomerID")
    prices = purchases.groupby("StockCode")["UnitPrice"].median()
    countries = purchases.sort_values("InvoiceDate", kind="stable").groupby("CustomerID")["Country"].last()
    return replace(
        split,
        places=split.places.assign(price=split.places["place_id"].map(prices)),
        users=pd.DataFrame({"user_id": countries.index, "country": countries.to_numpy()}),
    )


def load_next_visit_split(directory: Path, validation: bool) -> TemporalSplit:
    """Return GETNext's split of the New York check-ins, with STHGCN's test targets.

    With `validation`, the targets are the last check-ins of the validation part's trajectories, which a gap of a day
    separates.
    """
    checkins = pd.read_parquet(directory / "next-poi-nyc/checkins.parquet")
    checkins["timestamp"] = pd.to_datetime(checkins["timestamp"], unit="s", utc=True)
    if validation:
        checkins = checkins[checkins["split"] != "test"].copy()
        continues_trajectory = checkins.groupby("user_id")["timestamp"].diff() < ONE_DAY
        is_continued = continues_trajectory.groupby(checkins["user_id"]).shift(-1, fill_value=False)
        checkins["is_target"] = continues_trajectory & ~is_continued
    is_train = checkins["split"] == "train"
    places = checkins.loc[is_train, ["place_id", "category", "lat", "lon"]].drop_duplicates("place_id")
    later_events = checkins.loc[~is_train, [*EVENT_COLUMNS, "is_target"]]
    return TemporalSplit(checkins.loc[is_train, EVENT_COLUMNS], places, later_events, "America/New_York")
