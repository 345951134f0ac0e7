//! A connection in the clear on which every byte, of heads and messages too, travels under a checksum.
//!
//! ```text
//! record: length (u32) | !length (u32) | CRC-32C of each 64 KiB (u32) | data        (little-endian)
//! ```
//!
//! The chunks are those of a stored file, so whole chunks can leave by `splice` under the checksums stored with them.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::disk::{CHUNK_BYTES, MAX_SPAN_BYTES, checksum};

const CHUNK: usize = CHUNK_BYTES as usize;
const LENGTH_BYTES: usize = 8;
/// Read beyond what is needed, so that a small record takes one call.
const READ_AHEAD_BYTES: usize = 4 << 10;
/// Taken in one call, and given out in one piece, as each piece costs a trip through both HTTP stacks.
const CHUNKS_AT_ONCE: usize = 4;

/// It buffers at most `CHUNKS_AT_ONCE` chunks on the way in, one on the way out, and nothing while idle.
pub struct Checksummed<S> {
    stream: S,
    unsent: Bytes,
    /// Bytes of an announced record that have yet to be written.
    owed: usize,
    unchecked: BytesMut,
    /// The length and checksum of each chunk that the current record still has.
    expected: VecDeque<(usize, u32)>,
    checked: Bytes,
}

fn header(len: usize, sums: impl Iterator<Item = u32>) -> Vec<u8> {
    [len as u32, !(len as u32)].into_iter().chain(sums).flat_map(u32::to_le_bytes).collect()
}

fn damaged() -> io::Error {
    tracing::warn!("bytes from a peer fail their checksum; dropping the connection");
    io::Error::new(io::ErrorKind::InvalidData, "bytes were damaged on the way")
}

impl<S: AsyncRead + AsyncWrite + Unpin> Checksummed<S> {
    pub fn new(stream: S) -> Self {
        let (unsent, unchecked, expected, checked) = Default::default();
        Self { stream, unsent, owed: 0, unchecked, expected, checked }
    }

    pub fn get_ref(&self) -> &S {
        &self.stream
    }

