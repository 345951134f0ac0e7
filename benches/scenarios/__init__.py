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
    index,
    listing,
    loading,
    many,
    memory,
    peer,
    rivals,
    staging,
    tiers,
    training,
    warm,
)

SCENARIOS: dict[str, Scenario] = {
    "warm-4k": partial(warm.whole_objects, 4, 1.3),
    "warm-variants": warm.small_variants,
    "warm-100k": partial(warm.whole_objects, 100, 1.15),
    "warm-8m": warm.large_ranges,
    "shuffled": many.shuffled_objects,
    "million": many.small_objects,
    "footprint": many.disk_space,
    "ten-million": index.ten_million,
    "disk": disk.large_ranges,
    "disk-100k": disk.whole_objects,
    "cold-fill": cold.beside_nginx,
    "peer": peer.large_ranges,
    "peer-100k": peer.whole_objects,
    "seaweedfs": rivals.seaweedfs,
    "other-caches": rivals.general_caches,
    "revalidate": warm.revalidated_ranges,
    "far": cold.far_object,
    "cold": cold.near_objects,
    "bad-origin": bad_origin.beside_direct,
    "p99": warm.tail_latency,
    "three-nodes": cluster.three_nodes,
    "eight-nodes": cluster.eight_nodes,
    "cluster-epochs": cluster_epochs.origin_requests,
    "eviction": disk.shuffled_epochs,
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

GROUPS = {
    "speed": [
        *("warm-4k", "warm-variants", "warm-100k", "warm-8m", "shuffled", "million", "footprint", "ten-million"),
        *("disk", "disk-100k", "cold-fill", "peer", "peer-100k", "seaweedfs"),
    ],
}
