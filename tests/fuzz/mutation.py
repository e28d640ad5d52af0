"""Seeded damage to bytes and to JSON. Each function takes a `random.Random`."""

import copy
import json
import re

EDGES = (0, 1, -1, 2, 3, 7, 64, 129, 65536, 2**24 + 1, 2**31 - 1, -(2**31), 2**32, 2**63 - 1)
VALUES = (
    *EDGES,
    *(0.5, 1e308, float("inf"), float("nan"), None, True, False),
    *("", "x", "../x", "a/b", "\0", "\ud800", "x" * 5000, [], [[]], [0], ["x"], {}, {"x": {}}),
)


def damage_bytes(data, random):
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        numbers = [found.span() for found in re.finditer(rb"\d+", data[:100_000])]
        start = random.randrange(len(data) + 1)
        end = start + random.choice((0, 1, 1, 2, 4, 8, 64))
        match random.randrange(8):
            case 0:
                new = b""
            case 1:
                new, end = b"", len(data)
            case 2:
                new = data[random.randrange(len(data) + 1) :][:32]
            case 3:
                new, end = (random.choice(EDGES) % 2**32).to_bytes(4, "little"), start + 4
            case 4 | 5 | 6 if numbers:
                (start, end), new = random.choice(numbers), b"%d" % random.choice(EDGES)
            case _:
                new = random.randbytes(end - start)
        data = data[:start] + new + data[end:]
    return data


def places(value, path=()):
    """The path to everything in a JSON value, but for the later elements of a list."""
    children = (
        value
        if isinstance(value, dict)
        else range(min(len(value), 3))
        if isinstance(value, list)
        else ()
    )
    for key in children:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def replaced(value, path, new):
    """A copy. With `...` for `new`, what is at `path` is removed."""
    value = copy.copy(value)
    if len(path) > 1:
        value[path[0]] = replaced(value[path[0]], path[1:], new)
    elif new is ...:
        del value[path[0]]
    else:
        value[path[0]] = new
    return value


def damage_json(data, random):
    """Mostly still JSON, so that it gets past the library's parser to ours."""
    if random.randrange(10) == 0:
        return damage_bytes(data, random)
    value = json.loads(data)
    value = replaced(value, random.choice(list(places(value))), random.choice((*VALUES, ...)))
    return json.dumps(value).encode()
