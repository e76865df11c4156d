"""Set the precision where a framework owns the loop: by its flag."""

from collections.abc import Iterator

from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.cures.source import CannotEdit, keyword_of
from amp_zoo.diagnosis.finding import Edit

_CLASSES = {
    "accelerate": "Accelerator",
    "fabric": "Fabric",
    "lightning": "Trainer",
    "transformers": r"\w*TrainingArguments|(SFT|DPO|GRPO|PPO|KTO|Reward)Config",
}


def set_mixed_precision(script: Landmarks, dtype: str) -> Iterator[Edit]:
    """Let the script's framework run autocast in "fp16" or "bf16", and for fp16 scale the loss."""
    if not (script.framework and (calls := script.calls(_CLASSES[script.framework]))):
        raise CannotEdit
    for source, call in calls:
        if script.framework == "accelerate":
            yield source.set_keyword(call, "mixed_precision", f'"{dtype}"')
        elif script.framework == "transformers":
            yield source.set_keyword(call, dtype, "True")
            if other := keyword_of(call, "bf16" if dtype == "fp16" else "fp16"):
                yield source.replace(other, "False")
        else:
            yield source.set_keyword(call, "precision", f'"{dtype.removeprefix("fp")}-mixed"')
