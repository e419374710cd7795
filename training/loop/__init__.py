"""`model.fit` with executions that can end at any step."""
