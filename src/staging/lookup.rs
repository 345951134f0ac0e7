//! From a key to the staged write that its pointer stands for, and waiting for that write's move.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, Method, StatusCode};

use crate::backoff::{self, Backoff};
use crate::faults;
use crate::origin::{OriginRequest, S3Client, Signer, is_trouble};
use crate::s3::{S3Error, Target};
use crate::staging::Staging;
use crate::staging::guard::Guard;
use crate::staging::pointer::Pointer;
use crate::staging::store::{DISK_NAME_PREFIX, Purpose, Record, StageError, StagedWrite, WriteId};
use crate::telemetry::metrics;

const RECORD_CACHE_BYTES: u64 = 64 << 20;
/// Below the minute after which most clients give up. The move goes on, and their retry waits again.
const MOVE_TIMEOUT: Duration = Duration::from_secs(50);
const OUT_OF_REACH_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MOVES_AWAITED: usize = 4;
/// While the mover says that the write is pending, the origin is asked only this often, in case the mover hangs.
const HEAD_PERIOD: Duration = Duration::from_secs(15);

pub(super) fn record_cache() -> moka::sync::Cache<WriteId, Arc<Record>> {
    let weigh = |_: &WriteId, record: &Arc<Record>| {
        record.parts.iter().map(|part| 300 + part.sums.len() as u32).sum::<u32>() + 4096
    };
    moka::sync::Cache::builder().max_capacity(RECORD_CACHE_BYTES).weigher(weigh).build()
}

/// What a HEAD of a key shows.
pub enum KeyState {
    Missing,
    /// The origin will not say.
    Hidden,
    Object(HeaderMap),
    Pointer(Pointer, HeaderMap),
}

impl KeyState {
    /// `request` names the key, and has the headers that the caller's permission may rest on.
    pub async fn of(client: &S3Client, request: &OriginRequest) -> Result<Self, S3Error> {
        let (reply, _) =
            client.origin.read(&client.signer, &request.clone().with_method(Method::HEAD)).await?.into_parts();
        match reply.status {
            StatusCode::OK => Self::in_head(reply.headers),
            StatusCode::NOT_FOUND => Ok(Self::Missing),
            status if is_trouble(status) => {
                Err(S3Error::unavailable(format!("The origin answered {status} to a HEAD of {}.", request.target)))
            }
            _ => Ok(Self::Hidden),
        }
    }

    pub fn in_head(head: HeaderMap) -> Result<Self, S3Error> {
        match Pointer::in_head(&head) {
            Some(pointer) => Ok(Self::Pointer(pointer, head)),
            None if Pointer::is_in(&head) => {
                Err(S3Error::unavailable("The key holds a pointer in a format that this node does not know."))
            }
            None => Ok(Self::Object(head)),
        }
    }
}

pub enum Lookup {
    Found(StagedWrite),
    /// The write has moved and been freed since the HEAD, or else is lost.
    NoRecord,
    /// No move will ever replace this pointer.
    Broken(S3Error),
    OutOfReach(String),
}

/// Why a pointer is still there.
pub enum WaitError {
    NotYet(S3Error),
    /// The origin does not say what the key holds.
    Unknown(S3Error),
    /// This node cannot reach its stage. Its move may land all the same.
    OutOfReach(S3Error),
    /// No move will replace it.
    Never(S3Error),
}

impl From<WaitError> for S3Error {
    fn from(error: WaitError) -> Self {
        let (WaitError::NotYet(error)
        | WaitError::Unknown(error)
        | WaitError::OutOfReach(error)
        | WaitError::Never(error)) = error;
        error
    }
}

/// What a call does about a pointer whose data is lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfLost {
    Fail,
    /// Overwriting or deleting one always works.
    GoOn,
}

impl Staging {
    /// For calls that send no byte of the object. A caller who may write or list but not read cannot see a pointer, so
    /// under a rule with a stage the node looks for them. Also gives who saw it.
    pub async fn key_state(&self, caller: &S3Client, request: &OriginRequest) -> Result<(KeyState, S3Client), S3Error> {
        let state = KeyState::of(caller, request).await?;
        if matches!(state, KeyState::Hidden)
            && !matches!(caller.signer, Signer::Anonymous)
            && self.has_rule_for(&request.target)
        {
            let node = S3Client::as_node(&caller.origin);
            return Ok((KeyState::of(&node, request).await?, node));
        }
        Ok((state, caller.clone()))
    }

    /// Waits for the move of any write that is pending at the key, and gives what it then holds.
    pub async fn wait_for_move(
        &self,
        caller: &S3Client,
        request: &OriginRequest,
        if_lost: IfLost,
    ) -> Result<KeyState, WaitError> {
        for _ in 0..MAX_MOVES_AWAITED {
            let (state, client) = self.key_state(caller, request).await.map_err(WaitError::Unknown)?;
            let KeyState::Pointer(pointer, _) = &state else { return Ok(state) };
            match self.wait_until_replaced(&client, request, pointer).await {
                Err(WaitError::Never(_)) if if_lost == IfLost::GoOn => return Ok(state),
                outcome => outcome?,
            }
        }
        let message = format!("{} is being written again and again; try again.", request.target);
        Err(WaitError::Unknown(S3Error::unavailable(message)))
    }

