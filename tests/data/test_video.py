import struct
from pathlib import Path

import av
import pytest
import torch

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.clips import Clip, FrameCache, find_clips
from amp_zoo.data.images import write_png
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
    ],
)
def test_any_frame_equals_that_of_decoding_from_the_start(name, codec, times, tmp_path):
    path = write_video(tmp_path / name, moving_frames(), codec, times, g="12", bf="2")
    expected, clip = decode_all(path), Clip(path, Video(path))
    assert len(clip) == len(expected) == 40
    for start in torch.randperm(39).tolist():
        assert_identical(clip.read(start, 2), expected[start : start + 2])


def test_seeking_in_a_real_video_from_an_old_encoder(real_data):
    path = real_data / "flow/video/m3v1mp4.mp4"
    expected, video = decode_all(path), Video(path)
    for number in (0, 200, 251, 365):
        assert_identical(next(video.frames(number)), expected[number])


def test_a_phone_video_is_turned_upright(tmp_path):
    path = write_video(tmp_path / "phone.mp4", moving_frames(3))
    stored, content = decode_all(path), path.read_bytes()
    # The track matrix that a phone writes when held upright: turn 90° clockwise.
    identity = struct.pack(">9i", 2**16, 0, 0, 0, 2**16, 0, 0, 0, 2**30)
    clockwise = struct.pack(">9i", 0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30)
    at = content.index(identity, content.index(b"tkhd"))
    path.write_bytes(content[:at] + clockwise + content[at + 36 :])
    assert_identical(next(Video(path).frames()), stored[0].transpose(1, 2).flip(2))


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
    video, first, second = find_clips(tmp_path, BrokenFiles())
    assert (len(video), len(first), len(second)) == (3, 2, 1)
    assert_identical(first.read(0, 2), frames[:2])
    assert video.output_names(tmp_path)[2] == Path("v_000002")
    assert first.output_names(tmp_path) == [Path("a/f2"), Path("a/f10")]


def test_a_frame_of_another_size_is_named(tmp_path):
    write_png(tmp_path / "1.png", torch.rand(3, 8, 8))
    write_png(tmp_path / "2.png", torch.rand(3, 8, 9))
    with pytest.raises(UserError, match=r"2.png differs in size"):
        find_clips(tmp_path, BrokenFiles())[0].read(0, 2)


def test_the_cache_returns_the_same_frames_and_forgets_beyond_its_budget(tmp_path):
    frames = moving_frames(6)
    for number, frame in enumerate(frames):
        write_png(tmp_path / f"{number}.png", frame)
    (clip,) = find_clips(tmp_path, BrokenFiles())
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
