"""Each layout that TIFF, PNG and Netpbm allow gives the values that were written."""

import itertools
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin

from amp_zoo.data.clips import find_clips
from amp_zoo.data.crops import collate_crops
from amp_zoo.data.decoding import read_header
from amp_zoo.data.images import read_image, to_float
from amp_zoo.data.reader import ImageReader
from amp_zoo.errors import UserError
from tests.data.image_files import chunk, stored_as, write_raw_png

RGB = np.random.default_rng(0).random((19, 35, 3))
TIFF = Path("a.tif")


def quantised(dtype):
    """`RGB` as a file of this dtype holds it, and the white of that."""
    white = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1
    return (RGB * white).astype(dtype), white


def assert_shows(image, expected, tolerance=1e-6):
    """`expected` is grey or RGB, from 0 to 1."""
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    np.testing.assert_allclose(to_float(image).permute(1, 2, 0), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "float32", "float64"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_tiff_in_planes_tiles_strips_and_either_byte_order(dtype, channels):
    values, white = quantised(dtype)
    colours = values if channels > 2 else values[..., :1]
    samples = np.dstack([colours, values[..., 2]]) if channels in (2, 4) else colours
    for planes, order, options in itertools.product(
        ["contig", "separate"] if channels > 1 else [None],
        "<>",
        [{}, {"rowsperstrip": 4}, {"tile": (16, 16), "compression": "zlib"}, {"bigtiff": True}],
    ):
        tifffile.imwrite(
            TIFF,
            np.moveaxis(samples, 2, 0) if planes == "separate" else samples.squeeze(),
            photometric="rgb" if channels > 2 else "minisblack",
            extrasamples=["unassalpha"] if channels in (2, 4) else None,
            planarconfig=planes,
            byteorder=order,
            **options,
        )
        assert_shows(read_image(TIFF), colours.astype(float) / white)
        assert read_header(TIFF).size == RGB.shape[:2]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_tiff_whose_samples_are_not_plain_light(dtype):
    values, white = quantised(dtype)
    tifffile.imwrite(TIFF, values[..., 0], photometric="miniswhite")
    assert_shows(read_image(TIFF), 1 - values[..., 0] / white)

    tifffile.imwrite(TIFF, np.dstack([values, values[..., 0]]), photometric="separated")
    assert_shows(read_image(TIFF), (1 - values / white) * (1 - values[..., :1] / white), 1 / white)

    halved = np.dstack([values // 2, np.full_like(values[..., 0], white // 2 + 1)])
    tifffile.imwrite(TIFF, halved, photometric="rgb", extrasamples=["assocalpha"])
    assert_shows(read_image(TIFF), values / white, 2.01 / white)

    palette = np.random.default_rng(1).integers(256, size=(3, white + 1), dtype=np.uint16)
    tifffile.imwrite(TIFF, values[..., 0], colormap=palette * 257)
    assert_shows(read_image(TIFF), palette.T[values[..., 0]] / 255)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "packbits", "group4", "jpeg"])
def test_tiff_that_pillow_wrote_reads_as_pillow_reads_it(compression):
    modes = {"group4": ["1"], "jpeg": ["L", "RGB", "YCbCr"]}
    for mode in modes.get(compression, ["1", "L", "P", "RGB", "RGBA", "CMYK"]):
        Image.fromarray(quantised("uint8")[0]).convert(mode).save(TIFF, compression=compression)
        with Image.open(TIFF) as image:
            assert_shows(read_image(TIFF), np.array(image.convert("RGB")) / 255)


def set_tags(**values):
    with tifffile.TiffFile(TIFF, mode="r+") as file:
        for name, value in values.items():
            file.pages[0].tags[name].overwrite(value)


@pytest.mark.parametrize("bits", [2, 4, 12])
def test_tiff_with_packed_bits(bits):
    values = (RGB[..., :1] * 2**bits).astype(int)
    each_bit = (values >> np.arange(bits)[::-1] & 1).reshape(len(values), -1)
    tifffile.imwrite(TIFF, np.packbits(each_bit.astype(np.uint8), axis=1))
    set_tags(ImageWidth=35, BitsPerSample=bits)
    assert_shows(read_image(TIFF), values / (2**bits - 1))


def lzw(content):
    """Compress bytes, as the one strip of a TIFF that Pillow writes."""
    Image.fromarray(np.frombuffer(content, np.uint8)[None]).save(
        "strip.tif", compression="tiff_lzw"
    )
    with tifffile.TiffFile("strip.tif") as file:
        (start,), (size,) = file.pages[0].dataoffsets, file.pages[0].databytecounts
    return Path("strip.tif").read_bytes()[start : start + size]


def with_lzw(name):
    """Write a TIFF again, with each of its strips or tiles in LZW in place of zlib."""
    content = Path(name).read_bytes()
    with tifffile.TiffFile(name) as file:
        page = file.pages[0]
        places = zip(page.dataoffsets, page.databytecounts, strict=True)
        segments = [lzw(zlib.decompress(content[x : x + size])) for x, size in places]
    sizes, kind = list(map(len, segments)), "Tile" if page.is_tiled else "Strip"
    Path(name).write_bytes(content + b"".join(segments))
    offsets = list(itertools.accumulate(sizes[:-1], initial=len(content)))
    set_tags(Compression=5, **{f"{kind}Offsets": offsets, f"{kind}ByteCounts": sizes})


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "float32"])
@pytest.mark.parametrize("layout", ["grey", "contig", "separate"])
def test_lzw_in_any_layout(layout, dtype):
    values, white = quantised(dtype)
    values = values[..., 0] if layout == "grey" else values
    stored = np.moveaxis(values, 2, 0) if layout == "separate" else values
    colour = {} if layout == "grey" else {"photometric": "rgb", "planarconfig": layout}
    pieces = [{"rowsperstrip": 8}, {"tile": (16, 16), "predictor": white > 1}, {"bigtiff": True}]
    for order, options in itertools.product("<>", pieces):
        tifffile.imwrite(TIFF, stored, byteorder=order, compression="zlib", **colour, **options)
        with_lzw(TIFF)
        assert_shows(read_image(TIFF), values.astype(float) / white)


