"""Makes a profile: gathers a model's statistics, fits matrices to them, and tunes the real codec."""
