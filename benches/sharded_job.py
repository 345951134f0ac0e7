"""usage: sharded_job.py URL EPOCH ENDPOINT...

One epoch of a job with a rank for each endpoint, in the Python that has PyTorch. Each rank lists the data set and
reads its shard. The output is the sum of the samples' CRC-32s.
"""

import multiprocessing
import os
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from s3torchconnector import S3MapDataset
from torch.utils.data import DataLoader, DistributedSampler


def checksum(sample: Any) -> int:
    return zlib.crc32(sample.read())


def read_shard(url: str, epoch: int, endpoints: list[str], rank: int) -> int:
    dataset = S3MapDataset.from_prefix(
        url, region=os.environ["AWS_REGION"], endpoint=endpoints[rank], transform=checksum
    )
    sampler = DistributedSampler(dataset, num_replicas=len(endpoints), rank=rank)
    sampler.set_epoch(epoch)
    return sum(int(batch.sum()) for batch in DataLoader(dataset, 50, sampler=sampler, num_workers=1))


if __name__ == "__main__":
    url, epoch, *endpoints = sys.argv[1:]
    # Forked, so that PyTorch is imported once.
    with ProcessPoolExecutor(len(endpoints), multiprocessing.get_context("fork")) as ranks:
        shards = [ranks.submit(read_shard, url, int(epoch), endpoints, rank) for rank in range(len(endpoints))]
        print(sum(shard.result() for shard in shards))
