"""What every kind that makes lists shares: the request, its queries and rules, the catalogue, and the search."""
