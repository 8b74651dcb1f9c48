"""The `folds` section."""

from typing import Annotated, Literal

from pydantic import Field

from leaffold.config.section import ConfigSection, Fraction


class FoldsConfig(ConfigSection):
    scheme: Literal["kfold", "split"] = "kfold"
    count: Annotated[int, Field(ge=2, le=100)] = 5
    text_share: Fraction = 0.5
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.15
    refit: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
