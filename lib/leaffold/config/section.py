"""The base class and field types of the config sections."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from leaffold.config.syntax import discard_float_sources
from leaffold.errors import suggest_name


def _to_list(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


# A single value may stand for a list of one.
type OneOrMany[Item] = Annotated[list[Item], BeforeValidator(_to_list)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, settings: Any) -> Any:
        if isinstance(settings, dict):
            field_names = set(cls.model_fields)
            unknown_keys = [str(key) for key in settings if key not in field_names]
            if unknown_keys:
                raise ValueError(
                    " ".join(f"Unknown key {key!r}.{suggest_name(key, field_names)}" for key in unknown_keys)
                )
        return {} if settings is None else settings

    @model_validator(mode="after")
    def _discard_float_sources(self) -> Self:
        """Untyped parameters reach XGBoost and LightGBM through `str`, and those cannot parse YAML's `.inf`."""
        discard_float_sources(self.__dict__)
        discard_float_sources(self.model_extra)
        return self
