"""Retrievers, such as two towers and sequence models, which search a catalogue of item vectors."""
