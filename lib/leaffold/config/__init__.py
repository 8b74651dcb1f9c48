"""The config: YAML, keywords and --set, checked as a whole. docs/config.md describes every key."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import Field, ValidationError, model_validator

from leaffold.config.booster import BoosterConfig
from leaffold.config.folds import FoldsConfig
from leaffold.config.head import HeadConfig
from leaffold.config.language_model import LanguageModelConfig
from leaffold.config.leaves import LeavesConfig
from leaffold.config.reading import ReadConfig
from leaffold.config.section import ConfigSection, Count, OneOrMany
from leaffold.config.syntax import parse_argument
from leaffold.config.text_model import TextModelConfig
from leaffold.errors import LeaffoldError


class Config(ConfigSection):
    label: str
    # A key of `core.tasks.registry.TASKS`, which `validate_task_name` checks.
    task: str | None = None
    id: str | None = None
    text: OneOrMany[str] = Field(default_factory=list)
    numeric: OneOrMany[str] = Field(default_factory=list)
    categorical: OneOrMany[str] = Field(default_factory=list)
    ignore: OneOrMany[str] = Field(default_factory=list)
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    workers: Count | None = None
    read: ReadConfig = Field(default_factory=ReadConfig)
    folds: FoldsConfig = Field(default_factory=FoldsConfig)
    text_model: TextModelConfig = Field(default_factory=TextModelConfig)
    language_model: LanguageModelConfig = Field(default_factory=LanguageModelConfig)
    leaves: LeavesConfig = Field(default_factory=LeavesConfig)
    head: HeadConfig = Field(default_factory=HeadConfig)
    booster: BoosterConfig = Field(default_factory=BoosterConfig)

    @property
    def given_roles(self) -> list[tuple[str, str]]:
        """Pairs of column and role. A later role overrides an earlier one: a group may also be a feature."""
        roles = ("group", "time", "weight", "ignore", "id", "text", "numeric", "categorical", "label")
        pairs = []
        for role in roles:
            value = getattr(self, role)
            names = [value] if isinstance(value, str) else value or []
            pairs += [(name, role) for name in names]
        return pairs

    @property
    def raw_string_columns(self) -> list[str]:
        """The columns whose CSV values must not be read as numbers or dates."""
        return [name for name, role in self.given_roles if role in ("id", "text", "categorical", "ignore")]

    @model_validator(mode="after")
    def _validate_roles(self) -> "Config":
        roles: dict[str, str] = {}
        for name, role in self.given_roles:
            previous_role = roles.get(name, role)
            if previous_role != role and (role == "label" or previous_role not in ("group", "time", "weight")):
                raise ValueError(f"Column {name!r} is given as both {previous_role} and {role}.")
            roles[name] = role
        if self.group and self.time:
            raise ValueError(
                "Set group or time, not both: a group that spans time cannot stay on one side of a fold boundary."
            )
        if self.time and self.folds.scheme == "split":
            raise ValueError("With time, the folds are blocks of time, so folds.scheme cannot be split.")
        return self


def make_config(source: Mapping[str, Any] | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Build a config from a mapping and overrides of it. Keys may be dotted."""
    settings: dict[str, Any] = {}
    for layer in (source or {}, overrides or {}):
        for dotted_key, value in layer.items():
            key, *nested_keys = str(dotted_key).split(".")
            for nested_key in reversed(nested_keys):
                value = {nested_key: value}
            _merge_setting(settings, key, value)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise LeaffoldError(" ".join(_format_error(details) for details in error.errors())) from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs, with YAML values."""
    parsed = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise LeaffoldError(f"--set takes KEY=VALUE, not {assignment!r}.")
        parsed[key.strip()] = parse_argument(value, f"The value of --set {key}")
    return parsed


def _merge_setting(settings: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(value, Mapping):
        if not isinstance(settings.get(key), dict):
            settings[key] = {}
        for inner, item in value.items():
            _merge_setting(settings[key], inner, item)
    else:
        settings[key] = value


def _format_error(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"] if not isinstance(part, int))
    if error["type"] == "missing":
        hint = " Pass --label COLUMN, or label= in Python." if key == "label" else ""
        return f"The config needs {key!r}.{hint}"
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        return f"In {key}: {message}" if key else message
    is_parsed_as_mapping = error["type"] == "string_type" and isinstance(error["input"], dict)
    hint = " Put a name with a colon in quotes." if is_parsed_as_mapping else ""
    return f"{key}: {error['msg']}, not {error['input']!r}.{hint}"
