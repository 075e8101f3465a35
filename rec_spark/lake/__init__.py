"""Everything that runs on Spark: sessions, sources, Delta tables, splits, fitting and batch inference."""
