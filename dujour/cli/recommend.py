"""The API's queries as commands. Their results are not logged as impressions."""

import inspect
from collections.abc import Callable, Collection, Iterable
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import typer
from typer.core import TyperCommand

from dujour.cli.options import JsonOption, app, get_workspace
from dujour.cli.output import format_table, print_result
from dujour.core.errors import UsageError, format_validation_errors
from dujour.core.schema import MAX_K

if TYPE_CHECKING:
    from dujour.core.response_models import PlacesResponse
    from dujour.core.workspace import Workspace
    from dujour.deployment.state import DeploymentState
    from dujour.recommend.serving_context import ServingContext

TopKOption = Annotated[int, typer.Option("-k", min=1, max=MAX_K, help="The number of results.")]
RoleSelector = Callable[["DeploymentState"], Collection[str]]
_ALLOW_NEGATIVE_IDS = {"ignore_unknown_options": True}  # Otherwise an id such as -5 is parsed as an option.
_QUERY_KEY = "dujour.query"
_CONTEXT_HELP = "The value of an event attribute, such as device=ios. Repeat it for others."


def _parse_context_arguments(arguments: Iterable[str]) -> dict[str, str]:
    """Return the request option `context` for the `NAME=VALUE` arguments of `--context`."""
    values = {}
    for argument in arguments:
        name, separator, value = argument.partition("=")
        if not separator or name in values:
            raise UsageError(
                f"`--context {argument}` {'repeats a name' if separator else 'has no value'}.",
                "Pass each attribute once, as NAME=VALUE. Join several categories with |.",
            )
        values[name] = value
    return values


def _validate_query(model: Any, options: dict[str, Any], command_name: str | None) -> Any:
    """Return the request `model` for the command-line `options`, of which the absent ones are None or empty."""
    from pydantic import ValidationError

    provided_options = {name: value for name, value in options.items() if value not in (None, (), [])}
    provided_options["context"] = _parse_context_arguments(provided_options.get("context", ()))
    try:
        return model.model_validate(provided_options)
    except ValidationError as error:
        cause = f"An option is invalid: {format_validation_errors(error.errors())}."
        raise UsageError(cause, f"See `dujour {command_name} --help`.") from None


class _QueryCommand(TyperCommand):
    """A command with one option for each field of a request model, which it validates into `context.meta`.

    The options are created on first use, because importing the models would slow the start of every other command.
    """

    model_name: ClassVar[str]  # a class in `dujour.core.answers`

    @cached_property
    def _model(self) -> Any:
        from dujour.core import answers

        return getattr(answers, self.model_name)

    @cached_property
    def _query_options(self) -> list[Any]:
        """An option per field but `k`. Its value is a flag or unparsed text, as in a query string."""
        from dujour.core.answers import find_list_fields

        list_fields = find_list_fields(self._model)
        parameters = []
        for name, field in self._model.model_fields.items():
            value_type: Any = bool if field.annotation is bool else list[str] if name in list_fields else str
            option = typer.Option(f"--{name.replace('_', '-')}", help=field.description, show_default=False)
            if name == "context":
                value_type = list[str]
                option = typer.Option("--context", metavar="NAME=VALUE", help=_CONTEXT_HELP, show_default=False)
            annotation = Annotated[value_type | None, option]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )

        def declare_options() -> None: ...

        declare_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        options_app = typer.Typer(add_completion=False)
        options_app.command()(declare_options)
        return [option for option in typer.main.get_command(options_app).params if option.name != "k"]

    def get_params(self, ctx: Any) -> list[Any]:
        return [*super().get_params(ctx), *self._query_options]

    def invoke(self, ctx: Any) -> Any:
        values = {option.name: ctx.params.pop(option.name) for option in self._query_options}
        ctx.meta[_QUERY_KEY] = _validate_query(self._model, values, self.name)
        return super().invoke(ctx)


class _RecommendCommand(_QueryCommand):
    model_name = "RecommendationQuery"


class _SimilarPlacesCommand(_QueryCommand):
    model_name = "SimilarPlacesQuery"


def _load_serving_context(context: typer.Context, select_roles: RoleSelector) -> "ServingContext":
    from dujour.recommend.context_loader import ContextLoader

    loader = ContextLoader(get_workspace(context), select_roles)
    loader.refresh_context()
    return loader.context


def _build_role_selector(user_id: str, role: Literal["champion", "similar"]) -> RoleSelector:
    """Return a selector of the roles that serve `user_id`. Loading the others would dominate the command's runtime."""
    from dujour.deployment.assignment import assign_arm

    def select_roles(state: "DeploymentState") -> set[str]:
        arm = assign_arm(user_id, state, role).arm
        return {role, role if arm == "champion" else arm}

    return select_roles


def _format_places(response: "PlacesResponse") -> list[str]:
    heading = (
        f"Popularity fallback: {response.reason}."
        if response.reason
        else f"From {response.recipe}, release {response.release}."
    )
    columns: dict[str, list[Any]] = {
        "place": [place.place_id for place in response.places],
        "score": [place.score for place in response.places],
        "name": [place.name for place in response.places],
        "category": [place.category for place in response.places],
        "region": [place.region for place in response.places],
    }
    optional_columns: dict[str, list[Any]] = {
        "km": [place.distance_km for place in response.places],
        "because": [place.because and ", ".join(item.place_id for item in place.because) for place in response.places],
        "sources": [place.sources and ", ".join(place.sources) for place in response.places],
        "features": [place.features and ", ".join(item.name for item in place.features) for place in response.places],
    }
    for name, values in optional_columns.items():
        if any(value is not None for value in values):
            columns[name] = [None if value == [] else value for value in values]
    return [heading, *format_table(zip(*columns.values(), strict=True), *columns)]


