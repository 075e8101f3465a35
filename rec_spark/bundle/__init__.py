"""A trained model as data: written by `training`, read by `serving`, with no pickle."""
