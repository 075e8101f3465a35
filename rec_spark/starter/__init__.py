"""`rec-spark init`: a first config for a source, from the names of its columns and a sample of its rows."""
