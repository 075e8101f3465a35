"""A pipeline's folder and its MLflow stores: the context, the manifests, the lock and the copies of models."""
