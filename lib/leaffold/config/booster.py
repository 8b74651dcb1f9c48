"""The `booster` section: XGBoost's parameters, under XGBoost's own names."""

from itertools import product
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from leaffold.config.section import ConfigSection, Count, OneOrMany, Positive

# XGBoost has two names for these. Only the canonical one is kept, so that the user's value replaces the default.
_CANONICAL_NAMES = {
    "eta": "learning_rate",
    "num_boost_round": "n_estimators",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "random_state": "seed",
    "n_jobs": "nthread",
}
# A list is one value of these parameters, and not a set of candidates.
_LIST_VALUED_KEYS = ("interaction_constraints", "eval_metric")


class BoosterConfig(ConfigSection):
    """Cross-validation selects among the values of a list. A key that is not a field is passed to XGBoost."""

    model_config = ConfigDict(extra="allow")

    max_depth: OneOrMany[Annotated[int, Field(ge=0, le=30)]] = Field(default_factory=list)
    learning_rate: OneOrMany[Positive] = Field(default_factory=list)
    n_estimators: OneOrMany[Count] = Field(default_factory=list)
    scale_pos_weight: OneOrMany[Positive] = Field(default_factory=list)
    early_stopping_rounds: Annotated[int, Field(ge=0)] | None = None
    monotone_constraints: dict[str, Literal[-1, 0, 1]] | None = None
    interaction_constraints: list[list[str]] | None = None
    search_seconds: Positive = 300

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, settings: Any) -> Any:
        """Override the base class's check: only XGBoost knows its keys, and `validate_head` asks it."""
        if isinstance(settings, dict):
            return {_CANONICAL_NAMES.get(key, key): value for key, value in settings.items()}
        return {} if settings is None else settings

    def expand_grid(self) -> list[dict[str, Any]]:
        """Return every combination of the XGBoost parameters that the user set."""
        params = {"max_depth": self.max_depth, "learning_rate": self.learning_rate, **(self.model_extra or {})}
        params |= self.model_dump(include={"scale_pos_weight", "monotone_constraints", "interaction_constraints"})
        candidates = {
            key: value if isinstance(value, list) and key not in _LIST_VALUED_KEYS else [value]
            for key, value in params.items()
            if value not in ([], None)
        }
        return [dict(zip(candidates, values, strict=True)) for values in product(*candidates.values())]
