import contextlib
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torchvision.datasets._optical_flow import _read_16bits_png_with_flow_and_valid_mask, _read_flo

from amp_zoo.data.images import write_png
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.data.formats import read_flow, write_flo

FLOW = torch.arange(-12.0, 12).view(2, 3, 4) / 4
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def png16(pixels):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def test_torchvision_reads_our_flo_and_unknown_flow_survives():
    flow = FLOW.clone()
    flow[:, 1, 2] = torch.nan
    write_flo(Path("a.flo"), flow)
    assert_same(torch.tensor(_read_flo("a.flo")), flow.nan_to_num(1e10))
    assert_same(read_flow(Path("a.flo")), flow)


@pytest.mark.parametrize(("scale", "dtype"), [(b"-1.0", "<f4"), (b"1", ">f4")])
def test_pfm_is_read_bottom_row_first_in_either_byte_order(scale, dtype):
    rows = np.dstack([*FLOW.numpy(), np.zeros((3, 4))])[::-1]
    Path("a.pfm").write_bytes(b"PF\n4 3\n" + scale + b"\n" + rows.astype(dtype).tobytes())
    assert_same(read_flow(Path("a.pfm")), FLOW)


def test_kitti_png_keeps_all_16_bits_and_its_mask():
    valid = np.eye(3, 4)
    Path("a.png").write_bytes(png16(np.dstack([*(FLOW.numpy() * 64 + 2**15), valid])))
    assert_same(read_flow(Path("a.png")), FLOW.where(torch.tensor(valid > 0), torch.nan))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_files_equal_torchvisions_reading(real_data):
    path = real_data / "flow/kitti/training/flow_occ/000000_10.png"
    flow, valid = map(torch.tensor, _read_16bits_png_with_flow_and_valid_mask(str(path)))
    assert_same(read_flow(path), flow.where(valid, torch.nan))
    whale = read_flow(real_data / "flow/middlebury/other-gt-flow/RubberWhale/flow10.flo")
    assert whale.isnan().float().mean().item() == pytest.approx(0.016, abs=0.001)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.flo", b"", "PIEH"),
        ("a.flo", struct.pack("<4sii", b"PIEH", 2**30, 2**30), "claims"),
        ("a.flo", struct.pack("<4sii8x", b"PIEH", -1, -1), "claims"),
        ("a.pfm", b"Pf\n1 1\n-1\n\0\0\0\0", "one channel"),
        ("a.pfm", b"PF\n99999 99999\n-1\n", "claims"),
        ("a.png", png16(np.ones((9, 9, 3)))[:-20], "Cannot read"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        read_flow(Path(name))
    assert name in str(error.value)


def test_an_8_bit_png_is_no_kitti_flow():
    write_png(Path("a.png"), torch.rand(3, 4, 4))
    with pytest.raises(UserError, match="16-bit"):
        read_flow(Path("a.png"))


@in_one_folder
@given(st.sampled_from(["a.flo", "a.pfm"]), st.integers(0, 20), st.binary(max_size=4))
def test_a_mangled_header_gives_a_flow_of_the_same_pixels_or_a_user_error(name, at, noise):
    header = struct.pack("<4sii", b"PIEH", 3, 2) if name == "a.flo" else b"PF\n2 2\n-1.0\n"
    content = header + bytes(48)
    Path(name).write_bytes(content[:at] + noise + content[at + len(noise) :])
    with contextlib.suppress(UserError):
        assert read_flow(Path(name)).numel() == (12 if name == "a.flo" else 8)