    /// Unless one is open, opens a record with the length and checksums that `stored` gives, if any. Says how many
    /// bytes may now be written to the inner stream directly, which `note_sent` must then be told.
    pub fn poll_announce(
        &mut self,
        context: &mut Context<'_>,
        stored: impl FnOnce() -> Option<(usize, Vec<u32>)>,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_drain(context))?;
        if self.owed == 0
            && let Some((len, sums)) = stored()
        {
            (self.unsent, self.owed) = (header(len, sums.into_iter()).into(), len);
            ready!(self.poll_drain(context))?;
        }
        Poll::Ready(Ok(self.owed))
    }

    pub fn note_sent(&mut self, count: usize) {
        self.owed -= count;
    }

    fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.unsent.advance(count),
            }
        }
        self.unsent = Bytes::new();
        Poll::Ready(Ok(()))
    }

    /// Takes a header or a chunk from the input, or says how many bytes that needs. Damage stays in the input, so
    /// every later read fails too.
    fn decode(&mut self) -> io::Result<Option<usize>> {
        let mut input = &self.unchecked[..];
        if let Some(&(len, sum)) = self.expected.front() {
            let Some(chunk) = input.get(..len) else { return Ok(Some(len)) };
            if checksum(chunk) != sum {
                return Err(damaged());
            }
            self.expected.pop_front();
            self.checked = self.unchecked.split_to(len).freeze();
            return Ok(None);
        }
        if input.len() < LENGTH_BYTES {
            return Ok(Some(LENGTH_BYTES));
        }
        let (len, inverse) = (input.get_u32_le(), input.get_u32_le());
        if len != !inverse || u64::from(len) > MAX_SPAN_BYTES {
            return Err(damaged());
        }
        let len = len as usize;
        let header_len = LENGTH_BYTES + 4 * len.div_ceil(CHUNK);
        if self.unchecked.len() < header_len {
            return Ok(Some(header_len));
        }
        self.expected.extend((0..len).step_by(CHUNK).map(|start| (CHUNK.min(len - start), input.get_u32_le())));
        self.unchecked.advance(header_len);
        Ok(None)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Checksummed<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let room = buffer.remaining();
        while buffer.remaining() > 0 {
            if !this.checked.is_empty() {
                let count = this.checked.len().min(buffer.remaining());
                buffer.put_slice(&this.checked.split_to(count));
                continue;
            }
            this.checked = Bytes::new();
            let needed = match this.decode() {
                Ok(None) => continue,
                _ if buffer.remaining() < room => break,
                Ok(Some(needed)) => needed,
                Err(error) => return Poll::Ready(Err(error)),
            };
            let is_between_records = this.unchecked.is_empty() && this.expected.is_empty();
            if this.unchecked.capacity() < needed {
                let wanted = needed.max(this.expected.iter().take(CHUNKS_AT_ONCE).map(|(len, _)| len).sum());
                this.unchecked.reserve(wanted - this.unchecked.len() + READ_AHEAD_BYTES);
            }
            let read = pin!(this.stream.read_buf(&mut this.unchecked)).poll(context)?;
            match read {
                Poll::Ready(0) if is_between_records => return Poll::Ready(Ok(())),
                Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
                Poll::Ready(_) => {}
                Poll::Pending => {
                    if is_between_records {
                        this.unchecked = BytesMut::new();
                    }
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Checksummed<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_drain(context))?;
        let Some(first) = slices.iter().find(|slice| !slice.is_empty()) else { return Poll::Ready(Ok(0)) };
        if this.owed > 0 {
            let count = ready!(Pin::new(&mut this.stream).poll_write(context, &first[..first.len().min(this.owed)]))?;
            this.note_sent(count);
            return Poll::Ready(Ok(count));
        }
        let (start, len) = (LENGTH_BYTES + 4, CHUNK.min(slices.iter().map(|slice| slice.len()).sum()));
        let mut record = Vec::with_capacity(start + len);
        record.put_bytes(0, start);
        for slice in slices {
            record.put_slice(&slice[..slice.len().min(start + len - record.len())]);
        }
        let header = header(len, [checksum(&record[start..])].into_iter());
        record[..start].copy_from_slice(&header);
        this.unsent = record.into();
        // What does not fit now goes with the next write or flush.
        let _ = this.poll_drain(context)?;
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    const RECORD: &str = "09000000 f6ffffff 839206e3 313233343536373839";

    /// What is given out, and whether the input ended well.
    async fn read(wire: &[u8]) -> (Vec<u8>, bool) {
        let mut data = Vec::new();
        let outcome = Checksummed::new(tokio::io::join(wire, Vec::new())).read_to_end(&mut data).await;
        (data, outcome.is_ok())
    }

    #[tokio::test]
    async fn a_record_keeps_its_bytes_and_no_flipped_bit_or_cut_passes() {
        let record = hex::decode(RECORD.replace(' ', "")).unwrap();
        let mut writer = Checksummed::new(tokio::io::join(tokio::io::empty(), Vec::new()));
        writer.write_all(b"123456789").await.unwrap();
        assert_eq!(writer.get_ref().writer(), &record);
        assert_eq!(read(&record).await, (b"123456789".to_vec(), true));
        for bit in 0..record.len() * 8 {
            let mut flipped = record.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(read(&flipped).await, (Vec::new(), false));
            assert_eq!(read(&record[..1.max(bit / 8)]).await, (Vec::new(), false));
        }
    }

    #[tokio::test]
    async fn announced_and_plain_records_pass_a_narrow_pipe() {
        let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(5 * CHUNK).collect();
        let (near, far) = tokio::io::duplex(1000);
        let write = async {
            let (mut writer, stored) = (Checksummed::new(near), &data[7..2 * CHUNK + 100]);
            writer.write_all(&data[..7]).await?;
            let sums = || Some((stored.len(), stored.chunks(CHUNK).map(checksum).collect()));
            assert_eq!(std::future::poll_fn(|context| writer.poll_announce(context, sums)).await?, stored.len());
            writer.write_all(&data[7..]).await?;
            writer.shutdown().await
        };
        let (mut reader, mut received) = (Checksummed::new(far), Vec::new());
        tokio::try_join!(write, reader.read_to_end(&mut received)).unwrap();
        assert!(received == data);
    }
}
