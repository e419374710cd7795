"""Each step's values, from the device to the host."""
