"""FSDP2 on two ranks, whose policy casts the weights with no autocast."""

import pytest

from tests.check.helpers import NORM, write
from tests.check.test_command import check

SCRIPT = """
def main(rank, store, dtype):
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
    model = nn.Sequential(nn.Linear(16, 32), Norm(), nn.Linear(32, 8)).cuda()
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    for _ in range(4):
        x = torch.randn(32, 16, device="cuda")
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x).float(), x[:, :8]).backward()
        optimizer.step()
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (os.path.abspath("store"), getattr(torch, sys.argv[1])), 2)
"""
IMPORTS = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
"""


@pytest.mark.slow
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_norm_overflows_in_fp16_alone(dtype):
    _, marked = write(NORM + SCRIPT, prelude=IMPORTS)
    result, report = check("train.py", dtype)
    assert [x["location"] for x in report["findings"]] == marked * (dtype == "float16"), (
        result.stdout
    )
    assert not report["not_checked"] and report["half_flops_share"] == 1, result.stdout
