"""The past as a state that takes events: each user's events, the items' counts, and which items occur together."""
