"""report.html: runs or a sweep on one page that needs no network. Start at `report.py`."""
