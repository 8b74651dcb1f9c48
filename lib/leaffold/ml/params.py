"""The config as Spark params, so that a param grid can vary any key: `booster.max_depth` is `booster_max_depth`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasLabelCol

from leaffold.config import Config
from leaffold.errors import LeaffoldError, suggest_name
from leaffold.io.config_file import load_config


def _list_dotted_keys(section: type[BaseModel]) -> Iterator[str]:
    """Yield each section before its keys, so that a key is applied later and overrides the section."""
    for name, field in section.model_fields.items():
        yield name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{nested_key}" for nested_key in _list_dotted_keys(field.annotation))


# The label is `labelCol`, and a stage reads no files.
_CONFIG_KEY_BY_PARAM = {
    key.replace(".", "_"): key for key in _list_dotted_keys(Config) if key.split(".")[0] not in ("label", "read")
}


def _to_json_value(value: Any) -> Any:
    """Convert to JSON types, since Spark saves params as JSON and param grids often hold NumPy values."""
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _declare_param(name: str, doc: str) -> Param[Any]:
    # Private API: `_dummy` is the parent of every class-level param in pyspark.ml, and has no public equivalent.
    return Param(Params._dummy(), name, doc, _to_json_value)


class ConfigParams(HasLabelCol):
    """`labelCol`, `conf` and a param for each config key."""

    conf = _declare_param("conf", "a config, as a mapping or a YAML file's path")

    def __init__(self, **params: Any):
        super().__init__()
        self.setParams(**params)

    def setParams(self, **params: Any) -> Self:
        """Set params by name, and return this stage. `label` is accepted for `labelCol`."""
        param_names = [param.name for param in self.params]
        for name, value in params.items():
            name = "labelCol" if name == "label" else name
            if name not in param_names:
                raise LeaffoldError(f"{type(self).__name__} has no param {name!r}.{suggest_name(name, param_names)}")
            self._set(**{name: value})
        return self

    def _build_config(self) -> Config:
        settings = {key: self.getOrDefault(name) for name, key in _CONFIG_KEY_BY_PARAM.items() if self.isSet(name)}
        conf = self.getOrDefault(self.conf) if self.isSet(self.conf) else None
        if conf is None or self.isSet(self.labelCol):
            settings["label"] = self.getLabelCol()
        return load_config(conf, settings)


for _name, _key in _CONFIG_KEY_BY_PARAM.items():
    setattr(ConfigParams, _name, _declare_param(_name, f"the config key {_key}"))
