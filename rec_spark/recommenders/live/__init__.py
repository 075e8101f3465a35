"""`stream`: keeping the state of the past, and the lists that follow from it, minutes old."""
