"""The methods that our models are compared with, each fitted by its own library.

A baseline takes the training rows, the test rows without their labels, and a seed, and returns an output like ours. It
chooses its hyperparameters on validation rows that the seed draws from the training rows, and is then fitted again on
all the training rows.
"""
