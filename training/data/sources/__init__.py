"""The data sources that `data.name` can choose. `catalog.py` lists them."""
