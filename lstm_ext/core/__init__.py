"""What every layer of the package shares: the description of a call, and its validation."""
