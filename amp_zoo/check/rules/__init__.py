"""The rules: each follows the loop's events, and finds one family of faults.

A finding needs evidence of harm in this run. A departure from the textbook that did none is a note.
"""

from amp_zoo.check.rules.averages import Averages
from amp_zoo.check.rules.batch_norm import SpoiledBuffers
from amp_zoo.check.rules.casts import Casts
from amp_zoo.check.rules.dtype_errors import DtypeErrors
from amp_zoo.check.rules.failed_outputs import FailedOutputs
from amp_zoo.check.rules.failed_passes import FailedPasses
from amp_zoo.check.rules.forward_passes import ForwardPasses
from amp_zoo.check.rules.gradient_range import GradientRange
from amp_zoo.check.rules.growing_sums import GrowingSums
from amp_zoo.check.rules.half_flops import HalfFlops
from amp_zoo.check.rules.half_weights import HalfWeights
from amp_zoo.check.rules.importance_ratio import ImportanceRatio
from amp_zoo.check.rules.memory import MemoryOwners
from amp_zoo.check.rules.penalty import Penalty
from amp_zoo.check.rules.resuming import Resuming
from amp_zoo.check.rules.rule import Rule
from amp_zoo.check.rules.scaler_errors import ScalerErrors
from amp_zoo.check.rules.scaling import Scaling
from amp_zoo.check.rules.schedule import Schedule
from amp_zoo.check.rules.speed import Speed
from amp_zoo.check.rules.stale_casts import StaleCasts
from amp_zoo.check.rules.training_passes import TrainingPasses
from amp_zoo.check.rules.trends import Trends
from amp_zoo.check.rules.updates_by_hand import UpdatesByHand

# Each event goes to them in this order, so a fault of the loop is known before its effects are.
RULES: tuple[type[Rule], ...] = (
    *(Trends, Scaling, ScalerErrors, StaleCasts, Schedule, Resuming),
    *(HalfWeights, Averages, UpdatesByHand, Penalty),
    *(MemoryOwners, Casts, HalfFlops, GrowingSums, TrainingPasses, ImportanceRatio),
    *(FailedPasses, FailedOutputs, ForwardPasses, GradientRange),
    *(DtypeErrors, SpoiledBuffers, Speed),
)
KINDS = {name: kind for rule in RULES for name, kind in rule.kinds.items()}
