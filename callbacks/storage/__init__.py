"""A run's files: the run directory, atomic writes, locks, JSON, YAML and HDF5. No Keras."""
