"""The schema: each column of the events, places and users tables and of their features is declared here, once.

The Parquet layout, the file readers, the row rules, the SQL column lists and the Feast views are derived from a
`Schema`. `SCHEMA` has dujour's own columns, and `Settings.schema` adds the attributes that a workspace declares.
The command line imports this module when it starts, so it imports only the standard library.
"""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from dujour.core.columns import Column, DataType, TableSchema, TextFormat, UpdateCheck, declare_columns

EventKind = Literal["visit", "like", "dislike", "impression", "click", "conversion", "follow"]
EVENT_KINDS: tuple[str, ...] = get_args(EventKind)


USER_ID = Column(
    "user_id", text_format=TextFormat.ID, header_pattern="(user|person|customer|member|visitor|account|u)(id)?"
)
PLACE_ID = Column(
    "place_id",
    text_format=TextFormat.ID,
    header_pattern="(place|venue|item|business|content|product|article|movie|store|shop|poi|restaurant)(id)?",
)
_REGION = Column(
    "region",
    text_format=TextFormat.NORMALIZED,
    header_pattern="region|city|district|area",
    update_check=UpdateCheck.CHANGED,
)

_EVENT_COLUMNS = (
    USER_ID,
    PLACE_ID,
    Column(
        "timestamp",
        DataType.TIMESTAMP,
        header_pattern="(utc|event|local|checkin|visit)?(timestamp|datetime|time|date)|ts|(created|occurred|visited)at",
    ),
    Column("event", header_pattern="(event|action|interaction)(type|name)?"),
    Column("rating", DataType.FLOAT64, header_pattern="rating|stars"),  # Its range is `logs.rating_scale`.
    Column("dwell_seconds", DataType.FLOAT64, value_range=(0, 1e9)),
    Column("session_id", text_format=TextFormat.ID, header_pattern="session(id)?"),
    Column("request_id", text_format=TextFormat.ID),
    Column("position", DataType.INT32, value_range=(0, 1e9)),
    Column("event_id", text_format=TextFormat.ID),
    Column("target_user_id", text_format=TextFormat.ID),
)
# Set on the impressions that dujour served itself, and never read from a file or a request.
SERVED_COLUMNS = TableSchema(
    "served",
    declare_columns(
        experiment=DataType.STRING,  # with `arm`, the test of models in which the impression counts
        arm=DataType.STRING,
        release=DataType.INT32,
        scenario=DataType.STRING,
        variant=DataType.STRING,  # the variant of the scenario whose rules built the list
        variant_experiment=DataType.STRING,  # with `variant_arm`, the test of variants in which the impression counts
        variant_arm=DataType.STRING,
        slot_probability=DataType.FLOAT64,  # of this place at this position, in a list with exploration
        similar_to=DataType.STRING,  # the place for which similar places were listed
        served_score=DataType.FLOAT64,
        fallback_reason=DataType.STRING,
        requested_count=DataType.INT32,  # the request's `k`, on a first page
    ),
)
SEQ = Column("seq", DataType.INT64)  # Identifies a stored event, and orders events with equal timestamps.

_PLACE_COLUMNS = (
    PLACE_ID,
    Column(
        "name",
        text_format=TextFormat.WORDS,
        header_pattern="(place|venue|item|business|product|movie)?(name|title)",
        in_event_files=True,
        is_feature=True,
        update_check=UpdateCheck.CHANGED,
    ),
    Column(
        "category",
        text_format=TextFormat.CATEGORIES,
        header_pattern="(category|genre|cuisine)(name|s)?|categories",
        in_event_files=True,
        is_feature=True,
        update_check=UpdateCheck.CHANGED,
    ),
    replace(_REGION, in_event_files=True, is_feature=True),
    Column(
        "lat",
        DataType.FLOAT64,
        value_range=(-90, 90),
        header_pattern="lat(itude)?",
        in_event_files=True,
        is_feature=True,
        update_check=UpdateCheck.MOVED,
    ),
    Column(
        "lon",
        DataType.FLOAT64,
        value_range=(-180, 180),
        header_pattern="lon(g|gitude)?|lng",
        in_event_files=True,
        is_feature=True,
        update_check=UpdateCheck.MOVED,
    ),
    Column("kind", in_event_files=True, is_feature=True, update_check=UpdateCheck.CHANGED),
    Column("provider", in_event_files=True, is_feature=True, update_check=UpdateCheck.EMPTIED),
    Column(
        "description",
        text_format=TextFormat.WORDS,
        in_event_files=True,
        is_feature=True,
        update_check=UpdateCheck.EMPTIED,
    ),
    Column("bid", DataType.FLOAT64, value_range=(0, 1e12)),
    Column("vector", text_format=TextFormat.VECTOR, update_check=UpdateCheck.EMPTIED),
    Column("opened_at", DataType.TIMESTAMP),
    Column("closed_at", DataType.TIMESTAMP, update_check=UpdateCheck.EMPTIED, fail_safe_sql="to_timestamp(1)"),
)

