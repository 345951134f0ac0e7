"""Jobs that save after each step and keep only their newest checkpoint, until they are killed.

Each line of standard input is a job, in JSON. Its two gloo ranks are forked, as importing the frameworks takes longer
than any job. In the job's folder, `pids.json` appears when they start and `exits.json` when they have ended. Each rank
appends what it does to `RANK.jsonl`: `saving` and `resumed` with the digests of its tensors, and `saved`.
"""

import itertools
import json
import multiprocessing
import os
import sys
from pathlib import Path

import boto3
import deepspeed
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import training_job
from lightning.pytorch.callbacks import ModelCheckpoint
from s3torchconnector.dcp import S3StorageWriter
from training_job import RANKS, REGION, Connector, Zero, digest, loss_of, moments, new_model

from nearside.deepspeed import load_checkpoint, save_checkpoint

# Gives a checkpoint of 1.6 MB.
training_job.WIDTH = 256


def objects_under(url):
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    return boto3.resource("s3").Bucket(bucket).objects.filter(Prefix=prefix)


def rotate(report, url, step):
    report("saved", step)
    if dist.get_rank() == 0:
        objects_under(f"{url}/step-{step - 1}/").delete()


def run_dcp(report, url, resumes):
    trainer = Connector()
    if resumes:
        whole = [entry.key.split("/")[-2] for entry in objects_under(f"{url}/") if entry.key.endswith("/.metadata")]
        step = max(int(name.removeprefix("step-")) for name in whole)
        trainer.load(f"{url}/step-{step}")
        report("resumed", step, trainer.digests())
        return
    group = dist.new_group(backend="gloo")
    trainer.step(0)
    for step in itertools.count(1):
        report("saving", step, trainer.digests())
        writer = S3StorageWriter(REGION, f"{url}/step-{step}")
        saving = dcp.async_save(trainer.state(), storage_writer=writer, process_group=group)
        trainer.step(step)
        saving.result()
        rotate(report, url, step)


def run_deepspeed(report, url, resumes):
    trainer = Zero(2)
    if resumes:
        load_checkpoint(trainer.engine, url)
        report("resumed", trainer.engine.global_steps, trainer.digests())
        return
    for step in itertools.count(1):
        trainer.step(step)
        report("saving", step, trainer.digests())
        save_checkpoint(trainer.engine, url, f"step-{step}")
        rotate(report, url, step)


def run_lightning(report, url, resumes):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def training_step(self, _):
            return loss_of(self.model, self.global_step)

    class Reporter(lightning.Callback):
        def note(self, event, trainer, module):
            digests = {"weights": digest(module.parameters()), "optimizer": digest(moments(trainer.optimizers[0]))}
            report(event, trainer.global_step, digests)

        def on_train_start(self, trainer, module):
            if resumes:
                self.note("resumed", trainer, module)
                dist.barrier()
                sys.exit()

        # Lightning calls a ModelCheckpoint after all other callbacks.
        def on_train_batch_end(self, trainer, module, *_):
            self.note("saving", trainer, module)

        def on_train_batch_start(self, trainer, *_):
            report("saved", trainer.global_step)

    checkpoints = ModelCheckpoint(
        url, "step-{step}", auto_insert_metric_name=False, every_n_train_steps=1, save_top_k=1, save_last=True
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=RANKS, max_epochs=1, callbacks=[Reporter(), checkpoints], **quiet
    )
    batches = torch.utils.data.DataLoader(range(10_000))
    trainer.fit(Module(), batches, ckpt_path=f"{url}/last.ckpt" if resumes else None)


def run_rank(rank, folder, framework, url, resumes, env):
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)

    def report(event, step, digests=None):
        with Path(f"{rank}.jsonl").open("a") as events:
            events.write(json.dumps([event, step, digests]) + "\n")

    # Different weights in each run, so that only a load can make them equal.
    torch.manual_seed(hash(folder) % 2**32)
    globals()[f"run_{framework}"](report, url, resumes)


def publish(path, value):
    path.with_suffix(".tmp").write_text(json.dumps(value))
    path.with_suffix(".tmp").rename(path)


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    fork = multiprocessing.get_context("fork")
    for job in map(json.loads, sys.stdin):
        ranks = [fork.Process(target=run_rank, args=(rank,), kwargs=job) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        publish(Path(job["folder"], "pids.json"), [process.pid for process in ranks])
        for process in ranks:
            process.join()
        publish(Path(job["folder"], "exits.json"), [process.exitcode for process in ranks])
