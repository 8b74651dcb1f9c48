"""The `leaves:` section: which tree ensembles emit leaf ids, and for which rows."""

from dataclasses import dataclass, field
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from leaffold.config.section import ConfigSection, Count, Fraction, OneOrMany, Positive

# Leaf ids are 16-bit integers.
MAX_LEAVES = 2**15


@dataclass(frozen=True)
class EnsembleSpec:
    """One ensemble: a `LeafBlockConfig` with one depth, one seed and a name of its own."""

    name: str
    library: str | None
    depth: int | None
    leaves: int | None
    trees: int
    learning_rate: float
    seed: int
    subsample: float
    early_stopping: int | None
    columns: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    categories: dict[str, list[str]] = field(default_factory=dict)


class LeafBlockConfig(ConfigSection):
    """An ensemble to fit, several if `depth` or `seed` is a list, or the user's own trained `model`."""

    # Unset: xgboost, or whichever wrote `model`.
    library: str | None = None
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    # With neither set, trees have depth 6, or 63 leaves in LightGBM.
    depth: OneOrMany[Annotated[int, Field(ge=1, le=15)]] = Field(default_factory=list)
    leaves: Annotated[int, Field(ge=2, le=MAX_LEAVES)] | None = None
    # The maximum leaf ids per row. Where each round grows a tree per class, the classes share this number.
    trees: Count = 100
    learning_rate: Positive = 0.1
    seed: OneOrMany[Annotated[int, Field(ge=0, lt=2**31)]] = Field(default_factory=list)
    # The fraction of rows per tree. Unset: all, or 0.8 if there is a seed, which would otherwise change nothing.
    subsample: Annotated[float, Field(gt=0, le=1)] | None = None
    # Stop after this many rounds without gain on the last tenth of the sample.
    early_stopping: Count | None = None
    # Unset: every column. With `model`: its inputs in order, where it does not name them as the table does.
    columns: OneOrMany[str] = Field(default_factory=list)
    # Passed to the library unchanged.
    params: dict[str, Any] = Field(default_factory=dict)
    model: str | None = None
    # With `model`: a column's values in the order of their codes, where the file does not record them.
    categories: dict[str, list[str]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_keys(self) -> "LeafBlockConfig":
        training_keys = ("depth", "leaves", "trees", "learning_rate", "seed", "subsample", "early_stopping", "params")
        for key in training_keys if self.model else ():
            if getattr(self, key) != LeafBlockConfig.model_fields[key].get_default(call_default_factory=True):
                raise ValueError(f"A block with 'model' is used as it was trained, so it takes no {key!r}.")
        if self.categories and not self.model:
            raise ValueError("'categories' describes a trained model, so it needs 'model'.")
        for key in ("depth", "seed", "columns"):
            if len(set(getattr(self, key))) < len(getattr(self, key)):
                raise ValueError(f"{key!r} lists a value twice.")
        return self

    def expand_specs(self, stem: str) -> list[EnsembleSpec]:
        """Return a spec per combination of `depth` and `seed`."""
        shared = self.model_dump(exclude={"library", "name", "depth", "seed", "subsample"})
        depths: list[int | None] = [*self.depth] or [None]
        return [
            EnsembleSpec(
                name=self._build_name(stem, depth, seed),
                library=self.library or (None if self.model else "xgboost"),
                depth=depth,
                seed=seed,
                subsample=self.subsample or (0.8 if self.seed else 1.0),
                **shared,
            )
            for depth, seed in product(depths, self.seed or [0])
        ]

    def _build_name(self, stem: str, depth: int | None, seed: int) -> str:
        depth_suffix = f"_depth{depth}" if len(self.depth) > 1 else ""
        seed_suffix = f"_seed{seed}" if len(self.seed) > 1 else ""
        return stem + depth_suffix + seed_suffix


class LeavesConfig(ConfigSection):
    mode: Literal["in_sample", "held_out", "hybrid"] | None = None
    # The fraction of training rows in the leaf training set (part A).
    split: Fraction = 0.5
    # The maximum number of rows that the ensembles are fitted on.
    sample: Count = 100_000
    output: Literal["array", "columns", "one_hot"] = "array"
    blocks: OneOrMany[LeafBlockConfig] = Field(
        default_factory=lambda: [LeafBlockConfig(library="xgboost"), LeafBlockConfig(library="lightgbm")]
    )

    def expand_specs(self) -> list[EnsembleSpec]:
        """Return every ensemble, in order. A block without a name takes its library's: xgboost, xgboost_2 and so on."""
        used_names = {block.name.lower() for block in self.blocks if block.name}
        specs = []
        for block in self.blocks:
            stem = base = block.name or block.library or ("model" if block.model else "xgboost")
            number = 1
            while not block.name and stem.lower() in used_names:
                number += 1
                stem = f"{base}_{number}"
            used_names.add(stem.lower())
            specs += block.expand_specs(stem)
        return specs

    @model_validator(mode="after")
    def _validate_unique_names(self) -> "LeavesConfig":
        # Names become Spark columns, which ignore case.
        names = [spec.name.lower() for spec in self.expand_specs()]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"Two blocks are named {name!r}.")
        return self
