"""The section `database`: the connection through which `sql:` sources are read."""

from pydantic import Field

from dujour.core.base_model import FrozenModel


class DatabaseSettings(FrozenModel):
    """The database of the `sql:` sources in `logs`."""

    url: str = Field(
        "",
        repr=False,
        description='The URL of the database of `sql:` sources, such as "postgresql://reader:${DB_PASSWORD}@host/shop".',
    )
    connect_timeout_seconds: int = Field(10, ge=2, le=3600, description="The time limit for opening a connection.")
    statement_timeout_seconds: int = Field(600, ge=1, le=86_400, description="The time limit for each SQL statement.")
    lookback_days: int = Field(
        0,
        ge=0,
        description="The number of days before the newest stored event in which ingest looks for late and changed "
        "rows. 0 checks the whole table, so that no late row is missed.",
    )
    mirror_deletes: bool = Field(
        False,
        description="Whether an event is retracted when its row is deleted. Leave it off if old rows are purged.",
    )
