"""The process that the sanitizer watches: launches stored cases through the C ABI, without torch.

After each launch has ended, it prints `launched SYMBOL` for each of its kernels.
"""

import argparse
import contextlib
import ctypes
import json
import math
import time
from pathlib import Path

from tests.plugins.isolation.cuda_driver import Driver
from thor_trt import contracts
from thor_trt.kernels import abi

POISON = b"\xff"
ITEM_BYTES = {"bfloat16": 2, "float32": 4, "int8": 1, "int32": 4}


def replay(driver, path, tactic_name, missing_bytes=0):
    """Each output is `missing_bytes` too short."""
    case = json.loads(path.read_text())
    node = abi.Node(contracts.make_op(case["op"], case["attributes"]))
    tactic = next(tactic for tactic in node.tactics if tactic.name == tactic_name)
    with contextlib.ExitStack() as stack, path.with_suffix(".bin").open("rb") as data:

        def allocate(contents):
            return stack.enter_context(driver.allocate(contents))

        def read_input(dtype, shape, strides, misalignment, size):
            address = allocate(POISON * misalignment + data.read(size)) + misalignment
            return abi.view(address, dtype, shape, strides)

        def make_output(dtype, shape):
            address = allocate(POISON * (math.prod(shape) * ITEM_BYTES[dtype] - missing_bytes))
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            return abi.view(address, dtype, shape, strides)

        inputs = [read_input(**tensor) for tensor in case["inputs"]]
        apart = [make_output(*output) for output in node.outputs(inputs)]
        size = node.workspace_bytes(tactic, inputs)
        # From an odd address, the room for alignment is spent in front, not left behind.
        workspace = allocate(POISON * (size + 1)) + 1

        def launch(outputs):
            def enqueue():
                node.launch(tactic, inputs, outputs, workspace, size, driver.stream.value)

            enqueue()
            driver.wait()
            for symbol in driver.kernels_of(enqueue):
                print("launched", symbol, flush=True)

        launch(apart)
        states = {f"next_{name}": x for name, x in zip(node.op.inputs(), inputs, strict=True)}
        if states.keys() & node.op.outputs().keys():
            launch([states.get(name, x) for name, x in zip(node.op.outputs(), apart, strict=True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path)
    parser.add_argument("--tactic", default="portable")
    parser.add_argument("--preload", help="a library that the tactic opens by name")
    parser.add_argument("--missing-bytes", type=int, default=0, help="plants an overrun")
    parser.add_argument("--race", type=Path, help="the cubin of planted_race.cu")
    options = parser.parse_args()
    if options.preload:
        ctypes.CDLL(options.preload)
    driver = Driver()
    driver.open()
    if options.race:
        threads = 64
        with driver.allocate(bytes(range(4 * threads))) as address:
            driver.run_cubin(options.race, "thor_trt_planted_race", threads, address)
    start = time.monotonic()
    for path in options.cases:
        print(f"case {path.stem} at {time.monotonic() - start:.1f} s", flush=True)
        replay(driver, path, options.tactic, options.missing_bytes)
    print(f"finished at {time.monotonic() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
