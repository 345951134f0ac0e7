"""usage: loading_job.py BUCKET FOLDER

The checks of test_loading.py that need PyTorch. They share one process, as its imports take longer than they do.
"""

import gc
import json
import pickle
import sys
from pathlib import Path

import boto3
import datasets
import lightning
import pandas
import safetensors.torch
import torch
from lightning.fabric.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader

import nearside
import nearside.fsspec
from nearside._tensor_file import DTYPES

BUCKET, FOLDER = sys.argv[1], Path(sys.argv[2])
S3 = boto3.client("s3")


def put(key, body):
    S3.put_object(Bucket=BUCKET, Key=key, Body=body)
    return f"s3://{BUCKET}/{key}"


def failure(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError(f"{call} did not fail")


def is_mapped():
    return "/cache/blocks/" in Path("/proc/self/maps").read_text()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(it.reshape(-1).view(torch.uint8) for it in (found[name], tensor))), name


def tensors_are_those_of_the_safetensors_package():
    kinds = [getattr(torch, name) for name, _ in DTYPES.values()]
    tensors = {str(kind): torch.randint(2, (3, 16), dtype=torch.uint8).view(kind) for kind in kinds}
    tensors |= {"large": torch.rand(3 << 20), "scalar": torch.tensor(7), "none": torch.empty(0, 3)}
    safetensors.torch.save_file(tensors, FOLDER / "file", {"format": "pt"})
    url, local = (
        put("model/a.safetensors", (FOLDER / "file").read_bytes()),
        safetensors.torch.load_file(FOLDER / "file"),
    )
    loaded = nearside.safetensors.load_file(url)
    assert_same(loaded, local)
    large = loaded["large"]
    del loaded
    gc.collect()
    assert is_mapped()
    assert torch.equal(large.add_(1), tensors["large"] + 1)
    assert_same(nearside.safetensors.load_file(url), local)
    del large
    assert not is_mapped()
    assert nearside.safetensors.load_file(url, device="meta")["large"].is_meta

    second = {"other": torch.rand(5)}
    put("model/b.safetensors", safetensors.torch.save(second))
    shards = dict.fromkeys(tensors, "a.safetensors") | {"other": "b.safetensors"}

    def load_index(shards):
        return nearside.safetensors.load_file(put("model/index.json", json.dumps({"weight_map": shards})))

    assert_same(load_index(shards), local | second)
    assert "which lacks it" in failure(load_index, {"large": "b.safetensors"})
    assert "not a file beside it" in failure(load_index, {"large": "../a.safetensors"})
    assert "model/c.safetensors" in failure(load_index, {"large": "c.safetensors"})
    assert "not a safetensors file" in failure(nearside.safetensors.load_file, put("cut", b"\xff" * 9))


class Lengths(nearside.torch.Dataset):
    def __getitem__(self, index):
        return len(super().__getitem__(index))


def a_data_loader_reads_each_sample_once_and_hands_on_an_error():
    samples = {f"set/{number:02}é": bytes([number]) * (number + 1) for number in range(20)}
    for key, body in (samples | {"set/folder/": b""}).items():
        put(key, body)
    prefix = f"s3://{BUCKET}/set/"
    plain = nearside.torch.Dataset(prefix)
    assert list(pickle.loads(pickle.dumps(plain))) == list(samples.values())
    assert plain[-1] == samples[plain.key(19)]
    assert nearside.torch.Dataset(prefix, with_key=True).__getitems__([3]) == [("set/03é", samples["set/03é"])]
    assert next(iter(DataLoader(Lengths(prefix), 3))).tolist() == [1, 2, 3]
    loader = DataLoader(
        nearside.torch.Dataset(prefix, len), 8, shuffle=True, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(1, 21))
    S3.delete_object(Bucket=BUCKET, Key="set/07é")
    error = failure(list, loader)
    assert "NoSuchKey" in error
    assert "set/07é" in error
    assert failure(nearside.torch.Dataset, f"s3://{BUCKET}/none").startswith("FileNotFoundError")


def libraries_read_and_write_through_the_file_system():
    url, frame = f"nearside://{BUCKET}/tables", pandas.DataFrame({"step": range(100)})
    frame.to_parquet(f"{url}/0.parquet")
    frame.to_csv(f"{url}/0.csv", index=False)
    assert pandas.read_parquet(f"{url}/0.parquet").equals(frame)
    assert pandas.read_csv(f"{url}/0.csv").equals(frame)
    for streaming in (False, True):
        rows = datasets.load_dataset("parquet", data_files=f"{url}/*.parquet", split="train", streaming=streaming)
        assert [row["step"] for row in rows] == list(range(100))
    checkpoints, state = TorchCheckpointIO(), {"weights": torch.rand(1 << 20)}
    checkpoints.save_checkpoint(state, f"{url}/last.ckpt")
    assert_same(checkpoints.load_checkpoint(f"{url}/last.ckpt"), state)


class Model(lightning.LightningModule):
    def __init__(self, width=1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        loss = self.layer(batch).sum()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def a_trainer_keeps_its_logs_and_checkpoints_in_a_bucket():
    root = f"nearside://{BUCKET}/run"
    trainer = lightning.Trainer(default_root_dir=root, max_epochs=2, log_every_n_steps=1, accelerator="cpu")
    trainer.fit(Model(), DataLoader(torch.ones(1, 1)))
    assert list(pandas.read_csv(f"{root}/lightning_logs/version_0/metrics.csv")["step"]) == [0, 1]
    assert Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).hparams.width == 1


tensors_are_those_of_the_safetensors_package()
a_data_loader_reads_each_sample_once_and_hands_on_an_error()
libraries_read_and_write_through_the_file_system()
a_trainer_keeps_its_logs_and_checkpoints_in_a_bucket()
