"""Tree ensembles as flat arrays: leaf ids, margins and readable rules, without the library that trained them."""

from leaffold.core.trees.block import LeafBlock
from leaffold.core.trees.external_model import ExternalEnsemble, get_external_columns
from leaffold.core.trees.fitting import fit_blocks, validate_blocks
from leaffold.core.trees.forest import Forest
from leaffold.core.trees.rules import Rule

__all__ = ["ExternalEnsemble", "Forest", "LeafBlock", "Rule", "fit_blocks", "get_external_columns", "validate_blocks"]
