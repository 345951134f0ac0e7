"""Calls for a job that runs behind nearside. The DeepSpeed adapter is `nearside.deepspeed`."""

from nearside._control import evict, flush, warm

__all__ = ["evict", "flush", "warm"]
