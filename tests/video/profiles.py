"""ICC profiles, written from their colour spaces' published numbers."""

import itertools
import struct

import numpy as np

D50 = (0.9642, 1.0, 0.8249)
# The XYZ of red, green and blue, adapted to D50.
SRGB = ((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141))
DISPLAY_P3 = ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
ADOBE_RGB = ((0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446))


def _fixed(*values):
    return b"".join(struct.pack(">i", round(x * 65536)) for x in values)


def _tag(kind, content):
    return kind + bytes(4) + content


def _gamma(exponent):
    return _tag(b"para", bytes(4) + _fixed(exponent))


def _profile(kind, tags):
    tags = tags | {b"wtpt": _tag(b"XYZ ", _fixed(*D50))}
    table, content, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, tag in tags.items():
        table += struct.pack(">4sII", name, start + len(content), len(tag))
        content += tag
    header = struct.pack(">I4xI12s12x4s28x", start + len(content), 0x4000000, kind, b"acsp")
    return (header + _fixed(*D50)).ljust(128, b"\0") + table + content


def rgb(primaries, gamma):
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {channel + b"XYZ": _tag(b"XYZ ", _fixed(*primary)), channel + b"TRC": _gamma(gamma)}
    return _profile(b"mntrRGB XYZ ", tags)


def grey(gamma):
    return _profile(b"mntrGRAYXYZ ", {b"kTRC": _gamma(gamma)})


def grey_inks():
    """CMYK in which any one ink prints the grey of lightness 40."""
    corners = itertools.product((0, 1), repeat=4)
    lab = b"".join(bytes([102 if any(inks) else 255, 128, 128]) for inks in corners)
    ramp, matrix = bytes(range(256)), _fixed(*np.eye(3).flat)
    table = _tag(b"mft1", bytes([4, 3, 2, 0]) + matrix + 4 * ramp + lab + 3 * ramp)
    return _profile(b"prtrCMYKLab ", {b"A2B0": table})


def encode_srgb(light):
    return 255 * (1.055 * np.asarray(light) ** (1 / 2.4) - 0.055)


def in_srgb(colour, primaries, gamma):
    xyz = (np.array(colour) / 255) ** gamma @ np.array(primaries)
    return encode_srgb(xyz @ np.linalg.inv(SRGB))
