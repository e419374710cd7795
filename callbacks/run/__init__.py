"""`Run`, which begins, validates, saves and stops a run, and the objects that it works with."""
