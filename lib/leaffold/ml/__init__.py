"""Stages for `pyspark.ml`. docs/pipelines.md describes them."""

from leaffold.errors import import_extra

import_extra("pyspark", "spark")

from leaffold.ml.leaves import LeafEncoder, LeafEncoderModel  # noqa: E402
from leaffold.ml.predictor import Leaffold, LeaffoldModel  # noqa: E402
from leaffold.ml.text import TextScorer, TextScorerModel  # noqa: E402

__all__ = ["LeafEncoder", "LeafEncoderModel", "Leaffold", "LeaffoldModel", "TextScorer", "TextScorerModel"]
