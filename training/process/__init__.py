"""This process: its exit codes, its terminal, and how it imports TensorFlow and the extras."""
