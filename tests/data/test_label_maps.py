from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from amp_zoo.data.label_maps import LabelMapReader, read_instance_map
from amp_zoo.data.reader import ImageReader
from amp_zoo.errors import UserError
from tests.data.image_files import write_raw_png

INDICES = np.array([[0, 1, 2], [2, 2, 0]], np.uint8)
COLOURS = [(0, 0, 0), (128, 0, 0), (0, 128, 0)]


def reader(classes=3, label_values=None):
    is_id = np.isin(np.arange(256), [*range(classes), 255])
    return LabelMapReader(ImageReader(), is_id, classes == 2, label_values)


def with_palette(palette, indices=INDICES, name="a.png"):
    """Each entry is a grey level or a colour."""
    image = Image.fromarray(indices)
    image.putpalette([value for entry in palette for value in np.broadcast_to(entry, 3).tolist()])
    image.save(name)
    return Path(name)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
@pytest.mark.parametrize("greys", [[2, 0, 1], [1, 255, 0], [0, 2, 255]])
def test_a_grey_map_that_an_optimiser_gave_a_palette_keeps_its_ids(greys, name, caplog):
    path = with_palette(greys, name=name)
    assert np.array_equal(reader().read(path), Image.open(path).convert("L"))
    assert f"{name} is a grey map" in caplog.text
    assert np.array_equal(reader(label_values="indices").read(path), INDICES)


@pytest.mark.parametrize(
    "palette", [COLOURS, [0, 127, 255], [0, 1, 2], [0, 1, 2, (9, 0, 0)], range(255, -1, -1)]
)
def test_a_palette_for_display_leaves_the_indices_as_ids(palette, caplog):
    assert np.array_equal(reader().read(with_palette(palette)), INDICES)
    assert not caplog.text


@pytest.mark.parametrize("has_palette", [True, False])
def test_black_and_white_is_unclear_and_named(has_palette, caplog):
    indices = INDICES % 2
    path = with_palette([0, 255], indices) if has_palette else write_raw_png("a.png", indices, 1, 0)
    assert np.array_equal(reader(2, "greys").read(path), 255 * indices)
    assert np.array_equal(reader(5, "indices").read(path), indices)
    assert not caplog.text
    assert np.array_equal(reader(2).read(path), indices)
    assert np.array_equal(reader(5).read(path), 255 * indices)
    assert caplog.text.count("a.png is unclear") == 2


def test_ids_of_any_depth_are_not_stretched_or_inverted():
    Path("a.pgm").write_bytes(b"P5 3 2 2\n" + INDICES.tobytes())
    tifffile.imwrite("inverted.tif", INDICES, photometric="miniswhite")
    tifffile.imwrite("wide.tif", INDICES.astype(">i4"))
    pngs = [write_raw_png(f"{bits}.png", INDICES, bits, 0) for bits in (2, 4, 8, 16)]
    for name in ("a.pgm", "inverted.tif", "wide.tif", *pngs):
        assert np.array_equal(reader().read(Path(name)), INDICES), name


def test_maps_whose_colours_change_their_indices_are_refused():
    maps = reader()
    maps.read(with_palette(COLOURS))
    maps.read(with_palette([(1, 2, 3), (4, 5, 6), (7, 8, 9)], name="other_colours.png"))
    with pytest.raises(
        UserError, match=r"b\.png has the colour \(0, 128, 0\) at index 0.*a\.png at 2"
    ):
        maps.read(with_palette(COLOURS[::-1], name="b.png"))


def test_a_stack_or_a_jpeg_in_a_tiff_is_no_label_map():
    tifffile.imwrite("stack.tif", np.stack([INDICES] * 2), photometric="minisblack")
    Image.fromarray(INDICES).save("lossy.tif", compression="jpeg")
    for name, cause in (("stack.tif", "has several pages"), ("lossy.tif", "is a JPEG")):
        with pytest.raises(UserError, match=f"{name} {cause}"):
            reader().read(Path(name))


@pytest.mark.parametrize("palette", [[2, 0, 1], [0, 1, 2], COLOURS, COLOURS[::-1]])
def test_the_background_of_an_instance_map_is_black(palette, caplog):
    path = with_palette(palette)
    ids, is_black = read_instance_map(path, ImageReader()), Image.open(path).convert("L")
    assert np.array_equal(ids == 0, np.array(is_black) == 0)
    assert len(np.unique(ids)) == 3
    assert ("a.png is unclear" in caplog.text) == bool(np.any(palette[0]))


@pytest.mark.parametrize("palette", [[2, 254, 1], [1, 2, 3], [1, 0, 2, (9, 0, 0)]])
def test_a_palette_that_is_partly_a_grey_maps_is_named(palette, caplog):
    assert np.array_equal(reader().read(with_palette(palette)), INDICES)
    assert "a.png is unclear" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ([2, 0, 1], [2, 254, 1], "in its palette's indices, but a.png in the greys"),
        ([0, 127, 255], [255, 0, 127], "so the indices are not ids"),
    ],
)
def test_grey_palettes_that_contradict_each_other_are_refused(first, second, cause):
    maps = reader()
    maps.read(with_palette(first))
    with pytest.raises(UserError, match=f"b.png .*{cause}"):
        maps.read(with_palette(second, name="b.png"))


def test_a_ramp_for_display_keeps_its_indices_where_a_grey_happens_to_be_an_id(caplog):
    ramp, maps = np.linspace(0, 255, 19).round().astype(int), reader(19)
    for indices in (INDICES, INDICES % 2):  # index 1 is shown as 14
        assert np.array_equal(maps.read(with_palette(ramp, indices)), indices)
    assert "a.png is unclear" in caplog.text
