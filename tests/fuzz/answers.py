"""An answer with tool calls, and how a model that goes astray damages it."""

import random

from tests.chat.test_parsing import as_json, as_xml, parse
from tests.fuzz.caps import capped
from tests.fuzz.mutation import damage_bytes

_LONGEST_ANSWER = 400_000  # Characters: about 100,000 tokens.
_TOKEN = 4
_PIECES = (
    *(b"<tool_call>", b"</tool_call>", b"<think>", b"</think>", b"<function=f>", b"</function>"),
    *(b"<parameter=", b"<parameter=o>", b"<parameter=n>", b"</parameter>", b'{"name": "f"'),
    *(b"{", b"}", b"[", b'"', b"\\", b"\n", b" ", b"9", b"\\ud800"),
)


class ToolCalls:
    """Any text is a valid answer, so only a crash, a cap or a dependence on the cuts is a fault."""

    sound = (
        "<think>\nHm.\n</think>\n\nFirst:\n"
        + as_json("f", {"s": 'a "b" \\ <', "o": {"x": [1]}})
        + as_xml("f", s="a\n<b>", n=3, b=True, o='{"x": [1]}', maybe=None)
        + '<tool_call>\n{"arguments": {}, "name": "g"}\n</tool_call>'
    ).encode()

    def __init__(self, _scratch):
        self._found = parse([self.sound.decode()])

    @staticmethod
    def damage(data, random):
        at, piece = random.randrange(len(data)), b"".join(random.sample(_PIECES, 2))
        match random.randrange(8):
            case 0:  # It repeats itself until its context is full.
                piece = random.choice((piece, random.choice(_PIECES), data[at : at + 16]))
                return data[:at] + piece * (_LONGEST_ANSWER // len(piece))
            case 1 | 2:
                return damage_bytes(data, random)
        return data[:at] + piece + data[at + random.choice((0, 1, 12)) :]

    def accepts(self, data):
        """Whether it still gives what the sound answer gives."""
        text = data.decode(errors="replace")
        options = {"thinking": random.Random(data).choice((None, False, True)), "stops": ["STOP"]}
        with capped():
            streamed = parse(
                (text[at : at + _TOKEN] for at in range(0, len(text), _TOKEN)), **options
            )
            assert streamed == parse([text], **options)
        return streamed.get("calls") == self._found["calls"]
