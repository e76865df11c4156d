"""The faults of a model, which the diagnoser finds in any pass that it is given."""

from amp_zoo.check.rules.rule import Kind

_DIAGNOSED = "the pass is not finite, or farther from fp32's than ordinary rounding explains"

MODEL_KINDS = {
    "overflow": Kind("A value is too large for the dtype", _DIAGNOSED),
    "underflow": Kind("A value becomes 0", _DIAGNOSED),
    "rounding": Kind("Values lose digits that matter", _DIAGNOSED),
    "nan_gradient": Kind("The loss is finite and its gradient is not", "no loss scale helps"),
    "dtype_error": Kind("An op raises on half or mixed inputs", "the script raises"),
    "lost_gradient": Kind(
        "Autocast reuses a cast that it made without gradients", "a trained layer runs on it"
    ),
    "half_weights": Kind("Trained weights are half", "the pass fails, and works in fp32"),
    "half_model_in_evaluation": Kind("A `.half()` model runs without autocast", _DIAGNOSED),
}
