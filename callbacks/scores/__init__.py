"""The scores of checkpoints: validation.jsonl, the best checkpoint, and retention."""
