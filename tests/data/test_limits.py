import json
import struct
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from amp_zoo.data.images import read_image
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.data.formats import read_flow
from amp_zoo.tasks.rcnn.data.coco_file import MAX_JSON_BYTES, read_coco


def png_header(side):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT")


def coco(side=9, **annotation):
    return {
        "images": [{"id": 1, "file_name": "a.png", "height": side, "width": side}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5], "keypoints": [1, 1, 2]}
            | {"segmentation": [[1, 1, 6, 1, 6, 6]], "area": 4, "iscrowd": 0}
            | annotation
        ],
        "categories": [{"id": 1, "name": "a", "keypoints": ["k"], "skeleton": [[1, 1]]}],
    }


def read_masks(path):
    return read_coco(path, "mask")


CLAIMS = {
    "pixels.png": (read_image, png_header(13000), "limit"),
    "more_pixels.png": (read_image, png_header(10**6), "limit"),
    "kitti.png": (read_flow, png_header(13000), "limit"),
    "size.flo": (read_flow, b"PIEH" + struct.pack("<ii", 2**31 - 1, 2**31 - 1), "limit"),
    "size.pfm": (read_flow, b"PF\n999999999 999999999\n-1\n", "limit"),
    "nested.json": (read_masks, b"[" * 10**6, "nested"),
    "size.json": (read_masks, coco(side=10**5), "limit"),
    "outline.json": (read_masks, coco(10**4, segmentation=[[0, 0, 9e5, 9e5] * 9]), "outline"),
    "runs.json": (read_masks, coco(segmentation={"size": [9, 9], "counts": "o" * 10**6}), "run"),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_a_claim_past_the_limits_is_refused_by_name(name):
    read, content, cause = CLAIMS[name]
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(Path(name))


@pytest.mark.parametrize(("name", "read"), [("a.json", read_masks), ("a.flo", read_flow)])
def test_a_file_past_the_limit_is_refused_unread(name, read):
    with Path(name).open("wb") as sparse:
        sparse.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(UserError, match=f"{name}.*limit"):
        read(Path(name))


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=7)
        | st.dictionaries(st.sampled_from(["size", "counts", "id"]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["mask", "keypoint"]), st.integers(0, 999), anything)
def test_any_value_anywhere_in_a_coco_file_is_read_or_named(head, number, value):
    content = coco()
    everywhere = list(places(content))
    holder, key = everywhere[number % len(everywhere)]
    holder[key] = value
    Path("a.json").write_text(json.dumps(content))
    try:
        instances = read_coco(Path("a.json"), head).instances(0)
    except UserError as error:
        assert "a.json" in str(error)
    else:
        assert [min(x.box[2:]) > 0 and 0 <= x.area < float("inf") for x in instances] == [True]
