//! Who may hold descriptors of blocks, and how many.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::UnixStream;

use crate::cache::Cache;
use crate::cache::loan::Loan;

const MAX_CONNECTIONS: usize = 16_384;
/// A block counts for each connection that holds it, as each loan takes memory. A user may have half of them.
const MAX_LOANS: usize = 1 << 20;

/// The process that made a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    pub user: u32,
    may_borrow: bool,
}

pub struct Borrowers {
    max_connections: usize,
    cache_bytes: u64,
    lends_to_all: bool,
    users: Mutex<HashMap<u32, Held>>,
}

#[derive(Default)]
struct Held {
    connections: usize,
    loans: usize,
    bytes: u64,
    /// How often the user holds each file, which counts once.
    files: HashMap<usize, usize>,
}

/// One connection's loans. Dropping it ends them.
pub struct Borrower {
    all: Arc<Borrowers>,
    user: u32,
    loans: Mutex<Vec<Loan>>,
}

impl Borrowers {
    pub fn new(max_files: usize, cache: &Cache) -> Arc<Self> {
        let (max_connections, lends_to_all) = (MAX_CONNECTIONS.min(max_files / 8), cache.lends_read_only());
        if !lends_to_all {
            tracing::info!(
                "jobs in containers get no descriptors, as a cache folder has no mount at `read-only` in it"
            );
        }
        Arc::new(Self { max_connections, cache_bytes: cache.capacity, lends_to_all, users: Mutex::default() })
    }

    /// To be called at the accept: by the time of a request, the process's number may be another's.
    pub fn peer_of(&self, stream: &UnixStream) -> io::Result<Peer> {
        let peer = stream.peer_cred()?;
        // Root can open a descriptor of a writable mount anew for writing, and in a container anybody may become root.
        let is_beside_node = || peer.pid().is_some_and(is_in_own_namespace) && keeps_its_number(stream);
        Ok(Peer { user: peer.uid(), may_borrow: self.lends_to_all || is_beside_node() })
    }

    /// `None` if this process is to get bytes.
    pub fn admit(self: &Arc<Self>, Peer { user, may_borrow }: Peer) -> Option<Arc<Borrower>> {
        let mut users = self.users.lock();
        let open: usize = users.values().map(|held| held.connections).sum();
        let own = users.get(&user).map_or(0, |held| held.connections);
        (may_borrow && open < self.max_connections && own < self.max_connections / 2).then(|| {
            users.entry(user).or_default().connections += 1;
            Arc::new(Borrower { all: self.clone(), user, loans: Mutex::default() })
        })
    }
}

/// Whether the process is shown to be in the node's PID namespace. In one below, it has a second number.
fn is_in_own_namespace(pid: i32) -> bool {
    let depth = |process: &str| {
        let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        Some(status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().count())
    };
    // Where /proc is another namespace's, its numbers are not the socket's.
    depth("self") == Some(1) && pid > 0 && depth(&pid.to_string()) == Some(1)
}

/// Whether the process that connected still runs, so that what was just read under its number is about it.
fn keeps_its_number(stream: &UnixStream) -> bool {
    match getsockopt(stream, sockopt::PeerPidfd) {
        Ok(process) => poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(0),
        // Before Linux 6.5 there is only the number.
        Err(error) => error == Errno::ENOPROTOOPT,
    }
}

impl Borrower {
    pub fn has_room(&self, cost: u64) -> bool {
        let users = self.all.users.lock();
        self.has_room_in(&users, cost) && self.may_have_another(&users)
    }

    fn may_have_another(&self, users: &HashMap<u32, Held>) -> bool {
        let all: usize = users.values().map(|held| held.loans).sum();
        all < MAX_LOANS && users.get(&self.user).is_none_or(|held| held.loans < MAX_LOANS / 2)
    }

    /// A user may hold half of the cache, and all users three quarters.
    fn has_room_in(&self, users: &HashMap<u32, Held>, cost: u64) -> bool {
        let all: u64 = users.values().map(|held| held.bytes).sum();
        let own = users.get(&self.user).map_or(0, |held| held.bytes);
        own + cost <= self.all.cache_bytes / 2 && all + cost <= self.all.cache_bytes / 4 * 3
    }

    /// False if there is no room for it.
    pub fn keep(&self, loan: Loan) -> bool {
        let mut users = self.all.users.lock();
        if !self.may_have_another(&users) {
            return false;
        }
        let has_room = self.has_room_in(&users, loan.cost());
        let held = users.entry(self.user).or_default();
        if !held.files.contains_key(&loan.id()) {
            if !has_room {
                return false;
            }
            held.bytes += loan.cost();
        }
        *held.files.entry(loan.id()).or_default() += 1;
        held.loans += 1;
        self.loans.lock().push(loan);
        true
    }
}

impl Drop for Borrower {
    fn drop(&mut self) {
        let mut users = self.all.users.lock();
        let held = users.entry(self.user).or_default();
        for loan in self.loans.get_mut() {
            let count = held.files.entry(loan.id()).or_insert(1);
            *count -= 1;
            if *count == 0 {
                held.files.remove(&loan.id());
                held.bytes -= loan.cost();
            }
        }
        held.loans -= self.loans.get_mut().len();
        held.connections -= 1;
        if held.connections == 0 {
            users.remove(&self.user);
        }
    }
}
