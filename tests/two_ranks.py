"""What each of two CPU processes runs for test_distributed.py. Arguments: data, run and output."""

import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from pov_prompts import InputError, load_view_prompts, view_tuning_loss
from tests.conftest import cli
from tests.hosts import assert_equal, build, wrapped
from tests.test_distributed import TRAINING


def absent_views(rank, folder, checkpointing):
    """Each rank sees one view only and neither sees a third. DDP may be inside torch.compile."""
    model, clips = wrapped(views=["a", "b"])
    model.add_view("c", rank=2)
    unused = deepcopy(model.view_prompts["c"].state_dict())
    model.gradient_checkpointing = checkpointing
    parallel = DistributedDataParallel(model, find_unused_parameters=False)
    optimizer = torch.optim.SGD(model.view_prompts.parameters(), 0.5, weight_decay=0.1)
    start = model(clips, "b")
    for _ in range(3):
        optimizer.zero_grad()
        view_tuning_loss(parallel, clips + rank, torch.tensor([0, 1, 2]), "ab"[rank]).backward()
        optimizer.step()
    both = [None, None]
    distributed.all_gather_object(both, model.view_prompts.state_dict())
    torch.testing.assert_close(*both, atol=0, rtol=0)
    assert not torch.equal(model(clips, "b"), start)
    torch.testing.assert_close(model.view_prompts["c"].state_dict(), unused, atol=0, rtol=0)
    model.view_prompts["c"].bottleneck = None

    for name, outer in {"ddp": parallel, "both": torch.compile(parallel)}.items():
        outer.module.save_pretrained(folder / name)
        keys = load_file(folder / name / "adapter_model.safetensors")
        own = ("start", "tokens.0", "tokens.1", "tokens.3")
        assert sorted(keys) == [f"views.by_id.{n}.{key}" for n in range(3) for key in own]
        assert_equal(load_view_prompts(build()[0], folder / name)(clips), model(clips))


if __name__ == "__main__":
    data, run, out = map(Path, sys.argv[1:])
    cli("train", data / "train.csv", *TRAINING, "--out", out / "run")
    scores = cli("evaluate", run, data / "many.csv", "--json").out
    rank = distributed.get_rank()
    (out / f"scores-{rank}.json").write_text(scores)
    cli(
        "adapt",
        run,
        data / "train.csv",
        "--view",
        "c",
        "--method",
        "shot",
        "--out",
        out / "adapted",
    )

    for checkpointing in (False, True):
        absent_views(rank, out / f"{rank}-{checkpointing}", checkpointing)
    model, clips = wrapped()
    with pytest.raises(InputError, match="FSDP is unsupported"):
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))(clips)
    distributed.destroy_process_group()
