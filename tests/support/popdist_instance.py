"""One of two instances behind the popdist double. Prints what it saw, as JSON."""

import json
import math
import sys
from multiprocessing.connection import Connection

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.backends.clusters import popdist_cluster
from fitrig.callbacks.compat.version import IS_KERAS_2
from tests.support import poplar
from tests.support.ipu_models import ipu_model, whole_batches
from tests.support.models import Rows, constant_model, evaluate, fit


def callbacks(model, rows, **more):
    hyperparams = {"distributed_training": True}
    return [*CallbackFactory.get_callbacks(0, 8, model, 4, hyperparams=hyperparams, **more), rows]


def stock_loop(rank):
    model, rows, tested = constant_model(2), Rows(2), Rows(1)
    # Only one instance saves, as only one on each host does in Graphcore's application.
    saving = callbacks(model, rows, checkpoint_period=0 if rank else 2)
    history = fit(model, [[1, 3, 5, 7], [11, 13, 15, 17]][rank], saving)
    evaluate(model, [[1, 1, 1], [9]][rank], callbacks(model, tested))
    return {"rows": rows.rows, "history": history.history["loss"], "tested": tested.rows}


def ipu_loop(rank):
    poplar.IPUOutfeedQueue.replicas = 2
    queue, rows, tested, plain = poplar.IPUOutfeedQueue(), Rows(2), Rows(1), Rows(2)
    model, queues = ipu_model(2, queue), [("loss", queue)]
    data = whole_batches([100 * rank + value for value in range(8)])
    model.fit(data, callbacks=callbacks(model, rows, outfeed_queues=queues))
    padded = callbacks(model, tested, outfeed_queues=queues, correct_metric=("loss", 2))
    model.evaluate(data, callbacks=padded)
    model.fit(data, callbacks=callbacks(model, plain))
    return {"rows": rows.rows, "tested": tested.rows, "plain": plain.rows}


def main(rank, descriptor):
    poplar.install_popdist(rank, Connection(descriptor))
    cluster = popdist_cluster()
    numbers = [[2.0**40, 0.1, 1e300, math.inf, math.nan], [1, 0.2, 1e300, 1, 1]][rank]
    seen = {
        "cluster": [cluster.rank, cluster.size, cluster.reduces_logs, popdist_cluster() is cluster],
        "sum": cluster.sum(numbers).tolist(),
        "broadcast": cluster.broadcast(f"from {rank}", source=1),
        "stock": stock_loop(rank),
        "ipu": ipu_loop(rank) if IS_KERAS_2 else None,
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
