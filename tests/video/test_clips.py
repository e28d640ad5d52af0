"""Reading the clip that a video continues."""

import av
import numpy as np
import pytest

from thor_trt import Error, write_mp4
from thor_trt.video import clips, mp4

FRAMES = np.zeros((12, 32, 64, 3), np.uint8) + np.uint8([220, 30, 0])
FRAMES[..., 2] = 20 * np.arange(12)[:, None, None]


@pytest.mark.parametrize(
    ("fps", "shown"), [(16, range(12)), (48, [1, 4, 7, 10]), (8, np.arange(24) // 2)]
)
def test_a_clip_keeps_its_colours_and_its_speed(tmp_path, fps, shown):
    write_mp4(FRAMES, tmp_path / "a.mp4", fps)
    frames = clips.read_clip(tmp_path / "a.mp4", 32, 32, fps=16)
    np.testing.assert_allclose(np.array(frames, int), FRAMES[list(shown), :, :32], atol=6)


def test_a_phones_clip_is_turned_upright(tmp_path):
    frame = np.zeros((32, 64, 3), np.uint8)
    frame[:, :32] = 255
    write_mp4(frame[None], tmp_path / "a.mp4", 16)
    data = bytearray((tmp_path / "a.mp4").read_bytes())
    matrix = data.index(b"tkhd") + 44
    clockwise = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4")
    data[matrix : matrix + 36] = clockwise.tobytes()
    (tmp_path / "a.mp4").write_bytes(data)
    assert clips.clip_size(tmp_path / "a.mp4", 16) == (32, 64)
    (upright,) = clips.read_clip(tmp_path / "a.mp4", 32, 64, 16)
    assert upright[:24].min() > 240 and upright[40:].max() < 15


@pytest.mark.parametrize(
    ("primaries", "transfer", "kind"),
    [("bt2020", "arib-std-b67", "HLG"), ("bt2020", "smpte2084", "PQ"), ("smpte432", "bt709", "P3")],
)
def test_colours_that_would_fade_are_refused(tmp_path, monkeypatch, primaries, transfer, kind):
    monkeypatch.setattr(mp4, "_COLOUR_TAGS", {"color_primaries": primaries, "color_trc": transfer})
    write_mp4(FRAMES, tmp_path / "a.mp4", 16)
    with pytest.raises(Error, match=f"{kind}.* Save it as SDR"):
        clips.clip_size(tmp_path / "a.mp4", 16)


def test_bad_clips(tmp_path, monkeypatch):
    write_mp4(FRAMES, tmp_path / "a.mp4", 16)
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:-100])
    with av.open(str(tmp_path / "sound.mp4"), "w") as file:
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        silence.rate, stream = 8000, file.add_stream("aac", 8000, layout="mono")
        file.mux([*stream.encode(silence), *stream.encode()])
    for source, message in [
        (tmp_path / "cut.mp4", "cannot read .* as an MP4"),
        (tmp_path / "sound.mp4", "holds no video"),
        (FRAMES[0], r"an array \[F, H, W, 3\]"),
    ]:
        with pytest.raises(Error, match=message):
            clips.read_clip(source, 64, 32, 16)
    monkeypatch.setattr(clips, "MAX_CLIP_BYTES", FRAMES.nbytes - 1)
    with pytest.raises(Error, match="Continue its end"):
        clips.read_clip(tmp_path / "a.mp4", 64, 32, 16)
