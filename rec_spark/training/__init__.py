"""The code that runs in a rank. The driver imports only `job`, `events`, `rank` and `user_callbacks`."""
