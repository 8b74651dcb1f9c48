"""A generated product table, for the demo and the tests: python -m leaffold.demo DIRECTORY"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

_PRODUCTS = {
    "audio": ["headphones", "speaker", "turntable", "microphone"],
    "garden": ["hose", "planter", "shears", "lantern"],
    "kitchen": ["kettle", "skillet", "blender", "grinder"],
    "outdoor": ["tent", "backpack", "stove", "hammock"],
}
# Each phrase's effect on the log odds of a click.
_QUALITY_EFFECTS = {
    "sturdy": 0.9,
    "handmade": 1.2,
    "compact": 0.3,
    "plain": -0.3,
    "refurbished": -0.9,
    "scratched": -1.5,
}
_TERMS_EFFECTS = {
    "free shipping": 1.0,
    "two-year warranty": 0.7,
    "gift wrapped": 0.2,
    "no warranty": -1.0,
    "no returns": -1.2,
}
_COLOURS = ["black", "white", "red", "green", "blue", "grey", "orange", "silver"]


def products(row_count: int, seed: int = 0, interaction: float = 0) -> pd.DataFrame:
    """Return a table whose `clicked` depends on the description, the rating, and the price within the category.

    With `interaction`, a higher rating reduces the negative effect of price, which only the trees can learn.
    """
    rng = np.random.default_rng(seed)
    category = rng.integers(len(_PRODUCTS), size=row_count)
    product = np.array(list(_PRODUCTS.values()))[category, rng.integers(4, size=row_count)]
    quality = rng.choice(list(_QUALITY_EFFECTS), row_count)
    terms = rng.choice(list(_TERMS_EFFECTS), row_count)
    colour = rng.choice(_COLOURS, row_count)
    relative_price = rng.normal(size=row_count)
    rating = rng.uniform(1, 5, row_count).round(1)
    text_effect = [
        _QUALITY_EFFECTS[first] + _TERMS_EFFECTS[second] for first, second in zip(quality, terms, strict=True)
    ]
    log_odds = (
        text_effect + 0.6 * (rating - 3) - 0.8 * relative_price - 0.5 + interaction * relative_price * (rating - 3)
    )
    return pd.DataFrame(
        {
            "product_id": np.arange(row_count) + seed * row_count,
            "description": [
                "{} {} in {}, {}".format(*words) for words in zip(quality, product, colour, terms, strict=True)
            ],
            "category": np.array(list(_PRODUCTS))[category],
            "price": np.exp(3 + 0.5 * category + 0.4 * relative_price).round(2),
            "rating": rating,
            "clicked": (rng.logistic(size=row_count) < log_odds).astype(np.int64),
        }
    )


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    products(10_000, interaction=0.9).to_parquet(output_directory / "products.parquet")
    products(1000, seed=10).drop(columns="clicked").to_parquet(output_directory / "new_products.parquet")
