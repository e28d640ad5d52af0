"""Sound inputs for the targets in targets.cpp, which are then damaged."""

import dataclasses
import struct

from tests.plugins.ops.examples import EXAMPLES
from tests.release import archive
from tests.support.trt_driver import Field


def nodes():
    for make in EXAMPLES.values():
        op, inputs = make()
        attributes = ";".join(f"{key}={x}" for key, x in dataclasses.asdict(op).items())
        shapes = (" ".join(map(str, x.shape)) for x in inputs)
        yield "\n".join((f"n{type(op).__name__}", attributes, *shapes)).encode()


def verdicts():
    yield b"vheading\npassed: off by 0.002\n"
    yield b"vheading\nfailed: row 3 of 129 differs\n"


def with_fields(target, op, fields):
    heads = (x.name.encode() + struct.pack("<xBh", x.type, x.length) + x.data for x in fields)
    return f"{target}{op}\n".encode() + b"".join(heads)


def _saved_plugins():
    for version in archive.RELEASES:
        yield from archive.read_json(version, archive.PLUGINS).values()


def attribute_fields():
    for saved in _saved_plugins():
        yield with_fields("b", saved["op"], (Field.of(*x) for x in saved["attributes"].items()))


def saved_fields():
    for saved in _saved_plugins():
        fields = (Field(*x[:3], bytes.fromhex(x[3])) for x in saved["fields"])
        yield with_fields("r", saved["op"], fields)


SEEDS = {x.__name__: x for x in (nodes, verdicts, attribute_fields, saved_fields)}
