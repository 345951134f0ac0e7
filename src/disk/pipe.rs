//! `sendfile` in two steps, with a pipe between them, so that pages can be judged after they are taken and before they
//! leave. The pipe holds references, and copies nothing.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::io::Result;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use crate::disk::pages;

/// By default the kernel grants a user 64 MiB of pipes, which is enough for 256 threads.
pub const PIPE_BYTES: usize = 256 << 10;

thread_local! {
    /// The thread's pipe, while it is empty.
    static IDLE: Cell<Option<Pipe>> = const { Cell::new(None) };
}

static NOWHERE: OnceLock<File> = OnceLock::new();

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    fn new() -> Option<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A smaller one only takes more calls.
        let _ = fcntl_setpipe_size(&writer, PIPE_BYTES);
        Some(Self { reader, writer })
    }

    fn discard(&self, len: usize) -> Option<()> {
        let nowhere = match NOWHERE.get() {
            Some(nowhere) => nowhere,
            None => File::options().write(true).open("/dev/null").map(|file| NOWHERE.get_or_init(|| file)).ok()?,
        };
        (splice(&self.reader, None, nowhere, None, len, SpliceFlags::NONBLOCK) == Ok(len)).then_some(())
    }
}

/// Pages of a file, which the kernel can no longer drop. Those that are not sent are let go.
pub struct Pages {
    pipe: Option<Pipe>,
    pub len: usize,
    /// Whether they were all in the page cache already. If not, some may have come from the disk just now.
    pub were_resident: bool,
}

impl Pages {
    /// Up to `len` bytes. `None` if there are none, or no pipe is to be had.
    pub fn take(file: &File, mut offset: u64, len: usize) -> Option<Self> {
        let pipe = IDLE.take().or_else(Pipe::new)?;
        let (len, were_resident) =
            pages::watch(|| splice(file, Some(&mut offset), &pipe.writer, None, len, SpliceFlags::NONBLOCK));
        Some(Self { pipe: Some(pipe), len: len.ok().filter(|len| *len > 0)?, were_resident })
    }

    pub fn send(mut self, socket: BorrowedFd<'_>, is_last: bool) -> Result<usize> {
        let flags = if is_last { SpliceFlags::NONBLOCK } else { SpliceFlags::NONBLOCK | SpliceFlags::MORE };
        let sent =
            self.pipe.as_ref().map_or(Ok(0), |pipe| splice(&pipe.reader, None, socket, None, self.len, flags))?;
        self.len -= sent;
        Ok(sent)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        IDLE.set(self.pipe.take().filter(|pipe| self.len == 0 || pipe.discard(self.len).is_some()));
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use rustix::fs::{Advice, fadvise};

    use super::*;

    /// Beside the test's binary, as the usual folder may be a tmpfs, which drops no pages.
    fn synced(bytes: &[u8]) -> File {
        let mut file = tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        file.write_all(bytes).and_then(|()| file.sync_all()).unwrap();
        file
    }

    #[test]
    fn pages_that_come_from_the_disk_are_told_from_resident_ones() {
        let file = synced(&[7; 40 << 10]);
        // The thread may be preempted, which counts against the pages too.
        assert!((0..100).any(|_| Pages::take(&file, 0, 40 << 10).unwrap().were_resident));
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        assert!(!pages::are_resident(&file, &(0..40 << 10)));
        assert!(!Pages::take(&file, 0, 40 << 10).unwrap().were_resident);
    }

    #[test]
    fn pages_that_were_not_sent_never_reach_the_next_socket() {
        let (file, (sender, mut receiver), mut got) =
            (synced(b"secret public"), UnixStream::pair().unwrap(), Vec::new());
        drop(Pages::take(&file, 0, 6).unwrap());
        let (closed, _) = UnixStream::pair().unwrap();
        assert!(Pages::take(&file, 0, 6).unwrap().send(closed.as_fd(), true).is_err());
        assert_eq!(Pages::take(&file, 7, 6).unwrap().send(sender.as_fd(), true), Ok(6));
        drop(sender);
        receiver.read_to_end(&mut got).unwrap();
        assert_eq!(got, b"public");
    }
}
