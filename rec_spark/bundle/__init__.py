"""The files of a trained model, which `training` writes and `serving` reads. Nothing is pickled."""