_USER_COLUMNS = (
    USER_ID,
    Column("age", DataType.FLOAT64, value_range=(0, 150), is_feature=True, update_check=UpdateCheck.EMPTIED),
    Column("gender", header_pattern="gender|sex", is_feature=True, update_check=UpdateCheck.CHANGED),
    _REGION,
    Column("discoverable", DataType.BOOLEAN, fail_safe_sql="false"),
)

# The features that `dujour.features` computes from the events.
_PLACE_AGGREGATES = declare_columns(
    visitors=DataType.INT64,
    visitors_7d=DataType.INT64,
    visitors_28d=DataType.INT64,
    rating=DataType.FLOAT64,
    rating_count=DataType.INT64,
    open=DataType.BOOLEAN,
    private=DataType.BOOLEAN,
    first_visits_1d=DataType.FLOAT64,
    first_visits_4d=DataType.FLOAT64,
    first_visits_16d=DataType.FLOAT64,
    first_visits_64d=DataType.FLOAT64,
    visit_count=DataType.INT64,
    repeat_visitors=DataType.INT64,
    like_count=DataType.INT64,
    days_since_first_visit=DataType.FLOAT64,
    days_since_last_visit=DataType.FLOAT64,
    hourly_visits=DataType.INT64_LIST,
    weekend_visits=DataType.INT64,
)
_USER_AGGREGATES = declare_columns(
    liked=DataType.STRING_LIST,
    liked_at=DataType.INT64_LIST,
    seen=DataType.STRING_LIST,
    mean_rating=DataType.FLOAT64,
    event_count=DataType.INT64,
    like_count=DataType.INT64,
    rating_count=DataType.INT64,
    favourite_categories=DataType.STRING_LIST,
    favourite_regions=DataType.STRING_LIST,
    home_region=DataType.STRING,
    disliked=DataType.STRING_LIST,
    visited=DataType.STRING_LIST,
    visited_at=DataType.INT64_LIST,
)


@dataclass(frozen=True)
class Schema:
    """The columns that are read into the three tables, and the tables that are derived from them."""

    events: TableSchema
    places: TableSchema
    users: TableSchema

    def use_stored_names(self) -> "Schema":
        """Return this schema with each column renamed to its `stored_name`."""
        return Schema(self.events.use_stored_names(), self.places.use_stored_names(), self.users.use_stored_names())

    @property
    def observed_place_columns(self) -> TableSchema:
        """The place columns that an events file may carry."""
        return self.places.filter_columns(lambda column: column.in_event_files)

    @property
    def event_file(self) -> TableSchema:
        """The columns that are read from an events file."""
        return self.events.add_columns(*self.observed_place_columns)

    @property
    def input_tables(self) -> tuple[TableSchema, ...]:
        """The tables that are read from the files that the `logs` settings name."""
        return self.event_file, self.places, self.users

    @property
    def stored_events(self) -> TableSchema:
        return self.events.add_columns(*SERVED_COLUMNS, SEQ)

    @property
    def place_attributes(self) -> TableSchema:
        """The place columns that are features."""
        return self.places.filter_columns(lambda column: column.is_feature)

    @property
    def user_attributes(self) -> TableSchema:
        """The user columns that are features."""
        return self.users.filter_columns(lambda column: column.is_feature)

    @property
    def place_text_columns(self) -> TableSchema:
        """The place features that the models tokenize."""
        return self.place_attributes.filter_columns(lambda column: column.text_format is TextFormat.WORDS)

    @property
    def place_features(self) -> TableSchema:
        """The feature table of places, which is the Feast view `places`."""
        return TableSchema("places", (PLACE_ID, *self.place_attributes, *_PLACE_AGGREGATES))

    @property
    def user_features(self) -> TableSchema:
        """The feature table of users, which is the Feast view `users`."""
        return TableSchema("users", (USER_ID, *_USER_AGGREGATES, *self.user_attributes))


SCHEMA = Schema(
    events=TableSchema(
        "events", _EVENT_COLUMNS, (("user_id", "session_id"), ("place_id", "target_user_id"), ("timestamp",))
    ),
    places=TableSchema("places", _PLACE_COLUMNS, (("place_id",),)),
    users=TableSchema("users", _USER_COLUMNS, (("user_id",),)),
)

OWN_COLUMN_NAMES = frozenset(name for table in SCHEMA.input_tables for name in table.names)

MAX_VISITS = 512  # The number of a user's latest visits that the `visited` feature and the journal keep.
MAX_ID_LENGTH = 256
MAX_K = 1000
MAX_DWELL_SECONDS = 1800  # Dwell time is capped, so that one page left open cannot outweigh many users.

# The names of the model and of its signatures in TensorFlow Serving.
MODEL_NAME = "dujour"
ENCODE_SIGNATURE = "encode"
TIMED_ENCODE_SIGNATURE = "encode_timed"
SCORE_SIGNATURE = "score"

NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# A vector uses one separator throughout, so that a decimal comma is never parsed as a separator.
_NUMBER_LIST_PATTERNS = [
    rf"{NUMBER_PATTERN}(?:\s*{separator}\s*{NUMBER_PATTERN})+" for separator in (",", ";", r"\|", r"\s")
]
VECTOR_PATTERN = r"^\[?\s*(?:" + "|".join(_NUMBER_LIST_PATTERNS) + r")\s*\]?$"
