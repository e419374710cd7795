"""All of the harness that relies on Keras's private names."""
