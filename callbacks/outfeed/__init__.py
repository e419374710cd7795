"""The queue on the device, and the callbacks that drain it."""
