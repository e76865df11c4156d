"""The flow networks."""

from amp_zoo.tasks.optic_flow.config import ModelConfig
from amp_zoo.tasks.optic_flow.models.base import FlowModel
from amp_zoo.tasks.optic_flow.models.motionnet import MotionNet
from amp_zoo.tasks.optic_flow.models.pwc_lite import PwcLite
from amp_zoo.tasks.optic_flow.models.raft_small import RaftSmall


def build_model(config: ModelConfig) -> FlowModel:
    match config.name:
        case "pwc_lite":
            return PwcLite(config.pwc_lite)
        case "motionnet":
            return MotionNet(config.motionnet)
        case "raft_small":
            return RaftSmall(config.raft_small)
