"""Under `accelerate launch`, runs the commands in FOLDER/commands.json, then trains each model with DDP and FSDP2.

Usage: distributed_worker.py FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from training_helpers import logged, trainable, trainer_for

from read_twice import DecayScheduleCallback
from read_twice.cli.main import main


def train(kind, folder, **options):
    callbacks = [DecayScheduleCallback(0.1)] if kind == "ssm" else []
    trainer = trainer_for(trainable(kind), folder, callbacks=callbacks, **options)
    trainer.train()
    return trainer


def allow_fsdp_on_cpus():
    """accelerate turns FSDP on for accelerators only. Everything after that switch works on CPUs, over gloo."""
    initialise = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def train_in_parallel(mode, folder):
    for kind in ("jrt", "ssm"):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
        if mode == "fsdp2":
            options |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
        trainer = train(kind, folder / kind, ddp_find_unused_parameters=False, **options)
        assert trainer.accelerator.num_processes == 2
        assert all(hasattr(p, "device_mesh") == (mode == "fsdp2") for p in trainer.model.parameters())
        trainer.save_model()
        if trainer.is_world_process_zero():
            torch.save(logged(trainer), folder / f"{kind}.pt")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for command in json.loads((root / "commands.json").read_text()):
        assert main(command) == 0, command
    train_in_parallel("ddp", root / "ddp")
    allow_fsdp_on_cpus()
    train_in_parallel("fsdp2", root / "fsdp2")
