"""The ways to run a call, and the choice between them."""
