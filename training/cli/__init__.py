"""The `fitrig` command. Nothing here imports TensorFlow until the input has been checked."""
