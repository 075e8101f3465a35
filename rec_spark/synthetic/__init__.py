"""Generated data with a planted signal, for the demo, tests and benchmarks."""
