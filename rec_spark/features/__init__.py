"""The features' fitted state, and the encoder that turns raw Arrow columns into arrays."""
