"""Generates text with a model from a bucket, whose weights stay in the pages of the node's cache.

usage: python examples/load_model.py s3://BUCKET/PREFIX [MODEL]

If the prefix is empty, it first uploads MODEL from the Hugging Face Hub; the default is openai-community/gpt2.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import boto3
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel

import nearside.safetensors

WEIGHTS = "model.safetensors"
SETTINGS = ["config.json", "tokenizer.json", "tokenizer_config.json"]
PROMPT = "The nearest copy of the data is"


def generate(model: Any, folder: str) -> str:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=12, do_sample=False)
    return str(tokenizer.decode(tokens[0]))


def main(prefix: str, name: str = "openai-community/gpt2") -> None:
    prefix = prefix.rstrip("/") + "/"
    local = snapshot_download(name, allow_patterns=[WEIGHTS, *SETTINGS])
    s3, (bucket, _, key) = boto3.client("s3"), prefix.removeprefix("s3://").partition("/")
    if not s3.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents"):
        for file in (WEIGHTS, *SETTINGS):
            s3.upload_file(str(Path(local, file)), bucket, key + file)

    began = time.monotonic()
    weights = nearside.safetensors.load_file(prefix + WEIGHTS)
    print(f"mapped {len(weights)} tensors in {time.monotonic() - began:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        for file in SETTINGS:
            nearside.download(prefix + file, folder)
        model = GPT2LMHeadModel.from_pretrained(None, config=AutoConfig.from_pretrained(folder), state_dict=weights)
        text = generate(model, folder)
    print(f"from the bucket: {text!r}")

    expected = generate(GPT2LMHeadModel.from_pretrained(local), local)
    print(f"from the local file: {expected!r}")
    if text != expected:
        sys.exit("the texts differ")


if __name__ == "__main__":
    main(*sys.argv[1:])
