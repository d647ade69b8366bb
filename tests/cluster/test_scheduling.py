import threading
import uuid

import pytest

from tidetune.cluster.runtime.resources import Capacity
from tidetune.core.errors import InputError
from tidetune.search_spaces.schema import Resources
from tidetune.training.devices import DeviceLock

HEAD, CPUS, GPUS = {"memory": 8e9}, {"CPU": 4}, {"CPU": 16, "GPU": 4}


@pytest.mark.parametrize(
    ("resources", "nodes", "slots"),
    [
        ({}, [HEAD, CPUS, CPUS], 8),
        ({}, [HEAD, CPUS, GPUS, GPUS], 8),
        ({"gpus": 0.3}, [GPUS], 12),
        ({"gpus": 0, "cpus": 3}, [CPUS, GPUS], 6),
        ({"concurrent": 3}, [GPUS], 3),
    ],
)
def test_slot_count_uses_all_devices(resources, nodes, slots):
    assert Capacity.from_nodes(Resources(**resources), nodes).count_slots(nodes) == slots


@pytest.mark.parametrize(
    ("resources", "cause"), [({"gpus": 1}, "no GPU"), ({"cpus": 5}, "more than 4")]
)
def test_unsatisfiable_resources_raise_input_error(resources, cause):
    with pytest.raises(InputError, match=cause):
        Capacity.from_nodes(Resources(**resources), [HEAD, CPUS])


def test_memory_limits_sum_to_node_limit():
    node = CPUS | {"object_store_memory": 1e9}
    capacity = Capacity.from_nodes(Resources(memory="8GB"), [node])
    per_actor, per_trial = capacity.get_memory_limits(node)
    assert 4 * per_actor + 4 * per_trial == pytest.approx(8e9)
    assert 4 * per_actor < 1e9


def test_exclusive_lock_waits_for_holders_and_blocks_new_ones():
    lock, events = DeviceLock(uuid.uuid4().hex), []

    def acquire_lock(name, exclusive):
        with lock.acquire(exclusive=exclusive):
            events.append(name)

    threads = [
        threading.Thread(target=acquire_lock, args=a) for a in (("measure", True), ("next", False))
    ]
    with lock.acquire(exclusive=False):
        acquire_lock("colocated", exclusive=False)
        for thread in threads:
            thread.start()
            thread.join(0.3)
        events.append("epoch ends")
    for thread in threads:
        thread.join()
    assert events == ["colocated", "epoch ends", "measure", "next"]
