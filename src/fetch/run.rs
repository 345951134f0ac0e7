//! Neighbouring slices, each with a fill of its own, that come in one request.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

use crate::cache::{Block, FillGuard, LabelName, Priority};
use crate::s3::{ByteStream, once};

/// The slices that follow the first of a run.
#[derive(Default)]
pub struct Followers(pub Vec<(FillGuard, Block)>);

impl Followers {
    /// Where the run ends that begins with `first`.
    pub fn end(&self, first: &Block) -> u64 {
        self.0.last().map_or(first, |(_, last)| last).range().end
    }

    /// Starts their fills, and gives the source for `first`. `source` has the bytes of the whole run.
    pub fn share<S: Future<Output = Option<ByteStream>> + Send + 'static>(
        self,
        first: Block,
        name: LabelName,
        priority: Priority,
        source: S,
    ) -> impl Future<Output = Option<ByteStream>> + Send + use<S> {
        let mut next = None;
        for (claim, slice) in self.0.into_iter().rev() {
            let (sender, receiver) = oneshot::channel();
            let after = next.replace(sender);
            claim.fill(slice, name.clone(), priority, async move { Some(front(receiver.await.ok()?, &slice, after)) });
        }
        async move { Some(front(source.await?, &first, next)) }
    }
}

/// The slice's bytes at the front of `body`. The rest goes to `next`.
fn front(body: ByteStream, slice: &Block, next: Option<oneshot::Sender<ByteStream>>) -> ByteStream {
    let Some(next) = next else { return body };
    let pieces = stream::try_unfold(Some((body, slice.len() as usize, next)), |state| async move {
        let Some((mut body, wanted, next)) = state else { return Ok(None) };
        let Some(mut piece): Option<Bytes> = body.next().await.transpose()? else { return Ok(None) };
        if piece.len() < wanted {
            let wanted = wanted - piece.len();
            return Ok(Some((piece, Some((body, wanted, next)))));
        }
        let _ = next.send(once(piece.split_off(wanted)).chain(body).boxed());
        Ok(Some((piece, None)))
    });
    pieces.boxed()
}
