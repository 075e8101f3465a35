"""Spark and Delta: sessions, tables, joins, splits, the encoded table and batch inference."""
