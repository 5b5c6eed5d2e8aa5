"""What all request bodies are built from: strict parts, and refusals that name a parameter."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from coordinator.protocol.errors import InvalidRequest

TokenId = Annotated[int, Field(ge=0, lt=2**31)]

as_list = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
"""For parameters that take one string or several."""


class Part(BaseModel):
    """An object in a request. An unknown key is refused, and a null is the same as no key."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        # pandas writes 16.0 in a column that has gaps.
        return {
            name: int(value) if type(value) is float and _is_exact_integer(value) else value
            for name, value in fields.items()
            if value is not None
        }


def _is_exact_integer(value: float) -> bool:
    return value.is_integer() and abs(value) <= 2**53


def invalid(param: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"Invalid '{param}': {reason}.", param=param, code="invalid_value")
