"""The recommenders' share of the stages, and their own commands."""
