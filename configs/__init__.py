"""Packaged recipes, which `fitrig train NAME` runs."""
