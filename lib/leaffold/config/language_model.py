"""The `language_model` section: a pretrained transformer, and what is done with vectors."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from leaffold.config.section import ConfigSection, Count, OneOrMany, Positive


class LanguageModelConfig(ConfigSection):
    name: Annotated[str, Field(min_length=1)] | None = None
    revision: str | None = None
    mode: Literal["frozen", "finetune", "embeddings", "svd"] = "frozen"
    columns: OneOrMany[str] = Field(default_factory=list)
    prefix: str | None = None
    max_tokens: Annotated[int, Field(ge=8)] | None = None
    precision: Literal["auto", "int8", "float32"] = "auto"
    cache: str | None = None
    components: Count = 24
    epochs: Positive = 2
    learning_rate: Positive = 5e-4
    batch_size: Count = 16
    rank: Annotated[int, Field(ge=1, le=64)] = 8

    @model_validator(mode="after")
    def _validate_mode(self) -> "LanguageModelConfig":
        if not self.name and (self.mode == "finetune" or self.columns):
            raise ValueError("Set name, to a Hugging Face model or a directory.")
        if self.mode == "finetune" and self.precision == "int8":
            raise ValueError("Fine-tuning works in float32, so precision cannot be int8.")
        return self

    def select_text_columns(self, roles: dict[str, str]) -> list[str]:
        """Return the columns that the transformer reads."""
        texts = [name for name, role in roles.items() if role == "text" and self.name]
        return [name for name in texts if name in (self.columns or texts)]
