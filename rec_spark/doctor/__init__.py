"""`rec-spark doctor`: checks of the environment, and a self-test of training."""
