"""The language model's steps in a fit: encoding before the text stage, or fine-tuning after it."""
