"""The models that `model.name` can choose. `catalog.py` lists them."""
