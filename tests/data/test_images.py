import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from amp_zoo.data import images
from amp_zoo.data.files import find_files, output_names
from amp_zoo.data.images import IMAGE_SUFFIXES, read_image, shrink, write_png
from amp_zoo.data.photos import sample_photos
from amp_zoo.errors import UserError
from tests.helpers import assert_identical

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("palette.png", Image.fromarray(GREY).convert("P")),
        ("alpha.png", Image.fromarray(GREY).convert("RGBA")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.pgm", Image.fromarray(GREY.astype(np.int32) * 257)),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255)),
        ("cmyk.TIFF", Image.fromarray(GREY).convert("CMYK")),
        ("plain.bmp", Image.fromarray(GREY).convert("RGB")),
    ],
)
def test_each_kind_of_image_reads_as_the_same_rgb(name, image):
    image.save(name)
    expected = torch.from_numpy(GREY).expand(3, -1, -1) / 255
    torch.testing.assert_close(images.to_float(read_image(Path(name))), expected)


def test_exif_rotation_is_applied(real_data):
    upright, *turned = map(read_image, sorted((real_data / "odd_images/exif").iterdir()))
    assert upright.shape == (3, 450, 600)
    assert len(turned) == 2
    for image in turned:  # the files differ a little in colour
        errors = [(image.float().flip(dims) - upright).abs().mean() for dims in ([], [1], [2])]
        assert errors[0] < min(errors[1:]) / 2


@pytest.mark.parametrize("keep", [0, 10, 60])
def test_a_damaged_image_is_named(keep):
    path = Path("cut.png")
    write_png(path, torch.rand(3, 32, 32))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UserError, match=r"cut\.png"):
        read_image(path)


def test_files_come_in_natural_order_without_clutter(tmp_path):
    expected = ["a/frame2.PNG", "a/frame10.png", "b, é [1]/1.jpg"]
    for name in [*expected, "a/._frame2.png", "a/Thumbs.db", ".cache/x.png", "__MACOSX/y.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_files(tmp_path, IMAGE_SUFFIXES) == [tmp_path / name for name in expected]


def test_outputs_that_would_overwrite_each_other_are_refused(tmp_path):
    assert output_names([tmp_path / "a/x.y.jpg"], tmp_path) == {
        tmp_path / "a/x.y.jpg": Path("a/x.y")
    }
    with pytest.raises(UserError, match="differ only in their suffix"):
        output_names([tmp_path / "x.jpg", tmp_path / "x.png"], tmp_path)


@pytest.mark.parametrize(
    ("size", "shrunk"), [((30, 90), (20, 60)), ((9, 9), (9, 9)), ((1, 999), (1, 60))]
)
def test_shrink_keeps_the_aspect_and_never_enlarges(size, shrunk):
    assert shrink(torch.zeros(3, *size), 60).shape[1:] == shrunk


def test_validation_photos_are_held_out():
    train, validation = (sample_photos(split, 64) for split in ("train", "validation"))
    assert not any(torch.equal(a, b) for a in train for b in validation)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_would(orientation, suffix):
    exif, path = Image.Exif(), Path(f"a.{suffix}")
    exif[0x0112] = orientation
    Image.fromarray(GREY).convert("RGB").save(path, exif=exif, lossless=True)
    with Image.open(path) as stored:
        expected = np.array(ImageOps.exif_transpose(stored))
    assert_identical(read_image(path), torch.from_numpy(expected).permute(2, 0, 1))


def test_a_malformed_tag_beside_the_orientation_does_no_harm():
    turned = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    Image.fromarray(GREY).save("a.jfif", "JPEG", exif=exif)
    assert read_image(*find_files(Path(), IMAGE_SUFFIXES)).shape == (3, 6, 4)


def test_integers_of_unknown_range_are_refused():
    Image.fromarray(GREY.astype(np.int32)).save("a.tif")
    with pytest.raises(UserError, match=r"a\.tif.*white"):
        read_image(Path("a.tif"))


@pytest.fixture
def large_image():
    return Image.fromarray(torch.randint(256, (450, 501, 3), dtype=torch.uint8).numpy())


@pytest.mark.parametrize("variant", ["plain", "turned", "alpha", "grey", "transparent"])
def test_a_large_png_has_pillows_pixels_whichever_decoder_reads_it(large_image, variant):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = {"turned": {"exif": exif}, "transparent": {"transparency": (1, 2, 3)}}
    mode = {"alpha": "RGBA", "grey": "L"}.get(variant, "RGB")
    large_image.convert(mode).save(path := Path("large.png"), **options.get(variant, {}))
    expected = np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
    assert np.array_equal(read_image(path).permute(1, 2, 0), expected)


@pytest.mark.parametrize("damage", ["cut", "chunk lost", "overwritten"])
def test_a_damaged_large_png_is_named(large_image, damage):
    large_image.save(path := Path("large.png"))
    content = path.read_bytes()
    last_chunk, end = content.rindex(b"IDAT") - 4, content.rindex(b"IEND") - 4
    damaged = {
        "cut": content[: len(content) // 2],
        "chunk lost": content[:last_chunk] + content[end:],
        "overwritten": content[:1000] + bytes(100_000) + content[101_000:],
    }
    path.write_bytes(damaged[damage])
    with pytest.raises(UserError, match=r"large\.png"):
        read_image(path)


def test_a_histogram_is_the_bincount_of_each_row():
    values = torch.randint(7, (3, 50), dtype=torch.uint8)
    expected = torch.stack([row.bincount(minlength=9) for row in values])
    assert_identical(images.histogram(values, 9), expected)
