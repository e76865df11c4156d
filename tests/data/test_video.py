import struct
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from amp_zoo.data.clips import Clip, FrameCache, find_clips
from amp_zoo.data.images import write_png
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.video import Video
from amp_zoo.errors import UserError
from tests.helpers import assert_identical, write_video


def moving_frames(count=40):
    image = torch.randint(256, (3, 32, 48), dtype=torch.uint8)
    return torch.stack([image.roll(shift, dims=2) for shift in range(count)])


def decode_all(path):
    with av.open(str(path)) as file:
        frames = [torch.from_numpy(x.to_ndarray(format="rgb24")) for x in file.decode(video=0)]
    return torch.stack(frames).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("name", "codec", "times"),
    [
        ("a.mp4", "libx264", None),
        ("variable: rate.mkv", "libx264", [n * n // 4 + n for n in range(40)]),
        ("a.avi", "libx264", None),
        ("a.avi", "mpeg4", None),
        ("a.ts", "libx264", None),
        ("a.mpg", "mpeg2video", None),
        ("a.webm", "libvpx-vp9", None),
        ("raw.h264", "libx264", None),
        ("a.3gp", "mpeg4", None),
        ("a.mxf", "mpeg2video", None),
        ("a.m2ts", "libx264", None),
        ("a.vob", "mpeg2video", None),
    ],
)
def test_any_frame_equals_that_of_decoding_from_the_start(name, codec, times, tmp_path, caplog):
    path = write_video(tmp_path / name, moving_frames(), codec, times, g="12", bf="2")
    expected, (clip,) = decode_all(path), find_clips(tmp_path, ImageReader())
    assert len(clip) == len(expected) == 40
    assert "cut short" not in caplog.text
    for start in torch.randperm(39).tolist():
        assert_identical(clip.read(start, 2), expected[start : start + 2])


def test_seeking_in_a_real_video_from_an_old_encoder(real_data):
    path = real_data / "flow/video/m3v1mp4.mp4"
    expected, video = decode_all(path), Clip(path, Video(path))
    for number in (0, 200, 251, 365):
        assert_identical(next(video.frames(number)), expected[number])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_video_is_turned_and_mirrored_as_its_display_matrix_says(orientation, tmp_path):
    path = write_video(tmp_path / "phone.mp4", moving_frames(3))
    stored, content = decode_all(path), path.read_bytes()
    # The track's matrix takes a stored (x, y) to (a x + c y, b x + d y).
    a, b, c, d = [
        *((1, 0, 0, 1), (-1, 0, 0, 1), (-1, 0, 0, -1), (1, 0, 0, -1)),
        *((0, 1, 1, 0), (0, 1, -1, 0), (0, -1, -1, 0), (0, -1, 1, 0)),
    ][orientation - 1]
    identity = struct.pack(">9i", 2**16, 0, 0, 0, 2**16, 0, 0, 0, 2**30)
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 2**30)
    at = content.index(identity, content.index(b"tkhd"))
    path.write_bytes(content[:at] + matrix + content[at + 36 :])

    y, x = torch.meshgrid(torch.arange(32), torch.arange(48), indexing="ij")
    columns, rows = a * x + c * y, b * x + d * y
    columns, rows = columns - columns.min(), rows - rows.min()
    expected = stored.new_zeros(3, 3, rows.max() + 1, columns.max() + 1)
    expected[..., rows, columns] = stored
    assert_identical(Clip(path, Video(path)).read(1, 2), expected[1:])


def test_a_video_cut_short_gives_what_it_has_and_says_so(real_data, tmp_path, caplog):
    whole = real_data / "flow/video/m3v1mp4.mp4"
    with (
        av.open(str(whole)) as source,
        av.open("cut.mp4", "w", options={"movflags": "faststart"}) as copy,
    ):
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in (x for x in source.demux(video=0) if x.size):
            packet.stream = stream
            copy.mux(packet)
    path = tmp_path / "cut.mp4"
    path.write_bytes(path.read_bytes()[:200_000])
    video = Video(path)
    assert 100 < len(video) < len(Video(whole)) == 366
    assert sum(1 for _ in video.frames()) == len(video)
    assert f"{len(video)} of its 366 frames" in caplog.text