def test_floats_with_the_predictor_that_libtiff_writes():
    cv2 = pytest.importorskip("cv2", minversion="5.0")  # earlier ones do not compress floats
    values = quantised("float32")[0]
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 5, cv2.IMWRITE_TIFF_PREDICTOR, 3]
    for samples in (values[..., 0], values):
        cv2.imwrite(str(TIFF), samples[..., ::-1] if samples.ndim == 3 else samples, options)
        with tifffile.TiffFile(TIFF) as file:
            assert (file.pages[0].compression, file.pages[0].predictor) == (5, 3)
        assert_shows(read_image(TIFF), samples)


def test_damaged_lzw_is_named():
    tifffile.imwrite(TIFF, quantised("uint16")[0], compression="zlib")
    with_lzw(TIFF)
    set_tags(StripByteCounts=100)
    with pytest.raises(UserError, match=r"Cannot read a\.tif"):
        read_image(TIFF)


@pytest.mark.parametrize("suffix", ["tif", "png", "pnm"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_what_opencv_writes_reads_as_opencv_reads_it(dtype, suffix):
    cv2 = pytest.importorskip("cv2")
    values, white = quantised(dtype)
    with_alpha = [np.dstack([values, np.full_like(values[..., 0], white)])] * (suffix != "pnm")
    for samples in (values[..., 0], values, *with_alpha):
        cv2.imwrite(name := f"a.{suffix}", samples)  # a TIFF with LZW and a predictor
        expected = cv2.imread(name, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)[..., ::-1]
        assert_shows(read_image(Path(name)), expected / white)


@pytest.mark.parametrize("is_interlaced", [False, True])
@pytest.mark.parametrize(
    ("colour_type", "channels", "depths"),
    [
        (0, 1, [1, 2, 4, 8, 16]),
        (2, 3, [8, 16]),
        (3, 1, [1, 2, 4, 8]),
        (4, 2, [8, 16]),
        (6, 4, [8, 16]),
    ],
)
def test_png_of_each_colour_type_and_depth(colour_type, channels, depths, is_interlaced):
    generator = np.random.default_rng(0)
    for bits in depths:
        samples = generator.integers(2**bits, size=(19, 35, channels))
        expected, extra = samples[..., : 3 if channels > 2 else 1] / (2**bits - 1), b""
        if colour_type == 3:
            palette = generator.integers(256, size=(2**bits, 3), dtype=np.uint8)
            expected, extra = palette[samples[..., 0]] / 255, chunk(b"PLTE", palette.tobytes())
        transparent = {0: bytes(2), 2: bytes(6), 3: b"\0\x80"}.get(colour_type)
        for more in (b"", chunk(b"tRNS", transparent) if transparent else b""):
            path = write_raw_png("a.png", samples, bits, colour_type, is_interlaced, extra + more)
            assert_shows(read_image(path), expected)


def test_the_png_suite_reads_as_opencv_reads_it(real_data):
    cv2 = pytest.importorskip("cv2")
    files = sorted((real_data / "odd_images/pngsuite").glob("*.png"))
    assert len(files) == 15
    for file in files:
        expected = cv2.imread(str(file), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)[..., ::-1]
        assert_shows(read_image(file), expected / np.iinfo(expected.dtype).max)


@pytest.mark.parametrize("kind", [b"iCCP", b"zTXt", b"iTXt"])
def test_a_png_with_large_metadata_is_read_and_a_bomb_is_not(kind, monkeypatch):
    start = b"name\0\1\0\0\0" if kind == b"iTXt" else b"name\0\0"
    values, limit = quantised("uint8")[0], PngImagePlugin.MAX_TEXT_CHUNK
    metadata = chunk(kind, start + zlib.compress(b"x" * 3 * 2**20))
    path = write_raw_png("a.png", values, 8, 2, extra=metadata)
    assert_shows(read_image(path), values / 255)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK
    monkeypatch.setattr("amp_zoo.data.png.MAX_METADATA_BYTES", 2 * 2**20)
    with pytest.raises(UserError, match=r"a\.png"):
        read_image(path)


@pytest.mark.parametrize("white", [15, 1023, 65535])
def test_netpbm_is_scaled_by_its_stated_maximum(white):
    values = (RGB * white).astype(">u2" if white > 255 else "u1")
    for magic, samples in ((5, values[..., 0]), (6, values), (2, values[..., 0]), (3, values)):
        text = " ".join(map(str, samples.ravel())).encode()
        data = samples.tobytes() if magic > 3 else text
        Path("a.pnm").write_bytes(f"P{magic}\n# made by hand\n35 19\n{white}\n".encode() + data)
        assert_shows(read_image(Path("a.pnm")), samples / white)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["jpeg", "lzw", "planar", "png16"])
def test_each_orientation_comes_upright_or_stays_as_stored(kind, orientation):
    values, white = quantised("uint8" if kind in ("jpeg", "lzw") else "uint16")
    stored, exif, path = stored_as(values, orientation), Image.Exif(), Path("a")
    exif[0x0112] = orientation
    if kind == "jpeg":
        Image.fromarray(stored).save(path, "JPEG", exif=exif, quality=100, subsampling=0)
    elif kind == "lzw":
        Image.fromarray(stored).save(path, "TIFF", exif=exif, compression="tiff_lzw")
    elif kind == "planar":
        tags = [(0x0112, "H", 1, orientation)]
        tifffile.imwrite(path, np.moveaxis(stored, 2, 0), photometric="rgb", extratags=tags)
    else:
        write_raw_png(path, stored, 16, 2, extra=chunk(b"eXIf", exif.tobytes()[6:]))
    tolerance = 0.03 if kind == "jpeg" else 1e-6
    assert_shows(read_image(path), values / white, tolerance)
    assert_shows(ImageReader().read(path, upright=False), stored / white, tolerance)
    assert (read_header(path).size, read_header(path).upright_size) == (stored.shape[:2], (19, 35))


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_few_bits_in_16_are_all_kept_and_named_and_take_a_white_level(name, bits, caplog):
    white = 2**bits - 1
    values, path = (RGB * white).astype(np.uint16), Path(name)
    write_raw_png(path, values, 16, 2) if name == "a.png" else tifffile.imwrite(path, values)
    assert_shows(ImageReader(white_level=white).read(path), values / white)
    assert not caplog.text

    reader = ImageReader()
    reader.check([path])
    assert f"data.white_level={white}" in caplog.text
    assert_shows(reader.read(path), values / 65535)
    assert caplog.text.count(name) == 1
    with pytest.raises(UserError, match=rf"{name} has values up to {values.max()}"):
        ImageReader(white_level=500).read(path)


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "float32"])
def test_values_of_unknown_range_need_a_white_level(dtype):
    tifffile.imwrite(TIFF, values := (RGB[..., 0] * 900).astype(dtype))
    with pytest.raises(UserError, match=r"a\.tif.*data\.white_level"):
        read_image(TIFF)
    assert_shows(ImageReader(white_level=900).read(TIFF), values / 900)


