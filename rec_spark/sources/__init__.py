"""Users' files and tables: finding, reading and typing their rows, and writing results back."""
