"""What runs in a rank. Only `job`, `events` and `rank` are light enough for the driver to import."""
