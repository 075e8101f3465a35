"""Forecasters from neuralforecast. They need the `forecast` extra."""
