//! Every metric. Label values come from fixed sets or from the configuration, never from a request.

use crate::telemetry::metrics::atomics::{AtomicGauge, StripedCounter, StripedHistogram};
use crate::telemetry::metrics::family::Family;
use crate::telemetry::metrics::recorder::{Counter, Gauge};

macro_rules! metrics {
    ($($item:ident: $series:ty = $name:literal, $help:literal $(, [$($label:literal),*])?;)*) => {
        $(pub static $item: Family<$series, { <[&str]>::len(&[$($($label),*)?]) }> =
            Family::new($name, $help, [$($($label),*)?]);)*

        pub(super) fn render_families() -> Vec<String> {
            [$($item.render()),*].into_iter().flatten().collect()
        }
    };
}

metrics! {
    REQUESTS: StripedCounter = "nearside_requests_total", "Requests answered on the S3 port.", ["method", "status"];
    REQUEST_SECONDS: StripedHistogram = "nearside_request_duration_seconds", "Time until the first bytes of a reply are ready.", ["method", "source"];
    CONNECTIONS: AtomicGauge = "nearside_connections", "Open client connections.";
    LIMITED: Counter = "nearside_limited_total", "Requests refused and connections closed at a limit.", ["limit"];
    CLIENT_MEMORY_BYTES: Gauge = "nearside_client_memory_bytes", "Memory that is set aside for requests and replies in flight.";
    CLIENT_MEMORY_LIMIT_BYTES: Gauge = "nearside_client_memory_limit_bytes", "The cap on the memory for requests and replies in flight.";
    READS: StripedCounter = "nearside_reads_total", "Object GETs and HEADs, by the source of the first block.", ["rule", "source"];
    READ_BYTES: StripedCounter = "nearside_read_bytes_total", "Object bytes served, by source.", ["rule", "source"];
    WRITES: StripedCounter = "nearside_writes_total", "PUTs of objects and parts that succeeded.", ["rule"];
    WRITE_BYTES: StripedCounter = "nearside_write_bytes_total", "Bytes of the PUTs that succeeded.", ["rule"];
    BYPASSES: StripedCounter = "nearside_bypass_total", "Object reads left to the origin, by reason.", ["reason"];
    LISTINGS: StripedCounter = "nearside_listings_total", "Pages of listings answered under list_max_age, by source.", ["source"];
    SENDFILE_BYTES: StripedCounter = "nearside_sendfile_bytes_total", "Bytes sent straight from the page cache.";

    ORIGIN_REQUESTS: StripedCounter = "nearside_origin_requests_total", "Requests sent to origins.", ["method", "status"];
    ORIGIN_SECONDS: StripedHistogram = "nearside_origin_request_duration_seconds", "Time until an origin's reply begins.", ["method"];
    ORIGIN_REQUESTS_SAVED: StripedCounter = "nearside_origin_requests_saved_total", "Reads from a cache that sent the origin no request.";
    ORIGIN_HEDGES: Counter = "nearside_origin_hedges_total", "Slow reads that were sent again on a new connection.";
    ORIGIN_HEDGES_WON: Counter = "nearside_origin_hedges_won_total", "Reads that went on with their second request.";
    ORIGIN_RETRIES: Counter = "nearside_origin_retries_total", "Requests sent again after a failure or a long silence.";
    ORIGIN_RETRIES_DENIED: Counter = "nearside_origin_retries_denied_total", "Retries dropped or put off because an origin's retry budget was spent.";
    ORIGIN_THROTTLED: Counter = "nearside_origin_throttled_total", "Requests that an origin answered with 503 or 429.";
    ORIGIN_DEFERRED: Counter = "nearside_origin_deferred_total", "Requests that waited at an origin's concurrency limit.";
    ORIGIN_CONCURRENCY_LIMIT: Gauge = "nearside_origin_concurrency_limit", "How many requests may await an origin's answer at once.", ["origin"];
    ORIGIN_RECEIVED_BYTES: StripedCounter = "nearside_origin_received_bytes_total", "Body bytes received from origins.";
    SHARED_ANSWERS: StripedCounter = "nearside_shared_answers_total", "Versions and headers that came from an object's owner.";
    CONFIRMED_RECORDS: Counter = "nearside_confirmed_records_total", "Stored answers that this node's listings have confirmed.";
    STALE_READS: StripedCounter = "nearside_stale_reads_total", "Reads that were allowed only because the origin could not be reached.";

    PEERS: Gauge = "nearside_peers", "Other nodes: pooled with this one, up but apart (another zone) or old (an older release), or down.", ["state"];
    PEER_REQUESTS: Counter = "nearside_peer_requests_total", "Calls to peers, heartbeats aside.", ["status"];
    PEER_SECONDS: StripedHistogram = "nearside_peer_request_duration_seconds", "Time until a peer's reply begins.", ["call"];
    PEER_RECEIVED_BYTES: Counter = "nearside_peer_received_bytes_total", "Body bytes received from peers.";
    PEER_SENT_BYTES: Counter = "nearside_peer_sent_bytes_total", "Bytes of blocks sent to peers.";
    PEER_STRANGERS: Counter = "nearside_peer_strangers_total", "Connections to the peer port that did not prove the secret.";

    CACHE_SIZE_BYTES: Gauge = "nearside_cache_size_bytes", "The cap on the cache's disk space.";
    CACHE_USED_BYTES: AtomicGauge = "nearside_cache_used_bytes", "Disk space that blocks hold or have reserved.";
    CACHE_SCANNING: AtomicGauge = "nearside_cache_scanning", "Cache folders that are still being scanned.";
    DAMAGED_BLOCKS: StripedCounter = "nearside_cache_damaged_blocks_total", "Blocks dropped because they failed a check.";
    FILLS: AtomicGauge = "nearside_fills_in_flight", "Blocks that are being fetched into the cache.";
    PREFETCHES: AtomicGauge = "nearside_prefetches_running", "Listed prefixes that are being loaded.";
    PREFETCHED_BYTES: StripedCounter = "nearside_prefetched_bytes_total", "Bytes loaded from listed prefixes.";
    CACHE_PINNED_BYTES: AtomicGauge = "nearside_cache_pinned_bytes", "Disk space that pinned blocks hold.";
    CACHE_LENT_BYTES: AtomicGauge = "nearside_cache_lent_bytes", "Disk space of the blocks whose descriptors jobs hold.";
    CACHE_SPARE_BYTES: AtomicGauge = "nearside_cache_spare_bytes", "Disk space that copies of peers' blocks hold until it is needed.";
    CACHE_SPOOLED_BYTES: AtomicGauge = "nearside_cache_spooled_bytes", "Disk space that the bodies of writes hold until they are blocks.";
    CACHED_WRITE_BYTES: Counter = "nearside_cached_write_bytes_total", "Bytes that went through this node to an origin, and were then cached.";
    IO_ENGINE: AtomicGauge = "nearside_io_engine", "1 for the disk engine in use.", ["engine"];
    DISK_SET_ASIDE: AtomicGauge = "nearside_disk_set_aside", "1 while a folder's disk is hung or failing.", ["dir"];

    BUILD_INFO: Gauge = "nearside_build_info", "1, with the version as a label.", ["version"];
    CONFIG_IS_CURRENT: Gauge = "nearside_config_last_reload_successful", "0 while the config files cannot be loaded.";
    CONFIG_RESTART_KEYS: Gauge = "nearside_config_keys_awaiting_restart", "Changed keys that a reload cannot apply.";
    ACCESS_LOG_DROPPED: Counter = "nearside_access_log_dropped_lines_total", "Lines that standard output did not take.";

    NODE_WATCHED: Gauge = "nearside_kubernetes_node_watched", "1 while a cordon of this pod's Kubernetes Node would be seen.";
    AWAITING_TAKE_OVER: AtomicGauge = "nearside_requests_awaiting_take_over", "Requests that wait for the old process to stop.";

    ACCESS_SAVES: Counter = "nearside_access_saves_total", "Tries to save access notes in a bucket.", ["outcome"];
    ACCESS_FAILING_RULES: Gauge = "nearside_access_failing_rules", "Rules whose access notes cannot be written.";

    STAGED_WRITES: Counter = "nearside_staged_writes_total", "Writes acknowledged from a stage.";
    STAGED_BYTES: Counter = "nearside_staged_bytes_total", "Bytes of the writes acknowledged from a stage.";
    WRITES_THROUGH: StripedCounter = "nearside_write_through_total", "Writes under a staged rule that were not staged.", ["reason"];
    RULE_STAGING: AtomicGauge = "nearside_rule_staging", "1 while a rule with a stage passes its probe.", ["rule"];
    PENDING_WRITES: Gauge = "nearside_pending_writes", "Staged writes that this node has yet to move.";
    PENDING_BYTES: Gauge = "nearside_pending_bytes", "Bytes of the staged writes that this node has yet to move.";
    OLDEST_PENDING_SECONDS: Gauge = "nearside_oldest_pending_write_age_seconds", "Age of the oldest pending write.";
    STUCK_MOVES: Gauge = "nearside_stuck_moves", "Moves that hang or keep failing, and records that cannot be read.";
    MOVED_BYTES: Counter = "nearside_moved_bytes_total", "Bytes sent to origins by moves.";
    MOVE_FAILURES: Counter = "nearside_move_failures_total", "Tries of a move that failed.";
    LOST_POINTERS: Counter = "nearside_lost_pointers_total", "Times that a pointer was found without its data.";
    STAGE_DISK_USED_BYTES: Gauge = "nearside_stage_disk_used_bytes", "Space that the disk stage holds or has promised.";
}
