//! Threads for the calls that block. Each disk has its own, so that a hung disk holds up no other.

use std::io;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

pub const THREADS: usize = 8;
const QUEUE_LEN: usize = 4096;

pub type Task = Box<dyn FnOnce() + Send>;

pub struct Pool(mpsc::SyncSender<Task>);

impl Pool {
    pub fn start() -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel::<Task>(QUEUE_LEN);
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..THREADS {
            let receiver = receiver.clone();
            let next = move || receiver.lock().recv();
            std::thread::Builder::new().name("disk".into()).spawn(move || {
                while let Ok(task) = next() {
                    task();
                }
            })?;
        }
        Ok(Self(sender))
    }

    /// Drops the task if the queue is full.
    pub fn submit(&self, task: Task) {
        let _ = self.0.try_send(task);
    }
}
