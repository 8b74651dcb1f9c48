"""The `text_model` section: the TF-IDF vectors, and the linear models on them."""

from typing import Annotated

from pydantic import Field

from leaffold.config.section import ConfigSection, Count, OneOrMany, Positive


class TextModelConfig(ConfigSection):
    ngrams: Annotated[int, Field(ge=1, le=5)] = 2
    punctuation: bool = True
    characters: Annotated[int, Field(ge=0)] = 300
    hash_bits: Annotated[int, Field(ge=8, le=24)] = 20
    min_df: Count = 2
    sublinear: bool = True
    C: OneOrMany[Positive] = Field(default_factory=list)
    focus: bool = True
    joint: bool = True
