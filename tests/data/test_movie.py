import csv
import json
from pathlib import Path

import av
import cv2
import pytest
import torch

from amp_zoo.data.growing_files import JsonList, Table
from amp_zoo.data.movie import Movie


@pytest.mark.parametrize("size", [(48, 64), (33, 47), (1, 3)])
def test_a_movie_is_what_a_browser_plays_with_its_colours_and_times(size):
    colours, times = [(200, 30, 30), (30, 200, 30), (30, 30, 200)], [0, 0.04, 0.5]
    with Movie(Path("a.mp4"), 25) as movie:
        for colour, seconds in zip(colours, times, strict=True):
            movie.add(torch.tensor(colour).byte().view(3, 1, 1).expand(3, *size), seconds)
    content = Path("a.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open("a.mp4") as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert [frame.time for frame in file.decode()] == pytest.approx(times)
    capture = cv2.VideoCapture("a.mp4")
    for colour in colours:
        pixels = capture.read()[1]
        assert pixels.shape[:2] == tuple(side + side % 2 for side in size)
        assert pixels[-1, -1, ::-1].tolist() == pytest.approx(colour, abs=6)


def test_text_in_a_table_stays_text_and_numbers_stay_numbers():
    with Table(Path("a.csv"), ["=1+1_x", "größe"]) as table:
        table.add([["@SUM(A1)", -1.5], ['a,"b"\nc', None], [" -2+3", 4]])
    with Path("a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=1+1_x", "größe"],
            ["'@SUM(A1)", "-1.5"],
            ['a,"b"\nc', ""],
            ["' -2+3", "4"],
        ]


def test_an_interruption_keeps_what_was_written_and_spares_whole_files():
    Path("a.json").write_text("[]")
    movie, results = Movie(Path("a.mp4"), 25), JsonList(Path("a.json"))
    with pytest.raises(KeyboardInterrupt), movie, results:
        for number in range(3):
            movie.add(torch.rand(3, 16, 16), number / 25), results.add([number])
        raise KeyboardInterrupt
    assert {x.name for x in Path().iterdir()} == {"a.json", "a-partial.json", "a-partial.mp4"}
    assert json.loads(Path("a-partial.json").read_text()) == [0, 1, 2]
    with av.open("a-partial.mp4") as file:
        assert len(list(file.decode())) == 3
