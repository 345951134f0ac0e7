//! Bodies as streams of bytes.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};

use crate::s3::error::S3Error;

pub type ByteStream = BoxStream<'static, Result<Bytes, S3Error>>;

pub fn once(bytes: Bytes) -> ByteStream {
    stream::iter((!bytes.is_empty()).then_some(Ok(bytes))).boxed()
}

pub fn check_length(length: Option<u64>, limit: usize) -> Result<(), S3Error> {
    if length.is_some_and(|length| length > limit as u64) {
        let message = format!("The body is larger than the {limit} bytes allowed for this call.");
        return Err(S3Error::bad_request("MaxMessageLengthExceeded", message));
    }
    Ok(())
}

/// Reads a whole body of at most `limit` bytes.
pub async fn collect(mut body: ByteStream, limit: usize) -> Result<Bytes, S3Error> {
    let mut whole = BytesMut::new();
    while let Some(piece) = body.next().await {
        let piece = piece?;
        check_length(Some((whole.len() + piece.len()) as u64), limit)?;
        whole.extend_from_slice(&piece);
    }
    Ok(whole.freeze())
}

/// The same bytes with tiny pieces joined, for a reader that keeps pieces until it has enough bytes. A piece pins the
/// whole buffer that it came in, framing and all.
pub fn coalesce(body: ByteStream) -> ByteStream {
    const MIN_PIECE_BYTES: usize = 4 << 10;
    let pieces = stream::try_unfold(body.fuse(), |mut body| async move {
        let mut joined = BytesMut::new();
        while joined.len() < MIN_PIECE_BYTES
            && let Some(piece) = body.next().await.transpose()?
        {
            if joined.is_empty() && piece.len() >= MIN_PIECE_BYTES {
                return Ok(Some((piece, body)));
            }
            joined.extend_from_slice(&piece);
        }
        Ok((!joined.is_empty()).then(|| (joined.freeze(), body)))
    });
    pieces.boxed()
}

/// The same bytes, copied into pieces that start at a multiple of `alignment` in memory, as direct I/O needs. All but
/// the last have the length that `piece_len` gives.
pub fn aligned(body: ByteStream, alignment: usize, piece_len: fn() -> usize) -> ByteStream {
    let pieces = stream::try_unfold((body.fuse(), Bytes::new()), move |(mut body, mut input)| async move {
        let (mut buffer, mut start, mut end) = (Vec::<u8>::new(), 0, usize::MAX);
        while buffer.len() < end {
            if input.is_empty() {
                // First, so that the buffer which it came in can be used again.
                drop(std::mem::take(&mut input));
                let Some(piece) = body.next().await else { break };
                input = piece?;
                continue;
            }
            if buffer.is_empty() {
                let len = piece_len();
                buffer.reserve_exact(alignment + len);
                start = buffer.as_ptr().addr().wrapping_neg() % alignment;
                end = start + len;
                buffer.resize(start, 0);
            }
            buffer.extend_from_slice(&input.split_to(input.len().min(end - buffer.len())));
        }
        Ok((!buffer.is_empty()).then(|| (Bytes::from(buffer).slice(start..), (body, input))))
    });
    pieces.boxed()
}

/// Gives a piece only when what follows it has come, so a reader that stops at the last byte has read to the end.
pub fn one_behind(body: ByteStream) -> ByteStream {
    let pieces = stream::unfold(body.peekable(), |mut body| async move {
        let piece = body.next().await?;
        std::pin::Pin::new(&mut body).peek().await;
        Some((piece, body))
    });
    pieces.boxed()
}

/// Ends the stream with `silent()` when a piece is awaited for longer than `timeout`.
pub fn with_timeout(
    body: impl Stream<Item = Result<Bytes, S3Error>> + Send + Unpin + 'static,
    timeout: Duration,
    silent: fn() -> S3Error,
) -> ByteStream {
    stream::try_unfold(body, move |mut body| async move {
        let piece = tokio::time::timeout(timeout, body.next()).await.map_err(|_| silent())?;
        Ok(piece.transpose()?.map(|piece| (piece, body)))
    })
    .boxed()
}

#[cfg(test)]
mod tests {
    use futures_util::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn aligned_pieces_hold_the_same_bytes_and_an_error_passes() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in 0..40 {
            let mut piece = || Bytes::from_iter((0..random.usize(..4) * random.usize(..1500)).map(|_| random.u8(..)));
            let pieces: Vec<_> = (0..count).map(|_| piece()).collect();
            let body = || stream::iter(pieces.clone()).map(Ok);
            let cut: Vec<_> = aligned(body().boxed(), 512, || 1024).try_collect().await.unwrap();
            assert_eq!(cut, pieces.concat().chunks(1024).collect::<Vec<_>>());
            assert!(cut.iter().all(|piece| piece.as_ptr().addr().is_multiple_of(512)));
            let broken = body().chain(stream::iter([Err(S3Error::internal("broken"))])).boxed();
            assert!(aligned(broken, 512, || 1024).try_collect::<Vec<_>>().await.is_err());
        }
    }

    #[tokio::test]
    async fn tiny_pieces_are_joined_and_large_pieces_pass_as_they_are() {
        let pieces = [vec![vec![1; 5000]], vec![vec![2]; 5000]].concat();
        let body = stream::iter(pieces.clone()).map(|piece| Ok(piece.into())).boxed();
        let joined: Vec<_> = coalesce(body).try_collect().await.unwrap();
        assert_eq!(joined.iter().map(Bytes::len).collect::<Vec<_>>(), [5000, 4096, 904]);
        assert_eq!(joined.concat(), pieces.concat());
    }
}
