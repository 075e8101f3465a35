"""Views of the events before a time: histories, counts, seen items, repeats and trends.

Each view is computed for a training row at that row's own time, or for inference from all the events given.
"""
