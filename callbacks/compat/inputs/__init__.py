"""Recording how Keras reads an input, and replaying that in a new process.

| Module | Job |
|---|---|
| `position` | The way in: one call to `fit`, with its training and its validation data |
| `keras_loop` | Starting Keras's own loop inside an epoch |
| `reader`, `passes` | Recording how one input is read |
| `replay` | Repeating that record, with as little reading as the input allows |
| `source` | What those need of an input. `catalog` lists the module for each kind |
"""
