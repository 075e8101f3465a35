"""Fitting what every kind of recommender reads and predicts: vocabularies, numbers, vectors, counts and labels."""
