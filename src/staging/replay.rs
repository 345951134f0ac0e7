//! Keeps what a stage has taken of a client's body, so that the body can go elsewhere if the stage fails.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::net::memory_budget;
use crate::s3::{ByteStream, S3Error};

/// All bodies together keep up to this fraction of the limit on client buffers, on top of it.
const SHARE_OF_BUDGET: usize = 4;

static KEPT_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Pieces, and their share of the memory.
#[derive(Default)]
struct Kept {
    pieces: Vec<Bytes>,
    len: usize,
}

impl Kept {
    /// It copies the piece, which would pin the whole buffer that it came in.
    fn try_add(&mut self, piece: &[u8], limit: usize) -> bool {
        let most = memory_budget::size() / SHARE_OF_BUDGET;
        let take = |all: usize| Some(all + piece.len()).filter(|all| *all <= most);
        let fits = self.len + piece.len() <= limit && KEPT_BYTES.fetch_update(Relaxed, Relaxed, take).is_ok();
        if fits {
            self.len += piece.len();
            self.pieces.push(Bytes::copy_from_slice(piece));
        }
        fits
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        KEPT_BYTES.fetch_sub(self.len, Relaxed);
    }
}

struct State {
    rest: ByteStream,
    /// `None` once the body has failed, or a piece has found no room.
    kept: Option<Kept>,
    limit: usize,
}

impl State {
    fn poll_piece(&mut self, index: usize, context: &mut Context<'_>) -> Poll<Option<Result<Bytes, S3Error>>> {
        if let Some(piece) = self.kept.as_ref().and_then(|kept| kept.pieces.get(index)) {
            return Poll::Ready(Some(Ok(piece.clone())));
        }
        let piece = ready!(self.rest.poll_next_unpin(context));
        if let Some(piece) = &piece {
            self.kept.take_if(|kept| !piece.as_ref().is_ok_and(|piece| kept.try_add(piece, self.limit)));
        }
        Poll::Ready(piece)
    }
}

/// The connection to a store that hangs holds on to its body, so the state is taken from under it.
pub struct Replay(Arc<Mutex<Option<State>>>);

impl Replay {
    /// It keeps up to `limit` bytes.
    pub fn new(body: ByteStream, limit: usize) -> Self {
        Self::of(State { rest: body.fuse().boxed(), kept: Some(Kept::default()), limit })
    }

    fn of(state: State) -> Self {
        Self(Arc::new(Mutex::new(Some(state))))
    }

    /// The body from its start. To be called once, and once more after each `rewind`.
    pub fn lend(&self) -> ByteStream {
        let (state, mut index) = (self.0.clone(), 0);
        let pieces = stream::poll_fn(move |context| match &mut *state.lock() {
            Some(state) => state.poll_piece(index, context).map(|piece| piece.inspect(|_| index += 1)),
            None => Poll::Ready(Some(Err(S3Error::unavailable("The body has gone elsewhere.")))),
        });
        pieces.boxed()
    }

    /// Ends the stream that was lent. False if some of what it gave was not kept.
    pub fn rewind(&mut self) -> bool {
        let state = self.0.lock().take().filter(|state| state.kept.is_some());
        state.map(|state| *self = Self::of(state)).is_some()
    }

    /// The body from its start for the last time, unless some of it was not kept.
    pub fn into_body(self) -> Option<ByteStream> {
        let State { rest, kept, .. } = self.0.lock().take()?;
        let mut kept = kept?;
        let again = stream::iter(std::mem::take(&mut kept.pieces)).map(move |piece| {
            let _held_until_the_last = &kept;
            Ok(piece)
        });
        Some(again.chain(rest).boxed())
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::s3::collect;

    fn replay_of(pieces: &[Result<&'static str, S3Error>], limit: usize) -> Replay {
        Replay::new(stream::iter(pieces.to_vec()).map(|piece| piece.map(Bytes::from)).boxed(), limit)
    }

    #[tokio::test]
    async fn each_reader_gets_the_whole_body_and_ends_the_one_before() {
        let mut replay = replay_of(&[Ok("ab"), Ok("cd"), Ok("ef")], 4);
        let mut first = replay.lend();
        assert_eq!(first.next().await.unwrap().unwrap(), "ab");
        assert!(replay.rewind() && first.next().await.unwrap().is_err());
        assert_eq!(collect(replay.lend().take(2).boxed(), 9).await.unwrap(), "abcd");
        assert_eq!(collect(replay.into_body().unwrap(), 9).await.unwrap(), "abcdef");
    }

    #[tokio::test]
    async fn a_body_that_is_too_long_or_has_failed_is_not_given_again() {
        let mut long = replay_of(&[Ok("ab"), Ok("cd"), Ok("e")], 3);
        assert_eq!(collect(long.lend(), 9).await.unwrap(), "abcde");
        assert!(!long.rewind() && long.into_body().is_none());
        let broken = replay_of(&[Ok("ab"), Err(S3Error::internal("broken"))], 9);
        assert!(collect(broken.lend(), 9).await.is_err() && broken.into_body().is_none());
    }
}
