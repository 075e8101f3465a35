"""The epoch plan, and Parquet files to batches through Petastorm or Arrow."""
