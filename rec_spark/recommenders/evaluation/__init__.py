"""Measuring any kind of recommender on held-out rows, by its scores or by its top-k lists."""
