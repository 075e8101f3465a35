"""Find, read and type the rows of users' files and tables, and write results back."""
