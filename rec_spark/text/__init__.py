"""Text classifiers from Hugging Face, behind the extra `text`."""
