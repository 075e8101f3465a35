"""The stages of a pipeline. Each writes new outputs, then one manifest that names them and what it read."""
