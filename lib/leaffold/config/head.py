"""The `head` section: the model that learns from the feature table, and the features that it may use."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from leaffold.config.section import ConfigSection, Count, OneOrMany, Positive

ExtraFeatureGroup = Literal["encodings", "lengths", "dates"]


class NetworkConfig(ConfigSection):
    """The hyperparameters of the `leafnet` and `boosted_leafnet` heads."""

    embedding: Annotated[int, Field(ge=8, le=1024, multiple_of=8)] = 16
    width: Annotated[int, Field(ge=8, le=4096, multiple_of=8)] = 64
    layers: Annotated[int, Field(ge=1, le=16)] = 2
    # The fraction of the trees that a training step ignores.
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    learning_rate: Annotated[float, Field(gt=0, le=0.2)] = 0.02
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.3
    # The batch size, summed over all workers. If unset, it grows with the row count.
    batch: Count | None = None
    epochs: Count = 40
    patience: Count = 2
    # The maximum number of validation folds. Each gives a network, and the head is their mean.
    folds: Count = 3
    stages: Count = 3
    shrinkage: Annotated[float, Field(gt=0, le=1)] = 0.5
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class HeadConfig(ConfigSection):
    """`kind` and `members` are keys of `core.heads.registry.HEADS`, and `validate_head_kinds` there checks them."""

    kind: str = "xgboost"
    extras: OneOrMany[ExtraFeatureGroup] = Field(default=["encodings", "lengths", "dates"])
    select: bool = True
    categories: Literal["native", "codes"] = "native"
    # The form in which the xgboost head takes leaf ids.
    leaves: Literal["none", "categories", "score"] = "none"
    # The linear head's candidates for the leaves' C.
    C: OneOrMany[Positive] = Field(default_factory=list)
    network: NetworkConfig = Field(default_factory=NetworkConfig)
    members: OneOrMany[str] = Field(default=["xgboost", "linear", "leafnet"])

    @property
    def kinds(self) -> list[str]:
        """The heads to train: the members of a blend, or else `kind` alone."""
        return list(self.members) if self.kind == "blend" else [self.kind]

    @model_validator(mode="after")
    def _validate_key_combination(self) -> "HeadConfig":
        if not self.members or len(set(self.members)) < len(self.members):
            raise ValueError("'members' must list at least one head, and none twice.")
        if self.leaves != "none" and "xgboost" not in self.kinds:
            raise ValueError(
                f"'leaves' is for the xgboost head, not for {self.kind}. "
                "The linear and neural heads always learn from leaves."
            )
        return self
