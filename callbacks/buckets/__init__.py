"""Runs whose `run_dir` is a URL: a local working folder, and its mirror in a bucket."""
