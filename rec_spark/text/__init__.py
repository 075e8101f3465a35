"""Text classifiers from Hugging Face. They need the `text` extra."""
