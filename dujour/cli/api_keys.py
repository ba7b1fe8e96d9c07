"""`dujour keys`: manages API keys."""

from enum import StrEnum
from typing import Annotated

import typer

from dujour.cli.options import JsonOption, app, get_workspace
from dujour.cli.output import format_table, print_result

keys_app = typer.Typer(
    no_args_is_help=True, help="Manage API keys. A running server applies changes within a second, or five on S3."
)
app.add_typer(keys_app, name="keys")


class ScopeName(StrEnum):
    serve = "serve"
    history = "history"
    ingest = "ingest"
    admin = "admin"


@keys_app.command("add")
def create_key(
    context: typer.Context, name: str, scope: Annotated[ScopeName, typer.Option()], as_json: JsonOption = False
) -> None:
    """Create a key and print it. It cannot be displayed again."""
    from dujour.deployment.api_keys import add_key

    secret = add_key(get_workspace(context), name, scope.value)
    print_result({"name": name, "scope": scope, "key": secret}, as_json, [secret])


@keys_app.command("list")
def list_keys(context: typer.Context, as_json: JsonOption = False) -> None:
    """List the keys' names and scopes."""
    from dujour.deployment.api_keys import read_keys

    keys = list(read_keys(get_workspace(context)).by_hash.values())
    print_result(keys, as_json, format_table(((key.name, key.scope) for key in keys), "name", "scope"))


@keys_app.command("remove")
def revoke_key(context: typer.Context, name: str, as_json: JsonOption = False) -> None:
    """Revoke a key."""
    from dujour.deployment.api_keys import remove_key

    remove_key(get_workspace(context), name)
    list_keys(context, as_json)
