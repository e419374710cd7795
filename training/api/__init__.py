"""What scripts call: `fit`, `validate`, `export`, `load_predictor` and `Experiment`."""
