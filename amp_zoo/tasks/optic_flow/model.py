"""Build the flow network that the config names. The networks are in `networks/`."""

from amp_zoo.tasks.optic_flow.config import ModelConfig
from amp_zoo.tasks.optic_flow.networks.base import FlowModel
from amp_zoo.tasks.optic_flow.networks.motionnet import MotionNet
from amp_zoo.tasks.optic_flow.networks.pwc_lite import ArFlow, PwcLite
from amp_zoo.tasks.optic_flow.networks.raft_small import RaftSmall
from amp_zoo.tasks.optic_flow.networks.shared_pyramid import SharedPyramid


def build_model(config: ModelConfig) -> FlowModel:
    """Return the network `config.name`, with random weights."""
    match config.name:
        case "shared_pyramid":
            return SharedPyramid(config.shared_pyramid)
        case "pwc_lite" | "auto":
            return PwcLite(config.pwc_lite)
        case "arflow":
            return ArFlow(config.pwc_lite)
        case "motionnet":
            return MotionNet(config.motionnet)
        case "raft_small":
            return RaftSmall(config.raft_small)
