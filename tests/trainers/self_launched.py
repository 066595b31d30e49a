"""A program that Lightning's own launcher starts again for the second rank."""

import json
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

from stoker.trainers.lightning import DataModule
from tests.trainers.on_lightning import Model
from tests.trainers.support import shuffled


class ThroughAFile(DDPStrategy):
    """The ranks meet through a file, so that no port is opened."""

    def setup_distributed(self):
        self.set_world_ranks()
        torch.distributed.init_process_group(
            "gloo", f"file://{os.getcwd()}/meeting", rank=self.global_rank, world_size=2
        )


if __name__ == "__main__":
    model, loader = Model(), shuffled()
    assert len(loader)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy=ThroughAFile(), **quiet)
    trainer.fit(model, DataModule(loader))
    Path(f"seen-{trainer.global_rank}.json").write_text(json.dumps(model.seen))
    trainer.strategy.barrier()
