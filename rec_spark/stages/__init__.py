"""The stages of a pipeline. Each writes new outputs, then a manifest that records its inputs and outputs."""
