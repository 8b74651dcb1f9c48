"""The heads, by the config's `head.kind`. To add one, implement `HeadLearner` and list it here.

Importing this module also registers the `serializable` classes of every head.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from leaffold.core.heads.base import HeadLearner
from leaffold.core.heads.blend import BlendLearner
from leaffold.core.heads.xgboost.params import validate_constrained_head, validate_positive_weight
from leaffold.core.tasks.target import Target
from leaffold.errors import LeaffoldError, suggest_name

if TYPE_CHECKING:
    from leaffold.config import Config

_LEARNER_CLASSES = {
    "xgboost": "leaffold.core.heads.xgboost.learner:XGBoostLearner",
    "linear": "leaffold.core.heads.linear:LinearLearner",
    "leafnet": "leaffold.core.heads.neural.leafnet:LeafNetLearner",
    "boosted_leafnet": "leaffold.core.heads.neural.boosted_leafnet:BoostedLeafNetLearner",
}
HEADS: dict[str, HeadLearner] = {name: resolve_name(path)() for name, path in _LEARNER_CLASSES.items()}
# Any other head can be a member of the blend.
HEADS["blend"] = BlendLearner(HEADS)


def get_head_learner(config: "Config") -> HeadLearner:
    validate_head_kinds(config)
    return HEADS[config.head.kind]


def validate_head_kinds(config: "Config") -> None:
    """Raise if the config names a head that is not registered. This needs no data."""
    _validate_kind("head.kind", config.head.kind, list(HEADS))
    member_kinds = [kind for kind in HEADS if kind != "blend"]
    for kind in config.head.members:
        _validate_kind("head.members", kind, member_kinds)


def validate_head(config: "Config", target: Target) -> None:
    """Raise, before any training, if the head cannot be fitted to `target` with this config."""
    learner = get_head_learner(config)
    validate_constrained_head(config, uses_leaves=learner.uses_leaves(config))
    validate_positive_weight(config, target)
    learner.validate(config, target)


def head_uses_leaves(config: "Config") -> bool:
    return get_head_learner(config).uses_leaves(config)


def get_worker_packages(config: "Config") -> list[str]:
    """Return the optional packages that the workers need to train the head."""
    return get_head_learner(config).get_worker_packages(config)


def _validate_kind(key: str, kind: str, valid_kinds: list[str]) -> None:
    if kind not in valid_kinds:
        raise LeaffoldError(
            f"{key} must be one of {', '.join(valid_kinds)}, not {kind!r}.{suggest_name(kind, valid_kinds)}"
        )
