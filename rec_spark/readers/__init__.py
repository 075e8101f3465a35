"""Plan which rank reads which rows, and read Parquet files into batches through Petastorm or Arrow."""
