"""`auto` and the simple models: trying the members, blending them, and making lists from a state."""
