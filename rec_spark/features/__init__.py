"""What a feature is, its fitted state, and the one encoder from raw Arrow columns to arrays."""