@app.command("recommend", cls=_RecommendCommand, context_settings=_ALLOW_NEGATIVE_IDS)
def recommend_places(context: typer.Context, user: str, k: TopKOption = 10, as_json: JsonOption = False) -> None:
    """Recommend places to a user."""
    from dujour.core.answers import RequestSubject
    from dujour.core.ids import parse_id
    from dujour.recommend import service

    user_id = parse_id(user, "USER")
    serving_context = _load_serving_context(context, _build_role_selector(user_id, "champion"))
    subject = RequestSubject.from_user_id(user_id)
    response = service.recommend_places(serving_context, subject, context.meta[_QUERY_KEY].replace(k=k)).response
    print_result(response, as_json, _format_places(response))


@app.command("similar-users", context_settings=_ALLOW_NEGATIVE_IDS)
def find_similar_users(context: typer.Context, user: str, k: TopKOption = 10, as_json: JsonOption = False) -> None:
    """List the users with the most similar preferences."""
    from dujour.core.ids import parse_id
    from dujour.recommend import service

    user_id = parse_id(user, "USER")
    serving_context = _load_serving_context(context, _build_role_selector(user_id, "similar"))
    response = service.find_similar_users(serving_context, user_id, k).response
    lines = format_table(((neighbor.user_id, neighbor.score) for neighbor in response.users), "user", "score")
    print_result(response, as_json, [f"No similar users: {response.reason}."] if response.reason else lines)


@app.command("similar-places", cls=_SimilarPlacesCommand, context_settings=_ALLOW_NEGATIVE_IDS)
def find_similar_places(context: typer.Context, place: str, k: TopKOption = 10, as_json: JsonOption = False) -> None:
    """List the places that are most similar to a place."""
    from dujour.core.ids import parse_id
    from dujour.recommend import service

    place_id = parse_id(place, "PLACE")
    serving_context = _load_serving_context(context, lambda state: ["similar"])
    response = service.find_similar_places(serving_context, place_id, context.meta[_QUERY_KEY].replace(k=k)).response
    print_result(response, as_json, _format_places(response))


class ExportKind(StrEnum):
    recommendations = "recommendations"
    similar_users = "similar-users"
    vectors = "vectors"


def _validate_export_path(workspace: "Workspace", output_path: Path) -> None:
    """Raise UsageError if `output_path` has an unsupported suffix, or is among the workspace's inputs or data."""
    if output_path.suffix.lower() not in (".csv", ".parquet"):
        raise UsageError(
            f"{output_path} is neither .csv nor .parquet.", "Pass an output path with one of these suffixes."
        )
    logs = workspace.settings.logs
    sources = (logs.events, logs.places, logs.users)
    source_paths = [workspace.root / Path(source).expanduser() for source in sources if source]
    protected_paths = [*source_paths, workspace.paths.data, workspace.paths.feature_repo]
    resolved_path = output_path.resolve()
    if any(resolved_path.is_relative_to(path.resolve()) or resolved_path.match(str(path)) for path in protected_paths):
        raise UsageError(f"{output_path} is an input or a data file of the workspace.", "Pass another output path.")


@app.command("export")
def export_results(
    context: typer.Context,
    what: ExportKind,
    out: Annotated[Path, typer.Argument(dir_okay=False, help="A .csv or .parquet file.")],
    k: TopKOption = 10,
    include_visited: Annotated[bool, typer.Option("--include-visited", help="Recommend visited places too.")] = False,
    only_visited: Annotated[bool, typer.Option("--only-visited", help="Recommend only visited places.")] = False,
    filter_text: Annotated[
        str | None, typer.Option("--filter", help="Recommend only places for which this SQL expression is true.")
    ] = None,
    scenario: Annotated[str | None, typer.Option(help="The name of the scenario whose rules apply.")] = None,
    context_arguments: Annotated[
        list[str] | None, typer.Option("--context", metavar="NAME=VALUE", help=_CONTEXT_HELP)
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write every user's recommendations from the champion, their similar users, or the user and place embeddings."""
    from dujour.cli.table_export import write_tables
    from dujour.core.answers import RecommendationQuery
    from dujour.recommend import batch_inference

    options = {
        "include_visited": include_visited,
        "only_visited": only_visited,
        "filter": filter_text,
        "scenario": scenario,
        "context": context_arguments,
    }
    flags = [f"--{name.replace('_', '-')}" for name, value in options.items() if value]
    if flags and what is not ExportKind.recommendations:
        cause = f"These options do not apply to `export {what}`: {', '.join(flags)}."
        raise UsageError(cause, "Remove them, or export `recommendations`.")
    query = _validate_query(RecommendationQuery, options | {"k": k}, "export")
    workspace = get_workspace(context)
    _validate_export_path(workspace, out)
    if what is ExportKind.vectors:
        serving_context = _load_serving_context(context, lambda state: [])
        tables = batch_inference.iter_embeddings(workspace, serving_context)
    elif what is ExportKind.recommendations:
        serving_context = _load_serving_context(context, lambda state: ["champion"])
        tables = batch_inference.iter_recommendations(workspace, serving_context, query)
    else:
        serving_context = _load_serving_context(context, lambda state: ["similar"])
        tables = batch_inference.iter_similar_users(workspace, serving_context, k)
    row_count = write_tables(out, tables)
    print_result({"file": out, "rows": row_count}, as_json, [f"Wrote {row_count:,} rows to {out}."])
