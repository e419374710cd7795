"""Finding bad steps, and training on without them."""
