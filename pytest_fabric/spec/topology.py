"""The `topology` section of a threshold file."""

from typing import Annotated

from pydantic import Field, model_validator

from pytest_fabric.errors import suggest
from pytest_fabric.spec import fields
from pytest_fabric.spec.fields import PCI_DISTANCES, KeyProblem, Section, one_of


class Gpus(Section):
    count: fields.Count | None = Field(None, description="Exactly this many.")
    model: fields.Text | None = Field(None, description="Whole words of every GPU's name, like H100.")
    memory: fields.Size | None = Field(None, description="At least this much on every GPU.")
    pcie: fields.Pcie | None = Field(None, description="At least this generation and width.")

    @model_validator(mode="after")
    def _check_not_empty(self) -> "Gpus":
        if not self.model_fields_set:
            raise ValueError("expects nothing. Add `count`, `model`, `memory` or `pcie`.")
        return self


class Nics(Section):
    """Active RDMA ports. Those that are slower or of another link layer are ignored."""

    count: fields.Count | None = Field(None, description="At least this many such ports.")
    rate: fields.Rate | None = None
    link_layer: Annotated[str, one_of("InfiniBand", "Ethernet", "EFA", RoCE="Ethernet")] | None = None
    distance: Annotated[str, one_of(*PCI_DISTANCES)] | None = Field(
        None, description="Every GPU has such a port of its own, at least this near."
    )

    @model_validator(mode="after")
    def _check_not_empty(self) -> "Nics":
        if not (self.count or self.distance):
            raise ValueError("needs `count` or `distance`; `rate` and `link_layer` only say which ports count.")
        return self


class Topology(Section):
    """What every node must have."""

    gpus: Gpus | None = None
    gpu_links: fields.GpuLink | None = Field(None, description="Every GPU pair is at least this close.")
    nics: Nics | None = None
    identical_nodes: fields.Flag = False
    advisory: fields.AnyNumberOf[fields.Text] = Field([], description="Keys not required, like gpus.pcie.")

    @model_validator(mode="after")
    def _check_advisory_keys(self) -> "Topology":
        known = ["gpus", *(f"gpus.{key}" for key in Gpus.model_fields), "gpu_links"]
        known += ["nics", "nics.count", "nics.distance", "identical_nodes"]
        for key in self.advisory:
            if key not in known:
                raise KeyProblem(f"unknown key `{key}`. {suggest(key, known)}", "advisory")
        return self

    def expectations(self) -> list[tuple[str, str | None]]:
        """Each limit that is stated, as its key and the key inside that, if any."""
        stated: list[tuple[str, str | None]] = []
        if self.gpus:
            stated += [("gpus", key) for key, limit in self.gpus if limit]
        if self.gpu_links:
            stated.append(("gpu_links", None))
        if self.nics:
            stated += [("nics", key) for key in ("count", "distance") if getattr(self.nics, key)]
        if self.identical_nodes:
            stated.append(("identical_nodes", None))
        return stated

    def requires(self, name: str, aspect: str | None) -> bool:
        return name not in self.advisory and f"{name}.{aspect}" not in self.advisory
