"""The rows that a config describes: opened, ingested, split, or given to a trained model."""
