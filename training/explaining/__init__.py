"""Looking inside one training step."""
