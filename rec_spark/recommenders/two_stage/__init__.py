"""Two-stage models: candidate generation from several sources, and a ranker that orders the candidates."""
