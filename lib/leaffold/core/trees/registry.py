"""The tree libraries, by the name that a config gives them."""

from leaffold.core.trees import catboost_trees, lightgbm_trees, xgboost_trees
from leaffold.core.trees.library import TreeLibrary
from leaffold.errors import LeaffoldError, suggest_name

LIBRARIES: dict[str, TreeLibrary] = {
    "xgboost": xgboost_trees,
    "lightgbm": lightgbm_trees,
    "catboost": catboost_trees,
}


def get_library(name: str) -> TreeLibrary:
    if name not in LIBRARIES:
        raise LeaffoldError(
            f"There is no tree library {name!r}.{suggest_name(name, LIBRARIES)} Use {', '.join(LIBRARIES)}."
        )
    return LIBRARIES[name]