def test_tiff_that_cannot_be_shown_as_it_is_is_refused():
    tifffile.imwrite(TIFF, np.full((4, 4), -1, np.int8))
    with pytest.raises(UserError, match=r"a\.tif.*negative"):
        read_image(TIFF)
    tifffile.imwrite(TIFF, np.zeros((4, 4, 5), np.uint8), photometric="minisblack", planarconfig=1)
    with pytest.raises(UserError, match=r"a\.tif has 5 channels"):
        read_image(TIFF)
    tifffile.imwrite(TIFF, quantised("uint16")[0])
    for size in (6, 100, 2000):
        Path("cut.tif").write_bytes(TIFF.read_bytes()[:size])
        with pytest.raises(UserError, match=r"cut\.tif"):
            read_image(Path("cut.tif"))


def test_8_and_16_bit_images_share_a_clip_and_a_batch(tmp_path):
    for number, dtype in enumerate(["uint8", "uint16"]):
        tifffile.imwrite(f"{number}.tif", quantised(dtype)[0])
    (clip,) = find_clips(tmp_path, ImageReader())
    batch = collate_crops([{"pixels": x.permute(1, 2, 0)[None]} for x in clip.frames()])
    for image in (*clip.read(0, 2), *batch["pixels"][:, 0].permute(0, 3, 1, 2)):
        assert_shows(image, RGB, 1 / 255)


