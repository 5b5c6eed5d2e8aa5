"""How the stages of a pipeline find each other.

`POST /v1/workers/{id}/meet` takes a `StageOffer` and gives a `Meeting`. A stage repeats it until it
is in a pipeline, and then to learn whether the pipeline still stands.
"""

from pydantic import BaseModel, Field

MAX_STAGES = 256


class StageOffer(BaseModel):
    model: str = Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")
    number: int = Field(ge=1, le=MAX_STAGES)
    total: int = Field(ge=2, le=MAX_STAGES)
    signature: str = Field(max_length=4096)
    """What all the stages must agree on: weights, dtype, adapters and where the layers are cut."""
    host: str = Field(max_length=256)
    port: int = Field(ge=1, le=65535)
    kv_blocks: int = Field(ge=1)
    round: int = Field(default=0, ge=0, lt=2**31)
    """Raised when the stage gives up its pipeline, which dissolves that for all its stages."""
    pipeline: str | None = None
    """The pipeline that it is in. It is then only asking, and is not put into another."""


class Pipeline(BaseModel):
    id: str
    secret: str
    stages: list[StageOffer]


class Meeting(BaseModel):
    pipeline: Pipeline | None = None
    missing: list[int] = []
    """The stages that are still awaited."""
