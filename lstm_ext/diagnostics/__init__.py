"""Tools that tell a user what ran, and whether it helped."""
