"""All that relies on Keras's private names, on its stack frames or on its version."""
