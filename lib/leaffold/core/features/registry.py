"""The feature generators, in the order of their columns. To add one, implement `FitFeatureGenerator` and list it."""

from pkgutil import resolve_name

from leaffold.core.features.base import FitFeatureGenerator

_FIT_FUNCTIONS = [
    "leaffold.core.features.linear:fit_linear_scores",
    "leaffold.core.features.vectors:fit_vector_features",
    "leaffold.core.features.encodings:fit_target_encodings",
    "leaffold.core.features.lengths:fit_text_lengths",
    "leaffold.core.features.dates:fit_date_parts",
    "leaffold.core.features.entity_statistics:fit_entity_statistics",
]
FEATURE_GENERATORS: list[FitFeatureGenerator] = [resolve_name(path) for path in _FIT_FUNCTIONS]
# Fine-tuning is a Spark stage of its own, but its generator must be registered for `deserialize`.
resolve_name("leaffold.core.features.finetuned:FineTunedScores")
