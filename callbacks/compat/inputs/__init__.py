"""Recording how Keras reads an input, and replaying that in a new process.

| Module | Job |
|---|---|
| `reader`, `passes` | Recording how one input is read |
| `replay` | Repeating that record, with as little reading as the input allows |
| `source` | What those three need of an input. `catalog` lists the module for each kind |
"""
