"""All bundles on the backend `tensorrt` share one stream. This runs on the fake CUDA runtime."""

import threading

import numpy as np

from tests.runtime.conftest import cuda, plugins  # noqa: F401
from thor_trt.runtime.trt.device import open_device


def test_a_capture_does_not_take_in_another_threads_work(cuda):  # noqa: F811
    device, source, found = open_device(), np.ones(4, np.uint8), np.zeros(4, np.uint8)
    memory = device.allocate(4, "a test")
    other = threading.Thread(target=device.copy, args=(memory.address, source.ctypes.data, 4))

    def enqueue():
        other.start()
        other.join(timeout=0.1)
        return True

    assert device.capture(enqueue)
    other.join()
    device.copy(found.ctypes.data, memory.address, 4)
    device.synchronize()
    assert found.tolist() == source.tolist()