    /// Whether the key has the tags that it will keep. A pointer has its write's, and one more under a policy.
    pub async fn has_own_tags(&self, caller: &S3Client, request: &OriginRequest) -> bool {
        match self.key_state(caller, request).await {
            Ok((KeyState::Pointer(pointer, _), client)) => {
                let lookup = self.look_up(&client, &request.target, &pointer).await;
                matches!(lookup, Lookup::Found(write) if write.record.guard != Guard::Policy)
            }
            other => other.is_ok(),
        }
    }

    /// Confirms a pointer by its record. The caller must have seen it at `target` in the name of whoever is asking.
    pub async fn look_up(&self, client: &S3Client, target: &Target, pointer: &Pointer) -> Lookup {
        let named = self.store_named(&pointer.stage);
        // A node that has been renamed still has its disk.
        let own_disk =
            || self.disk().filter(|_| pointer.stage.starts_with(DISK_NAME_PREFIX) && self.mover.has(&pointer.id));
        let is_here = named.as_ref().is_some_and(|store| store.holders().iter().any(|holder| holder.is_own_disk()));
        let Some(store) = own_disk().filter(|_| !is_here).or(named) else {
            return Lookup::OutOfReach(format!("this node does not know the stage {}", pointer.stage));
        };
        let record = match self.records.get(&pointer.id) {
            Some(record) => record,
            None => match store.load_record(&pointer.id).await {
                Ok(Some(record)) => Arc::new(record),
                Ok(None) => return Lookup::NoRecord,
                Err(error @ StageError::Lost(_)) => return Lookup::Broken(lost(target, &error.to_string())),
                Err(error) => return Lookup::OutOfReach(error.to_string()),
            },
        };
        self.records.insert(pointer.id.clone(), record.clone());
        let to = &record.to;
        let is_alias = || to.target().with_slashes() == target.with_slashes().resolved();
        if (to.is(&client.origin, target) || (is_alias() && to.is(&client.origin, &to.target())))
            && (record.size, &record.etag) == (pointer.size, &pointer.etag)
        {
            Lookup::Found(StagedWrite { record, store })
        } else if (&to.bucket, &to.key) == (&target.bucket, &target.key) && !to.is(&client.origin, target) {
            Lookup::OutOfReach(format!(
                "its record is for the origin {}, which this node calls {}",
                to.origin, client.origin.endpoint
            ))
        } else {
            Lookup::Broken(lost(target, &format!("it is a copy of the pointer of a write to {}", to.target())))
        }
    }

    /// Prioritizes the move, and waits until the key no longer holds this pointer. `request` is as for `KeyState::of`.
    pub async fn wait_until_replaced(
        &self,
        client: &S3Client,
        request: &OriginRequest,
        pointer: &Pointer,
    ) -> Result<(), WaitError> {
        self.hurry_until_replaced(client, request, pointer, Purpose::Await).await
    }

    pub(super) async fn hurry_until_replaced(
        &self,
        client: &S3Client,
        request: &OriginRequest,
        pointer: &Pointer,
        purpose: Purpose,
    ) -> Result<(), WaitError> {
        let (began, target, mut backoff) = (Instant::now(), &request.target, Backoff::new(backoff::POINTER));
        let (mut headed_at, mut reached_at) = (began, began);
        loop {
            // The cache would hide that the record has gone.
            self.records.invalidate(&pointer.id);
            let (lookup, is_pending) = match self.look_up(client, target, pointer).await {
                Lookup::Found(write) => match self.hurry(&write, purpose, true).await {
                    Ok(is_pending) => (Lookup::Found(write), is_pending),
                    Err(error @ StageError::Lost(_)) => (Lookup::Broken(lost(target, &error.to_string())), false),
                    Err(error) => (Lookup::OutOfReach(error.to_string()), false),
                },
                other => (other, false),
            };
            if matches!(lookup, Lookup::Found(_)) {
                reached_at = Instant::now();
            }
            if !is_pending || headed_at.elapsed() > HEAD_PERIOD {
                headed_at = Instant::now();
                let state = KeyState::of(client, request).await.map_err(WaitError::Unknown)?;
                if !matches!(state, KeyState::Pointer(now, _) if now.id == pointer.id) {
                    return Ok(());
                }
            }
            match lookup {
                Lookup::Broken(error) => {
                    return Err(WaitError::Never(self.losses.note(client, request, pointer, error)));
                }
                Lookup::NoRecord => {
                    let why = format!(
                        "{} has no record of the write, which was made to ...{}",
                        pointer.stage, pointer.key_hint
                    );
                    return Err(WaitError::Never(self.losses.note(client, request, pointer, lost(target, &why))));
                }
                Lookup::OutOfReach(why)
                    if reached_at.elapsed() > faults::duration_or("out_of_reach_ms", OUT_OF_REACH_TIMEOUT) =>
                {
                    return Err(WaitError::OutOfReach(S3Error::unavailable(format!(
                        "{target} is a pending write that has not moved yet, and {why}."
                    ))));
                }
                _ if began.elapsed() > faults::duration_or("move_wait_ms", MOVE_TIMEOUT) => {
                    return Err(WaitError::NotYet(S3Error::unavailable(format!(
                        "{target} is still on its way to the origin; try again."
                    ))));
                }
                _ if is_pending => {}
                _ => tokio::time::sleep(backoff.next_pause()).await,
            }
        }
    }
}

/// Raises the alarm for a pointer without its data.
fn lost(target: &Target, why: &str) -> S3Error {
    metrics::LOST_POINTERS.inc();
    tracing::error!(object = %target, why, "a pointer has no data");
    S3Error::internal(format!("{target} is a pointer whose data cannot be had: {why}. Overwrite or delete it."))
}
