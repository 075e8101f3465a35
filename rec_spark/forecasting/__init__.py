"""Forecasters from neuralforecast, behind the extra `forecast`."""
