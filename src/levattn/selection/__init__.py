"""Which implementation serves a call: the pure choice, the probe, and agreement among ranks."""
