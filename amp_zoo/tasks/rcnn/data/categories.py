"""Read the categories of a COCO file, and match them to a trained model's by name."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from amp_zoo.data.names import composed
from amp_zoo.errors import UserError
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head


def id_text(id_: object) -> str:
    """Return one spelling for 7, "7" and 7.0, which exports mix."""
    return str(plain_id(id_) if type(id_) is float else id_)


def plain_id(id_: Any) -> Any:
    """Turn 7.0, as data frames write it, into 7."""
    return int(id_) if isinstance(id_, float) and id_.is_integer() else id_


def read_classes(categories: list[Any], head: Head) -> Classes:
    categories = sorted(categories, key=lambda x: (len(id_text(x["id"])), id_text(x["id"])))
    ids, names = [plain_id(x["id"]) for x in categories], [str(x["name"]) for x in categories]
    if len(set(map(str, ids))) < len(ids):
        raise ValueError("an id is used twice")
    if head == "mask":
        return Classes(ids, names)
    with_keypoints = [category for category in categories if category.get("keypoints")]
    if not with_keypoints:
        raise ValueError("none names its keypoints")
    if any(category["keypoints"] != with_keypoints[0]["keypoints"] for category in with_keypoints):
        raise ValueError("they have different keypoints, and the model predicts one set")
    keypoints = list(map(str, with_keypoints[0]["keypoints"]))
    bones = [list(map(int, bone)) for bone in with_keypoints[0].get("skeleton") or ()]
    first = 0 if any(0 in bone for bone in bones) else 1  # COCO counts from 1, some tools from 0
    bones = [[end - first for end in bone] for bone in bones]
    drawable = [x for x in bones if len(x) == 2 and all(0 <= end < len(keypoints) for end in x)]
    return Classes(ids, names, keypoints, drawable)


def annotated_classes(listed: Classes, used: Collection[int]) -> Classes:
    """Keep the classes whose labels are `used`. Roboflow, for one, lists an unused parent."""
    return dataclasses.replace(
        listed,
        ids=[listed.ids[label - 1] for label in sorted(used)],
        names=[listed.names[label - 1] for label in sorted(used)],
    )


def match_keypoints(own: Classes, model: Classes, path: Path) -> list[int]:
    """Return the model's index for each of a file's keypoints. The file may lack some."""
    names, known = list(map(composed, own.keypoints)), list(map(composed, model.keypoints))
    if names == known:
        return list(range(len(names)))
    if len(set(names)) < len(names) or not set(names) <= set(known):
        raise UserError(
            f"{path}: its keypoints are not the model's ({', '.join(model.keypoints)})."
        )
    return [known.index(name) for name in names]


def match_labels(own: Classes, model: Classes, used: Collection[int], path: Path) -> dict[int, int]:
    """Return the model's label for each of a file's own. It must have those that are `used`."""
    names = list(map(composed, model.names))
    known = list(zip(map(id_text, model.ids), names, strict=True))
    labels = {}
    for label, (id_, name) in enumerate(zip(own.ids, map(composed, own.names), strict=True), 1):
        if (id_text(id_), name) in known:
            labels[label] = 1 + known.index((id_text(id_), name))
        elif names.count(name) == 1:  # each export may number its categories anew
            labels[label] = 1 + names.index(name)
        elif label in used:
            raise UserError(f"{path}: the model has no category {id_} ({name}).")
    return labels
