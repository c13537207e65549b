"""What a model runs, and how fast."""
