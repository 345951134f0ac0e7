//! Moves staged writes to the origin, and frees them afterwards.

pub mod block_push;
pub mod job;
pub mod lease;
pub mod mover;
pub mod precache;
pub mod progress;
pub mod rate_limiter;
pub mod send;
pub mod standby;
pub mod start_delay;
pub mod state;
pub mod step;
pub mod transfer;
pub mod turn;
