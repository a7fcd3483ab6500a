"""Training scripts that take the flags of their originals, and survive what those do not."""
