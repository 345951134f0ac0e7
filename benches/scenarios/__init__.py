"""The scenarios by name. To add one, write a function that takes a `Bench` and yields `Row`s, and list it here."""

from functools import partial

from benches.harness import Scenario
from benches.scenarios import (
    bad_origin,
    cluster,
    cluster_epochs,
    cold,
    crowd,
    disk,
    hostile,
    listing,
    loading,
    many,
    memory,
    staging,
    tiers,
    training,
    warm,
)

SCENARIOS: dict[str, Scenario] = {
    "warm-8m": warm.large_ranges,
    "warm-100k": partial(warm.whole_objects, 100),
    "warm-4k": partial(warm.whole_objects, 4),
    "revalidate": warm.revalidated_ranges,
    "disk": disk.uncached_pages,
    "far": cold.far_object,
    "cold": cold.near_objects,
    "bad-origin": bad_origin.beside_direct,
    "p99": warm.tail_latency,
    "peer": warm.from_a_peer,
    "three-nodes": cluster.three_nodes,
    "eight-nodes": cluster.eight_nodes,
    "cluster-epochs": cluster_epochs.origin_requests,
    "eviction": disk.shuffled_epochs,
    "million": many.small_objects,
    "staging": staging.upload,
    "staging-cpu": staging.cpu,
    "tier-plan": tiers.plan,
    "tier-hits": tiers.hits,
    "memory": memory.stream_up_and_down,
    "crowd": crowd.idle_and_stalled,
    "hostile": hostile.oversized_and_malformed,
    "checkpoint-dcp": partial(training.checkpoint, "dcp"),
    "checkpoint-deepspeed": partial(training.checkpoint, "deepspeed"),
    "epoch": training.second_epoch,
    "first-epoch": listing.first_epoch,
    "listing": listing.repeated_listing,
    "model": loading.model,
    "samples": loading.samples,
}
