"""The base class of a job's tables, and the types of their values."""

from collections.abc import Callable, Collection
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError


class Section(BaseModel):
    """An immutable table of settings that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


def parse_list(value: Any) -> Any:
    """Accept `a,b`, `[a,b]` or a single number where a list is expected."""
    if isinstance(value, str):
        return [item.strip() for item in value.removeprefix("[").removesuffix("]").split(",")]
    return [value] if isinstance(value, int | float) else value


def normalize_case(value: Any) -> Any:
    """Strip and lowercase a string; return any other value unchanged."""
    return value.strip().lower() if isinstance(value, str) else value


def make_choice_validator(get_choices: Callable[[], Collection[str]]) -> BeforeValidator:
    """Return a case-insensitive validator for the names of a registry, which is imported on first validation."""

    def validate_choice(value: Any) -> Any:
        choices = get_choices()
        if not isinstance(value, str) or normalize_case(value) not in choices:
            raise PydanticCustomError(
                "choice", "Input should be one of {choices}", {"choices": ", ".join(map(repr, choices))}
            )
        return normalize_case(value)

    return BeforeValidator(validate_choice)


type ListOf[T] = Annotated[tuple[T, ...], BeforeValidator(parse_list)]
type CaseInsensitive[T] = Annotated[T, BeforeValidator(normalize_case)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
