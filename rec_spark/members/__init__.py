"""The simple models. Each can be a baseline, a member of a blend, or the model that is served."""
