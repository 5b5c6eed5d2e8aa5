"""Request bodies. The coordinator checks them on arrival and the worker reads them."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from coordinator.protocol.capabilities import Capability
from coordinator.protocol.errors import InvalidRequest

COMPLETIONS_URL = "/v1/completions"
URLS = (COMPLETIONS_URL,)


class GenerationRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")
    prompt: str
    max_tokens: int = Field(16, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    n: int = Field(1, ge=1, le=128)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    user: str | None = None

    def needs(self) -> dict[Capability, str]:
        """The capabilities that a worker must have, each with a parameter that asks for it."""
        asked = [name for name in ("min_tokens", "ignore_eos") if getattr(self, name)]
        return dict.fromkeys([Capability.LENGTH_CONTROL], asked[0]) if asked else {}

    def shared_prefix(self) -> str:
        """Text whose sort order puts requests with a common prompt prefix side by side."""
        return self.prompt


def parse_request(url: str, body: Any) -> GenerationRequest:
    """Check a job's body, or raise `InvalidRequest` naming the parameter at fault."""
    if url != COMPLETIONS_URL:
        raise InvalidRequest(f"'url' must be {COMPLETIONS_URL}.", param="url")
    if not isinstance(body, dict):
        raise InvalidRequest("The request body must be a JSON object.", param="body")
    try:
        request = GenerationRequest.model_validate({k: v for k, v in body.items() if v is not None})
    except ValidationError as error:
        raise refusal(error) from None
    if request.min_tokens > request.max_tokens:
        raise InvalidRequest("'min_tokens' is above 'max_tokens'.", param="min_tokens")
    return request


def refusal(error: ValidationError) -> InvalidRequest:
    """The first fault that pydantic found, as a 400 that names the parameter."""
    fault = error.errors(include_input=False, include_url=False)[0]
    param = ".".join(str(part) for part in fault["loc"])[:200] or None
    if fault["type"] == "extra_forbidden":
        message, code = f"The parameter '{param}' is not supported.", "unsupported_parameter"
    elif fault["type"] == "missing":
        message, code = f"The parameter '{param}' is required.", "missing_required_parameter"
    else:
        message, code = f"Invalid '{param or 'body'}': {fault['msg']}.", "invalid_value"
    return InvalidRequest(message, param=param, code=code)
