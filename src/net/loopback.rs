//! Congestion control for connections that never leave the host.

use std::os::fd::AsFd;

/// BBR, which some hosts have by default, paces with a timer for each few packets. Any user may choose Reno.
pub fn unpace(socket: impl AsFd) {
    let _ = rustix::net::sockopt::set_tcp_congestion(socket, "reno");
}
