"""A workspace as a Python object."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic_core import to_jsonable_python

from dujour.core import workspace as core_workspace
from dujour.core.answers import PlaceQuery, RecommendationQuery, RequestSubject, SimilarPlacesQuery
from dujour.core.errors import NotFoundError
from dujour.notebook import worker_calls
from dujour.notebook.arguments import Ids, RunArguments, parse_arguments, parse_ids
from dujour.notebook.inputs import TableSource, stage_sources
from dujour.notebook.model_cache import ModelCache
from dujour.notebook.result_frames import build_place_frame, build_similar_user_frame
from dujour.notebook.worker_process import call_in_worker
from dujour.operations.status import describe_releases, read_status

_RELEASE_COLUMNS = ["release", "recipe", "day", "roles", "train_seconds", "passed", "reasons"]


class Workspace:
    """The settings, data and models of one recommender. `dujour.init` creates one, and `dujour.open` opens one.

    It is the directory that the commands use, and each call sees their changes. Models are loaded by the first query,
    and again after a new release. Queries log no impressions. Several threads may share the object.

    Args:
        directory: The directory that has `dujour.toml`.
        quiet: If True, progress and warnings about the data are not printed to standard error.

    Attributes:
        directory: The absolute path of the workspace.
        quiet: As the argument.

    Raises:
        UsageError: If `directory` is not a workspace, or a setting is invalid.
    """

    def __init__(self, directory: str | os.PathLike[str], *, quiet: bool = False) -> None:
        self.directory = core_workspace.Workspace.open(Path(directory).expanduser()).root
        self.quiet = quiet
        self._model_cache = ModelCache(self.directory)

    def __repr__(self) -> str:
        return f"dujour.Workspace({str(self.directory)!r})"

    def _open_workspace(self) -> core_workspace.Workspace:
        return core_workspace.Workspace.open(self.directory)

    def ingest(
        self, events: TableSource | None = None, places: TableSource | None = None, users: TableSource | None = None
    ) -> dict[str, Any]:
        """Add rows, such as a new day's events. The next `run` trains on them.

        An event that is stored already is skipped. Rows of places and users are upserted. A frame is copied into the
        workspace, and is read with the column mapping and the attributes in `dujour.toml`.

        Args:
            events: A DataFrame of events, or the path of a file, a directory or a glob.
            places: The same for places.
            users: The same for users.

        Returns:
            The report of `dujour ingest --json`, with the counts `accepted`, `quarantined` and `duplicates`.

        Raises:
            UsageError: If an argument is neither a frame nor an existing path.
            DataValidationError: If a table cannot be read, or lacks a required column.
        """
        sources = {"events": events, "places": places, "users": users}
        with stage_sources(sources, self._open_workspace().settings.logs.columns) as staged:
            arguments = (self.directory, staged.files, staged.frames)
            return call_in_worker(worker_calls.ingest_tables, *arguments, quiet=self.quiet)

    def run(self, day: date | str | None = None, *, budget: float | None = None) -> dict[str, Any]:
        """Ingest new rows, and run one day of the pipeline: validation, features, training, gates and promotion.

        A repeated call with the same data and settings does no work, and an interrupted run resumes.

        Args:
            day: The day to run. Default: the latest complete day that has events.
            budget: The maximum training time of each model, in seconds. Default: the setting `training.budget`.

        Returns:
            The result of `get_status` after the run.

        Raises:
            UsageError: If an argument, a setting or a recipe is invalid.
            DataValidationError: If the day fails validation.
            DujourError: If a step fails. The deployed models do not change.
        """
        arguments = parse_arguments(RunArguments, day=day, budget=budget)
        call_in_worker(worker_calls.run_day, self.directory, arguments.day, arguments.budget, quiet=self.quiet)
        return self.get_status()

    def recommend(
        self,
        users: Ids,
        k: int = 10,
        *,
        filter: str | None = None,
        context: Mapping[str, Any] | None = None,
        details: bool = False,
        **options: Any,
    ) -> pd.DataFrame:
        """Recommend places to each of `users`, as the API would. An unknown user gets popular places.

        Args:
            users: A user id, or an iterable of them. A number is read as its digits, and a repeated id is skipped.
            k: The number of places for each user.
            filter: A boolean SQL expression over place columns, attributes and features.
            context: The values of event attributes for these requests, such as `{"device": "ios"}`.
            details: If True, the result also has each place's name, category, region and attributes, each list's
                `source`, `reason`, `recipe` and `release`, and the fields that options such as `explain` add.
            **options: The API's other request options, such as `time`, `lat`, `lon`, `category`, `deny`,
                `include_visited`, `only_visited`, `diversity` and `scenario`.

        Returns:
            Up to `k` rows for each user, with the columns `user_id`, `rank` (from 1), `place_id` and `score`. Ids are
            strings.

        Raises:
            UsageError: If an id or an option is invalid, or `filter` or `context` names an unknown column.
            UnavailableError: If no release is deployed.
        """
        user_ids = parse_ids(users, "users")
        query = parse_arguments(RecommendationQuery, k=k, filter=filter, context=context, **options)
        serving_context = self._model_cache.load_context()
        from dujour.recommend import service  # `load_context` has imported the libraries that it needs.

        responses = {
            user_id: service.recommend_places(serving_context, RequestSubject.from_user_id(user_id), query).response
            for user_id in user_ids
        }
        return build_place_frame(responses, "user_id", "place_id", details=details)

    def find_similar_users(self, users: Ids, k: int = 10) -> pd.DataFrame:
        """Find the users whose preferences are most similar to those of each of `users`.

        Args:
            users: A user id, or an iterable of them.
            k: The number of similar users for each user.

        Returns:
            The columns `user_id`, `rank`, `similar_user_id` and `score`. A user with no known like has no rows.

        Raises:
            UsageError: If an id or `k` is invalid.
            UnavailableError: If no release is deployed.
        """
        user_ids = parse_ids(users, "users")
        k = parse_arguments(PlaceQuery, k=k).k
        serving_context = self._model_cache.load_context()
        from dujour.recommend import service

        responses = {user_id: service.find_similar_users(serving_context, user_id, k).response for user_id in user_ids}
        return build_similar_user_frame(responses)

    def find_similar_places(
        self, places: Ids, k: int = 10, *, filter: str | None = None, details: bool = False, **options: Any
    ) -> pd.DataFrame:
        """Find the places that are most similar to each of `places`.

        Args:
            places: A place id, or an iterable of them.
            k: The number of similar places for each place.
            filter: A boolean SQL expression over place columns, attributes and features.
            details: As in `recommend`.
            **options: The API's other request options, such as `user_id`, `scenario`, `category`, `lat` and `lon`.

        Returns:
            The columns `place_id`, `rank`, `similar_place_id` and `score`.

        Raises:
            UsageError: If an id or an option is invalid, or `filter` names an unknown column.
            NotFoundError: If one of `places` is unknown, private or in a barred category.
            UnavailableError: If no release is deployed.
        """
        place_ids = parse_ids(places, "places")
        query = parse_arguments(SimilarPlacesQuery, k=k, filter=filter, **options)
        serving_context = self._model_cache.load_context()
        from dujour.recommend import service

        responses = {}
        for place_id in place_ids:
            try:
                responses[place_id] = service.find_similar_places(serving_context, place_id, query).response
            except NotFoundError as error:
                raise NotFoundError(f"{place_id!r}: {error.cause}", error.hint) from None
        return build_place_frame(responses, "place_id", "similar_place_id", details=details)

    def get_status(self) -> dict[str, Any]:
        """Read what is in production.

        Returns:
            The object of `dujour status --json`, with keys such as `day`, `champion` and `refused_days`.

        Raises:
            UsageError: If a setting is invalid.
        """
        status: dict[str, Any] = to_jsonable_python(read_status(self._open_workspace()).to_dict())
        return status

    def list_releases(self) -> pd.DataFrame:
        """List the releases, oldest first.

        Returns:
            The columns `release`, `recipe`, `day`, `roles` and `train_seconds`, and the offline gate's `passed`,
            `reasons` and a column for each of its scores.

        Raises:
            UsageError: If a setting is invalid.
        """
        releases = describe_releases(self._open_workspace())
        frame = pd.DataFrame([release | release["offline"] for release in releases], columns=_RELEASE_COLUMNS)
        return frame.join(pd.DataFrame([release["offline"]["scores"] for release in releases]))

    def promote(self, recipe: str, *, scenario: str | None = None) -> dict[str, Any]:
        """Make a recipe's newest release the champion, without an A/B test.

        Args:
            recipe: The name of the recipe, or of a variant of `scenario`.
            scenario: If it is set, that scenario serves the variant, and the champion does not change.

        Returns:
            The result of `get_status` after the change.

        Raises:
            DujourError: If the recipe has no valid release, or the variant is unknown.
        """
        call_in_worker(worker_calls.promote_by_name, self.directory, recipe, scenario, quiet=self.quiet)
        return self.get_status()

    def roll_back(self, *, scenario: str | None = None) -> dict[str, Any]:
        """Restore the release that served before the champion's.

        Args:
            scenario: If it is set, that scenario's previous variant is restored instead.

        Returns:
            The result of `get_status` after the change.

        Raises:
            DujourError: If there is no earlier release or variant.
        """
        call_in_worker(worker_calls.roll_back, self.directory, scenario, quiet=self.quiet)
        return self.get_status()

    def forget(self, users: Ids) -> int:
        """Permanently remove users from every response and every stored copy, including the stored frames.

        Args:
            users: A user id, or an iterable of them.

        Returns:
            The number of their events that were deleted from the event log.

        Raises:
            UsageError: If an id is invalid.
        """
        user_ids = parse_ids(users, "users")
        return call_in_worker(worker_calls.delete_users, self.directory, user_ids, quiet=self.quiet) if user_ids else 0
