"""The recommenders' implementation of each stage, and the commands that only recommenders have."""
