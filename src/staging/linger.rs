//! Lets a call to the origin go on after its caller has gone.

use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;

use crate::telemetry::trace;

/// Awaits `call`. If this is dropped first, `finish` takes the call over in a task of its own, provided that one of
/// `slots` is free.
pub async fn linger<T, F>(
    call: BoxFuture<'static, T>,
    slots: &'static Semaphore,
    finish: impl FnOnce(BoxFuture<'static, T>) -> F,
) -> T
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut call = scopeguard::guard(call, |call| {
        let (Ok(slot), Ok(runtime)) = (slots.try_acquire(), tokio::runtime::Handle::try_current()) else { return };
        let finishing = finish(call);
        runtime.spawn(trace::carry(async move {
            let _held = slot;
            finishing.await;
        }));
    });
    let outcome = call.as_mut().await;
    drop(scopeguard::ScopeGuard::into_inner(call));
    outcome
}
