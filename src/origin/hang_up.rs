//! A write whose client has hung up may end, but is not begun or tried again. The client may since have sent a later one.

use crate::s3::S3Error;

tokio::task_local! {
    static HAS_HUNG_UP: ();
}

/// Lets the write that `sending` has under way come to its end.
pub fn after_hang_up<F: Future>(sending: F) -> impl Future<Output = F::Output> {
    HAS_HUNG_UP.scope((), sending)
}

pub(super) fn check() -> Result<(), S3Error> {
    HAS_HUNG_UP.try_with(|()| Err(S3Error::unavailable("The client has hung up."))).unwrap_or(Ok(()))
}