FRAMES = np.random.default_rng(2).integers(256, size=(5, 16, 32), dtype=np.uint8)


def with_pillow(name, frames=FRAMES, **options):
    first, *others = (Image.fromarray(frame).convert("RGB") for frame in frames)
    first.save(name, save_all=True, append_images=others, **options)


def with_opencv():
    cv2 = pytest.importorskip("cv2")
    cv2.imwritemulti("a.tif", [np.dstack([frame] * 3).astype(np.uint16) * 257 for frame in FRAMES])


STACKS = {
    "pages": lambda: tifffile.imwrite(TIFF, FRAMES),
    "lzw": lambda: with_pillow(TIFF, compression="tiff_lzw"),
    "lzw, 16-bit colour": with_opencv,
    "imagej": lambda: tifffile.imwrite(TIFF, FRAMES, imagej=True, metadata={"axes": "TYX"}),
    "imagej, one block": lambda: tifffile.imwrite(
        TIFF, FRAMES.astype(">u2") * 257, imagej=True, truncate=True, metadata={"axes": "TYX"}
    ),
    "volume": lambda: tifffile.imwrite(TIFF, FRAMES, volumetric=True, tile=(16, 16)),
    "apng": lambda: with_pillow("a.png"),
    "apng with a poster": lambda: with_pillow("a.png", [FRAMES[3], *FRAMES], default_image=True),
    "webp": lambda: with_pillow("a.webp", lossless=True),
}


@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_or_animation_is_a_clip_and_as_an_image_gets_a_warning(kind, tmp_path, caplog):
    STACKS[kind]()
    (clip,) = pickle.loads(pickle.dumps(find_clips(tmp_path, ImageReader())))
    assert (len(clip), caplog.text) == (5, "")
    assert clip.frame_name(tmp_path, 4) == Path("a_000004")
    for start in (3, 0, 2):
        for offset, frame in enumerate(clip.read(start, 2)):
            assert_shows(frame, FRAMES[start + offset] / 255)
    ImageReader().find(tmp_path, "data.root")
    assert f"{clip.path} has several pages" in caplog.text


def test_a_thumbnail_is_no_frame_and_channels_are_no_clip(tmp_path, caplog):
    with tifffile.TiffWriter(TIFF) as file:
        file.write(FRAMES[0, ::4, ::4], subfiletype=1)
        file.write(FRAMES[0])
    assert torch.equal(ImageReader().read(TIFF)[0], torch.from_numpy(FRAMES[0]))
    assert (len(find_clips(tmp_path, ImageReader())[0]), caplog.text) == (1, "")
    tifffile.imwrite(TIFF, np.stack([FRAMES] * 2, 1), imagej=True, metadata={"axes": "TCYX"})
    with pytest.raises(UserError, match=r"a\.tif has the axes TCYX"):
        find_clips(tmp_path, ImageReader())


def test_a_stack_that_is_cut_short_says_so(tmp_path, caplog):
    with_pillow(TIFF)
    with tifffile.TiffFile(TIFF) as file:
        fourth = file.pages[3].offset
    TIFF.write_bytes(TIFF.read_bytes()[:fourth])
    assert len(find_clips(tmp_path, ImageReader())[0]) == 3
    assert "a.tif is cut short" in caplog.text
