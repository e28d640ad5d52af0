"""Frames to an H.264 MP4 that appears whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import json
import numbers
import os
import queue
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from thor_trt.errors import Error

SETTINGS_KEY = "thor-trt"  # In the JSON of a file's comment.

_ENCODER = "libx264"
_PIXELS = "yuv420p"  # The one format that every player takes.
# Without the second, x264 on AVX-512 reads unset memory, and the same frames give another file.
_QUALITY = {"crf": "17", "x264-params": "cpu-independent=1"}
# Without these tags, players guess the colours from the size.
_COLOUR_TAGS = {
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "bt709",
    "color_range": "tv",
}


def write_mp4(
    frames: np.ndarray,
    path: str | os.PathLike[str],
    fps: float,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Writes uint8 RGB `frames` [F, H, W, 3]. A file at `path` is replaced only on success.

    `settings`, which are a pipeline's, go into the file's comment.
    """
    try:
        frames = np.asarray(frames)
    except (TypeError, ValueError, RuntimeError) as error:  # Unequal sizes, or a tensor on a GPU.
        raise Error(f"the frames are not one array ({error}); give uint8 [F, H, W, 3].") from None
    _check_frames(frames, fps)
    _write(frames, path, fps, settings, lambda place: place)


@contextlib.contextmanager
def writing_mp4(
    path: Path,
    fps: float,
    settings: Callable[[], Mapping[str, Any] | None],
    final_path: Callable[[Path], Path] = lambda place: place,
) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that takes the next frames, which a thread encodes while more are made.

    `settings` is asked once the first have come. `final_path` may change the name at the end.
    """
    chunks: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()
    abandoned = threading.Event()

    def arriving() -> Iterator[np.ndarray]:
        while (chunk := chunks.get()) is not None:
            yield from itertools.takewhile(lambda _: not abandoned.is_set(), chunk)
        if abandoned.is_set():
            raise CancelledError

    def write(frames: Iterator[np.ndarray]) -> None:
        first = next(frames)
        _write(itertools.chain([first], frames), path, fps, settings(), final_path)

    with ThreadPoolExecutor(1) as thread:
        try:
            writing = thread.submit(write, arriving())
            yield chunks.put
            chunks.put(None)
            writing.result()
        finally:
            abandoned.set()
            chunks.put(None)


@contextlib.contextmanager
def opened_mp4(path: str | os.PathLike[str]) -> Iterator[av.container.InputContainer]:
    """Only as an MP4 or a MOV: FFmpeg would follow a URL, or the addresses in a playlist."""
    try:
        with av.open(os.path.realpath(path), "r", format="mp4", metadata_errors="replace") as file:
            yield file
    except (OSError, av.FFmpegError) as error:
        raise Error(f"cannot read {path} as an MP4: {error.strerror}. Check the file.") from None


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raises what `write_mp4` would, before minutes are spent on the frames."""
    with _partial_file(path):
        pass


@contextlib.contextmanager
def _partial_file(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"the video's path must be a string or a Path, not {type(path).__name__}.")
    if Path(path).suffix.lower() != ".mp4":
        raise Error(f"the video is an MP4, so its name must end in .mp4, and {path} does not.")
    if _ENCODER not in av.codecs_available:
        raise Error(f"this PyAV has no {_ENCODER}. Install its wheel: pip install -I av")
    # Absolute, or FFmpeg would read a name with a colon as a protocol.
    destination = Path(os.path.realpath(path))
    partial = destination.with_name(f".{secrets.token_hex(8)}.mp4.partial")
    try:
        if destination.exists() and not destination.is_file():
            raise Error(f"{path} exists and is not a regular file. Choose another name.")
        if destination.exists() and not os.access(destination, os.W_OK):  # A rename would not ask.
            raise Error(f"{path} is write-protected. Choose another name, or make it writable.")
        if not destination.parent.is_dir():
            raise Error(f"there is no folder {destination.parent} for the video. Make it first.")
        partial.touch(exist_ok=False)
        yield partial, destination
    except (OSError, av.FFmpegError) as error:
        raise Error(f"cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _check_frames(frames: np.ndarray, fps: float) -> None:
    shape = frames.shape
    if frames.dtype != np.uint8 or len(shape) != 4 or shape[3] != 3 or not frames.size:
        raise Error(f"the frames are {frames.dtype} {list(shape)}; give uint8 [F, H, W, 3].")
    if shape[1] % 2 or shape[2] % 2:
        raise Error(f"H.264 needs an even width and height, not {shape[2]}x{shape[1]}. Crop them.")
    if not isinstance(fps, numbers.Real) or not 1 <= fps <= 1000:
        raise Error(f"fps must be from 1 to 1000, not {fps!r}.")


def _write(
    frames: Iterable[np.ndarray],
    path: str | os.PathLike[str],
    fps: float,
    settings: Mapping[str, Any] | None,
    final_path: Callable[[Path], Path],
) -> None:
    tags = {"comment": json.dumps({SETTINGS_KEY: settings})} if settings else {}
    with _partial_file(path) as (partial, destination):
        _encode(frames, partial, Fraction(float(fps)).limit_denominator(1001), tags)
        partial.replace(final_path(destination))


def _encode(frames: Iterable[np.ndarray], path: Path, fps: Fraction, tags: dict[str, str]) -> None:
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as file:
        file.metadata.update(tags)
        stream = file.add_stream(_ENCODER, fps, options=_QUALITY | _COLOUR_TAGS)
        assert isinstance(stream, av.VideoStream)
        stream.pix_fmt = _PIXELS
        for index, rgb in enumerate(frames):
            if not index:
                stream.height, stream.width = rgb.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
            frame = frame.reformat(
                format=_PIXELS, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