@pytest.mark.parametrize("content", [b"", b"not a video", b"ffconcat version 1.0\nfile real.mp4\n"])
def test_what_is_no_video_is_named(content, tmp_path):
    write_video(tmp_path / "real.mp4", moving_frames(3))
    (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(UserError, match=r"bad\.mp4"):
        Video(tmp_path / "bad.mp4")


def test_each_video_and_each_folder_is_a_clip_of_its_own(tmp_path):
    frames = moving_frames(3)
    write_video(tmp_path / "v.MP4", frames)
    for name, frame in zip(["a/f2.png", "a/f10.png", "b/f1.png"], frames, strict=True):
        write_png(tmp_path / name, frame)
    video, first, second = find_clips(tmp_path, ImageReader())
    assert (len(video), len(first), len(second)) == (3, 2, 1)
    assert_identical(first.read(0, 2), frames[:2])
    assert video.frame_name(tmp_path, 2) == Path("v_000002")
    assert [first.frame_name(tmp_path, n) for n in (0, 1)] == [Path("a/f2"), Path("a/f10")]


def test_a_frame_of_another_size_is_named(tmp_path):
    write_png(tmp_path / "1.png", torch.rand(3, 8, 8))
    write_png(tmp_path / "2.png", torch.rand(3, 8, 9))
    with pytest.raises(UserError, match=r"2.png differs in size"):
        find_clips(tmp_path, ImageReader())[0].read(0, 2)


def test_the_cache_returns_the_same_frames_and_forgets_beyond_its_budget(tmp_path):
    frames = moving_frames(6)
    for number, frame in enumerate(frames):
        write_png(tmp_path / f"{number}.png", frame)
    (clip,) = find_clips(tmp_path, ImageReader())
    cache = FrameCache(None, budget=3 * frames[0].nbytes)
    for start in (0, 1, 4, 3):
        assert_identical(cache.read(clip, start, 2), list(frames[start : start + 2]))
    for file in clip.source:
        file.unlink()
    assert_identical(cache.read(clip, 3, 3), list(frames[3:]))
    with pytest.raises(UserError):
        cache.read(clip, 0, 2)


def test_a_matroska_file_cut_short_says_so(tmp_path, caplog):
    path = write_video(tmp_path / "a.mkv", torch.randint(256, (40, 3, 32, 32), dtype=torch.uint8))
    assert (len(Video(path)), caplog.text) == (40, "")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert len(Video(path)) < 30
    assert "cut short" in caplog.text


@pytest.mark.parametrize(
    ("name", "codec"), [("a.ts", "libx264"), ("a.m2ts", "libx264"), ("a.ts", "mpeg2video")]
)
def test_a_cut_transport_stream_is_the_frames_that_ffmpeg_decodes(name, codec, tmp_path):
    noise = torch.randint(40, (30, 3, 32, 48), dtype=torch.uint8)
    path = write_video(tmp_path / name, moving_frames(30) // 2 + noise, codec, g="12", bf="2")
    content = path.read_bytes()
    packet = 192 if name == "a.m2ts" else 188
    with av.open(str(path)) as file:
        frame_starts = [x.pos for x in file.demux(video=0) if x.size]
    for start in frame_starts[10:20:3]:
        for size in (start // packet * packet + packet, start + 300):
            path.write_bytes(content[:size])
            clip = Clip(path, Video(path))
            assert len(clip) > 5
            assert_identical(clip.read(0, len(clip)), decode_all(path))


def test_16_bit_video_keeps_its_levels_and_takes_a_white_level(tmp_path, caplog):
    levels = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    with av.open("a.mkv", "w") as file:
        stream = file.add_stream("ffv1", rate=25, width=32, height=32, pix_fmt="gray16le")
        for _ in range(2):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(levels, format="gray16le")))
        file.mux(stream.encode())
    find_clips(tmp_path, ImageReader())
    assert "data.white_level=1023" in caplog.text
    (clip,) = find_clips(tmp_path, ImageReader(white_level=1023))
    np.testing.assert_allclose(clip.read(1, 1)[0, 0], levels / 1023, atol=1e-7)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_a_whole_transport_stream_keeps_its_frames_though_it_looks_cut(codec, tmp_path, caplog):
    uneven = [n * n // 4 + n for n in range(20)]
    path = write_video(tmp_path / "uneven.ts", moving_frames(20), codec, uneven, bf="2")
    assert len(Video(path)) == 20
    path = write_video(tmp_path / "end.ts", moving_frames(20), codec, [*range(18), 40, 41], bf="2")
    assert len(Video(path)) == 20

    path = write_video(tmp_path / "a.ts", moving_frames(20), codec, g="12", bf="2")
    whole, content = decode_all(path), path.read_bytes()
    # Let the last frame fill its packet: the padding goes, and zeros, which codecs skip, follow.
    header, payload = bytearray(content[-188:-184]), content[-183 + content[-184] :]
    assert header[3] & 0x20
    header[3] &= ~0x20
    path.write_bytes(content[:-188] + header + payload.ljust(184, b"\0"))
    clip = Clip(path, Video(path))
    assert len(clip) == 20
    assert_identical(clip.read(0, 20), whole)
    assert caplog.text == ""


def test_a_video_whose_sound_goes_on_is_not_taken_for_cut(caplog):
    with av.open("a.mkv", "w") as file:
        video = file.add_stream("ffv1", rate=25, width=16, height=16)
        sound = file.add_stream("pcm_s16le", rate=8000, layout="mono")
        for _ in range(10):
            file.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), layout="mono")
        silence.sample_rate = 8000
        file.mux([*sound.encode(silence), *video.encode()])
    assert (len(Video(Path("a.mkv"))), caplog.text) == (10, "")
