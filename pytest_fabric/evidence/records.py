"""The lines of evidence.jsonl. docs/results.md describes them for readers of the file."""

from datetime import datetime, timezone
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter

from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.spec.measurements import Measurement

FORMAT = 1

FaultKind = Literal["lost", "survey", "gpu", "workers"]


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    type: str
    time: datetime = Field(default_factory=lambda: datetime.now(timezone.utc))


class Run(_Record):
    """Always the first line."""

    type: Literal["run"] = "run"
    format: int = FORMAT
    version: str
    source: Literal["live", "import"] = "live"
    device: str
    nodes: list[str] = Field(min_length=1)
    env: dict[str, str] = {}
    thresholds: str
    """The profile's name or the file's path."""
    thresholds_sha256: str
    smoke: bool


class Selection(_Record):
    type: Literal["selection"] = "selection"
    not_selected: list[str]


class Surveyed(_Record):
    type: Literal["inventory"] = "inventory"
    node: str
    inventory: Inventory


class Rank(BaseModel):
    pid: int
    torch: str
    cuda: str | None = None
    nccl: str | None = None
    uuid: str | None = None


class Started(_Record):
    """A node's workers have each opened their device and computed on it. Written again at each restart."""

    type: Literal["workers"] = "workers"
    node: str
    ranks: list[Rank] = Field(min_length=1)


class NodeFault(_Record):
    """The node is lost, or has no working device. Nothing more is measured on it."""

    type: Literal["node_fault"] = "node_fault"
    node: str
    kind: FaultKind
    message: str
    detail: str = ""


class Begun(_Record):
    type: Literal["measurement"] = "measurement"
    id: int
    measurement: Measurement
    ranks: PositiveInt


class Samples(_Record):
    type: Literal["samples"] = "samples"
    id: int
    flow: str
    look: PositiveInt
    """Which look at the samples these were taken for. Later looks must meet a stricter bound."""
    repeats: PositiveInt
    seconds: list[float]


class Verified(_Record):
    """A flow's last line. Its samples count only once its data has been checked."""

    type: Literal["verified"] = "verified"
    id: int
    flow: str
    samples: int
    faults: list[str]


class Aborted(_Record):
    type: Literal["aborted"] = "aborted"
    id: int
    kind: str
    message: str
    detail: str = ""


class PytestOutcome(_Record):
    """A user's own test; or one of the suites' that was skipped or broken by something else in the project."""

    type: Literal["test"] = "test"
    id: str
    outcome: str
    message: str = ""


class Interrupted(_Record):
    type: Literal["interrupted"] = "interrupted"
    reason: str


class End(_Record):
    type: Literal["end"] = "end"


Record = (
    Run | Selection | Surveyed | Started | NodeFault | Begun | Samples | Verified | Aborted | PytestOutcome
    | Interrupted | End
)  # fmt: skip
RECORDS: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="type")])
