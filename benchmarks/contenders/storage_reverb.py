"""Draws of Atari transitions from a Reverb server in this process. It needs TensorFlow 2.15."""

import reverb
import tensorflow as tf

from benchmarks import atari_games as games
from benchmarks import reverb_loopback
from benchmarks import workload as w
from benchmarks.workload import Case

PACKAGES = ["dm-reverb"]

_servers = []


def transitions(batch: int) -> Case:
    items = games.transitions()
    signature = {name: tf.TensorSpec(field.shape[1:], field.dtype) for name, field in items.items()}
    server = reverb.Server([reverb_loopback.uniform_table(games.DRAWN_FROM, signature)])
    _servers.append(server)
    address = f"127.0.0.1:{server.port}"
    # Chunks of one item, so that a draw decodes no frame that it does not return.
    with reverb.Client(address).trajectory_writer(1) as writer:
        for item in w.unstack(items):
            writer.append(item)
            newest = {name: column[-1] for name, column in writer.history.items()}
            writer.create_item(reverb_loopback.TABLE, 1, newest)
            writer.flush(block_until_num_items=20)
    dataset = reverb.TrajectoryDataset.from_table_signature(
        address, reverb_loopback.TABLE, 2 * batch
    )
    return w.calls(iter(dataset.batch(batch)).__next__, 60)
