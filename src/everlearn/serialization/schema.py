"""The stored format of a state: the schema of its JSON config, and the names of its tensors.

An alias is the key in the file, so that the Python names are free to change. Each registered
network defines the schema of its own config, and each estimator the names of its own tensors.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from everlearn.errors import ModelFormatError
from everlearn.nn.routing import ConfidenceMeasure, FallbackName

# Tensor names. A group's tensors are named GROUP.NAME.
NETWORKS_GROUP = "nets"
VIEWS_GROUP = "views"
MEMORY_GROUP = "memory"
HELD_OUT_GROUP = "held_out"
STATS_GROUP = "stats"
ESTIMATOR_GROUP = "statistics"
CALIBRATION_GROUP = "trust"
SEEN_COUNTS = "delivered"
SEEN_FILE_HASHES = "learned"
SEEN_SOURCE_NAMES = "learned_sources"
SEEN_VERSIONS = "learned_versions"
IMAGE_HASHES_GROUP = "hashes"
CALIBRATION_FIELDS = {
    "temperature": "temperature",
    "flag": "novelty_threshold",
    "spread": "novelty_scale",
}

LEGACY_ESTIMATOR = "gaussian"  # of a model that has estimator tensors and no key "estimator"


class StoredModel(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """A part of the config. Code constructs it by field name; `parse_config` reads aliases only."""


class PolicyConfig(StoredModel, extra="forbid"):
    measure: ConfidenceMeasure
    fallback: FallbackName
    margin: float


class ViewConfig(StoredModel):
    network: Annotated[str, Field(alias="net")]
    policy: PolicyConfig | None


class ResizeConfig(StoredModel, extra="forbid"):
    fit: str
    interpolation: str


class NetworkConfig(StoredModel, extra="allow"):
    """The name in the registry's group "networks", and the result of that class's `to_config`."""

    registered_name: Annotated[str, Field(alias="kind")]


class StateConfig(StoredModel):
    """The key "state" of a version's manifest or of a checkpoint's header."""

    outputs: list[tuple[str, bool]]
    networks: Annotated[dict[str, NetworkConfig], Field(alias="nets")]
    views: dict[str, ViewConfig]
    # Models of earlier releases lack the keys below.
    mirrored: bool = False
    mirror_margins: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = {}
    resize: ResizeConfig | None = None
    stats_names: Annotated[list[str] | None, Field(alias="stats")] = None
    has_estimator: Annotated[bool, Field(alias="has_statistics")] = False
    estimator_name: Annotated[str | None, Field(alias="estimator")] = None
    image_tensor_names: Annotated[dict[str, list[str]], Field(alias="image_tensors")] = {}
    non_persistent_buffers: Annotated[list[str] | None, Field(alias="non_persistent")] = None
    former_names: list[tuple[str, str, bool]] = []
    retired_hashes: list[str] = []
    salt: str = ""
    has_file_records: bool = False
    hashed_image_groups: list[str] = []

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if "main" not in self.networks or "served" not in self.views:
            raise ValueError("the network 'main' and the view 'served' are required")
        for name, view in self.views.items():
            if view.network not in self.networks:
                raise ValueError(f"the network {view.network!r} of the view {name!r} is missing")
        return self


def parse_config[Config: BaseModel](
    schema: type[Config], document: Mapping[str, Any], path: str = "state"
) -> Config:
    """Return `document` as a `schema`, or raise `ModelFormatError` naming the key below `path`."""
    try:
        return schema.model_validate(document, by_alias=True, by_name=False)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        key = ".".join(map(str, (path, *error["loc"])))
        reason = error["msg"].removeprefix("Value error, ")
        raise ModelFormatError(f"{key} is invalid ({reason})") from None
