"""The manual's table of quality: our models beside tuned baselines, on public data, under one independent scorer."""
