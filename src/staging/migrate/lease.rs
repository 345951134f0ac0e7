//! Who moves a write in a bucket that another node is waiting for.
//!
//! Nodes that share a bucket need not be peers, so they speak through the bucket. The waiting node saves a lease in its
//! own name. The node that moves the write finds it, hurries, and keeps renewing it. If nobody does, it lapses, and the
//! node that it names adopts the write.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use crate::clock;
use crate::staging::migrate::mover::Mover;
use crate::staging::store::{CALLS_AT_ONCE, LEASES, Lease, StageError, Store, WriteId};

const LIFE_S: u64 = 6;
const RENEWAL_PERIOD: Duration = Duration::from_secs(1);

pub enum Claim {
    /// Another node moves the write, or may yet say so.
    Wait,
    Adopt,
    /// The write is no longer pending.
    Done,
}

/// One look at the lease by a waiting node.
pub async fn claim(store: &Arc<dyn Store>, id: &WriteId, node: &str) -> Result<Claim, StageError> {
    let lease = match store.load::<Lease>(&id.lease_name()).await {
        Err(StageError::Lost(_)) => None,
        lease => lease?,
    };
    match lease.map(|lease| (lease.at.abs_diff(clock::unix_seconds()), lease)) {
        Some((..LIFE_S, lease)) if !lease.is_pending => Ok(Claim::Done),
        Some((LIFE_S.., lease)) if lease.node == node => Ok(Claim::Adopt),
        // Twice its life, so that the node which it names has the time to adopt.
        Some((age, _)) if age < 2 * LIFE_S => Ok(Claim::Wait),
        _ => Ok(if save(store, id, node, true).await? { Claim::Wait } else { Claim::Done }),
    }
}

/// False if the write has been freed, and then it leaves no lease behind.
async fn save(store: &Arc<dyn Store>, id: &WriteId, node: &str, is_pending: bool) -> Result<bool, StageError> {
    store.save(&id.lease_name(), &Lease { node: node.to_owned(), at: clock::unix_seconds(), is_pending }).await?;
    if store.list(&id.record_name()).await?.is_empty() {
        return store.delete(&id.lease_name()).await.map(|()| false);
    }
    Ok(true)
}

/// Never ends. It asks the bucket nothing while this node moves none of its writes.
pub async fn keep_renewing(mover: Arc<Mover>, store: Arc<dyn Store>, node: String) {
    loop {
        tokio::time::sleep(RENEWAL_PERIOD).await;
        if mover.jobs_where(|job| job.write.store.name() == store.name() && !job.state().is_kept()).is_empty() {
            continue;
        }
        let leases = store.list(LEASES).await.unwrap_or_default();
        let jobs: Vec<_> = leases.iter().filter_map(|lease| mover.job(&WriteId::of_name(&lease.name)?)).collect();
        let (mover, store, node) = (&mover, &store, &node);
        let renewals = stream::iter(jobs).for_each_concurrent(CALLS_AT_ONCE, |job| async move {
            if job.state().set_flushed() {
                mover.wake(&job);
            }
            // Another node may do better than one whose move keeps failing.
            let report = mover.report(&job);
            if report.is_sending || !report.is_stuck {
                let _ = save(store, &job.write.record.id, node, report.is_pending).await;
            }
        });
        renewals.await;
    }
}
