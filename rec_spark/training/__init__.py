"""The code that runs in a rank. Only `job`, `events`, `rank` and `user_callbacks` are light enough for the driver to import."""
