"""The annotated types that several sections use."""

from typing import Annotated

from pydantic import BeforeValidator, Field

StringList = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
RecipeName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
