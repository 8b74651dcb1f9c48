"""Text scores: a linear model on each text column's TF-IDF vectors, and a joint model on all columns."""

from leaffold.core.features.linear.blocks import MANY_CLASSES
from leaffold.core.features.linear.fitting import JOINT, JOINT_PARTS, LABEL_BANDS, fit_linear_scores
from leaffold.core.features.linear.scores import LinearScores

__all__ = ["JOINT", "JOINT_PARTS", "LABEL_BANDS", "MANY_CLASSES", "LinearScores", "fit_linear_scores"]
