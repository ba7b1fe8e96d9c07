"""The section `attributes`: a team's own columns of places, users and events."""

from typing import Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from dujour.core.attributes import MAX_ATTRIBUTES, build_schema, validate_attribute_name
from dujour.core.base_model import FrozenModel
from dujour.core.columns import AttributeType
from dujour.core.schema import Schema
from dujour.core.settings.field_types import StringList

_DEFAULT_CONTEXT_TYPES = (AttributeType.CATEGORY, AttributeType.BOOLEAN)


class AttributeSettings(FrozenModel):
    """The type of each declared column by its name, and the roles of the event attributes."""

    places: dict[str, AttributeType] = Field(
        {},
        description='The attributes of places, such as {price_level = "number"}. The types are number, boolean, '
        "category, categories, text and timestamp.",
    )
    users: dict[str, AttributeType] = Field({}, description="The attributes of users, in the same form.")
    events: dict[str, AttributeType] = Field({}, description="The attributes of events, in the same form.")
    context: StringList = Field(
        [],
        description="The event attributes that are request context, in addition to those of type category or "
        "boolean. Models read context, so it must be known before the event.",
    )
    outcomes: StringList = Field(
        [],
        description="The event attributes of type category or boolean that are known only after the event, and so "
        "are not request context.",
    )
    weight: str = Field("", description="The event attribute of type number that weights each event in training.")

    @field_validator("places", "users", "events")
    @classmethod
    def _validate_names(cls, types: dict[str, AttributeType], info: ValidationInfo) -> dict[str, AttributeType]:
        if len(types) > MAX_ATTRIBUTES:
            raise ValueError(f"{len(types)} attributes are declared, and the limit is {MAX_ATTRIBUTES}")
        for name in types:
            validate_attribute_name(str(info.field_name), name)
        return types

    @model_validator(mode="after")
    def _validate_roles(self) -> Self:
        for key, names in (("context", self.context), ("outcomes", self.outcomes)):
            for name in names:
                if name not in self.events:
                    raise ValueError(f"`{key}` lists {name!r}; declare it under [attributes.events], or remove it")
        for name in self.context:
            if name in self.outcomes:
                raise ValueError(f"{name!r} is in both `context` and `outcomes`; remove it from one")
        if self.weight and self.events.get(self.weight) is not AttributeType.NUMBER:
            raise ValueError(f'`weight` is {self.weight!r}; declare it as a "number" under [attributes.events]')
        return self

    @property
    def context_types(self) -> dict[str, AttributeType]:
        """The event attributes that a request may send and that models may read."""
        return {
            name: attribute_type
            for name, attribute_type in self.events.items()
            if name in self.context or (attribute_type in _DEFAULT_CONTEXT_TYPES and name not in self.outcomes)
        }

    @property
    def schema(self) -> Schema:  # type: ignore[override]  # pydantic has a deprecated method of this name.
        """dujour's own columns and the declared ones."""
        return build_schema(tuple(self.places.items()), tuple(self.users.items()), tuple(self.events.items()))
