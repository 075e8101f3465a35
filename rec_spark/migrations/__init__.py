"""Conversions of what earlier releases stored. No other package knows an older format."""
