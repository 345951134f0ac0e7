//! The credentials that callers may sign with, and whom each stands for at the origin.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::RwLock;

use crate::auth::identity::Identity;
use crate::auth::sessions::Sessions;
use crate::config::Config;
use crate::live::Live;
use crate::origin::{Origins, Provider};
use crate::s3::{Credentials, S3Error};

/// A job may go on using keys that the node has since renewed.
const NODE_KEYS_KEPT: usize = 16;
const IDENTITIES_KEPT_PER_THREAD: usize = 32;

pub struct Keyring {
    listed: Live<HashMap<String, Arc<Identity>>>,
    pub(super) sessions: Sessions,
    /// Their keys count only while no identity is listed.
    node_providers: Vec<Arc<Provider>>,
    node_keys: RwLock<VecDeque<Arc<Identity>>>,
    /// Names this keyring as it is now. Sessions end only by expiry.
    edition: AtomicU64,
}

impl Keyring {
    pub fn new(config: &Config, origins: &Origins) -> anyhow::Result<Self> {
        let keyring = Self {
            listed: Live::default(),
            node_providers: origins.iter().map(|origin| origin.node.clone()).collect(),
            node_keys: RwLock::default(),
            edition: 0.into(),
            sessions: Sessions::open(&config.state_dir)?,
        };
        keyring.list(config, origins);
        Ok(keyring)
    }

    /// The identities of `config` take the place of those listed so far.
    pub fn list(&self, config: &Config, origins: &Origins) {
        let identities = config.identities.iter().map(|identity| Identity::listed(identity.get_ref(), origins));
        let by_key = identities.map(|identity| (identity.credentials.access_key.clone(), Arc::new(identity)));
        self.listed.store(Arc::new(by_key.collect()));
        self.note_change();
    }

    /// Finds the identity with this key and token whose secret makes `check` succeed.
    pub(super) async fn prove<T>(
        &self,
        access_key: &str,
        token: Option<&str>,
        check: impl Fn(&Credentials) -> Option<T>,
    ) -> Result<(Arc<Identity>, T), S3Error> {
        let outcome = self.prove_among_known(access_key, token, &check);
        if outcome.is_ok() {
            return outcome;
        }
        Box::pin(self.sessions.read_again()).await;
        Box::pin(self.reload_node_keys()).await;
        self.prove_among_known(access_key, token, &check)
    }

    fn prove_among_known<T>(
        &self,
        access_key: &str,
        token: Option<&str>,
        check: &impl Fn(&Credentials) -> Option<T>,
    ) -> Result<(Arc<Identity>, T), S3Error> {
        let token = token.filter(|token| !token.is_empty());
        let listed = self.listed.load();
        let of_node = || {
            let counts = |known: &&Arc<Identity>| listed.is_empty() && known.credentials.access_key == access_key;
            self.node_keys.read().iter().filter(counts).cloned().collect()
        };
        // Lazily, so that a listed identity is found without a lock.
        let others = std::iter::once_with(|| [self.sessions.named(access_key), of_node()]).flatten().flatten();
        let mut refusal = None;
        for identity in listed.get(access_key).cloned().into_iter().chain(others) {
            let credentials = &identity.credentials;
            refusal = Some(match check(credentials) {
                None => S3Error::signature_mismatch(),
                Some(_) if credentials.token.as_deref() != token => {
                    S3Error::forbidden("InvalidToken", "The security token does not belong to this access key.")
                }
                Some(_) if credentials.has_expired() => S3Error::bad_request("ExpiredToken", "The token has expired."),
                Some(proof) => return Ok((identity, proof)),
            });
        }
        Err(refusal.unwrap_or_else(|| {
            let message = "This node does not know the access key. Run the job under `nearside exec`, list the key as an [[identity]], or get it through the node's STS relay.";
            S3Error::forbidden("InvalidAccessKeyId", message)
        }))
    }

    /// The id that `prove` would give at once. It takes no lock and counts no reference.
    pub(super) fn recognize(
        &self,
        access_key: &str,
        token: Option<&str>,
        check: impl Fn(&Credentials) -> bool,
    ) -> Option<u128> {
        thread_local!(static RECENT: RefCell<Vec<(u64, Arc<Identity>)>> = const { RefCell::new(Vec::new()) });
        let (edition, token) = (self.edition.load(SeqCst), token.filter(|token| !token.is_empty()));
        RECENT.with_borrow_mut(|recent| {
            // As in `prove`, the token is compared only for a caller who has shown the secret.
            let fits = |keys: &Credentials| {
                keys.access_key == access_key && check(keys) && keys.token.as_deref() == token && !keys.has_expired()
            };
            if let Some((_, identity)) =
                recent.iter().find(|(found_in, it)| *found_in == edition && fits(&it.credentials))
            {
                return Some(identity.id);
            }
            let (identity, ()) = self.prove_among_known(access_key, token, &|keys| check(keys).then_some(())).ok()?;
            recent.retain(|(found_in, other)| *found_in == edition && other.id != identity.id);
            recent.truncate(IDENTITIES_KEPT_PER_THREAD - 1);
            recent.insert(0, (edition, identity.clone()));
            Some(identity.id)
        })
    }

    /// To be called after a change that may end an identity.
    fn note_change(&self) {
        self.edition.store(fastrand::u64(..), SeqCst);
    }

    async fn reload_node_keys(&self) {
        if !self.listed.load().is_empty() {
            return;
        }
        for provider in &self.node_providers {
            let Ok(credentials) = provider.reload().await else { continue };
            let mut known = self.node_keys.write();
            known.retain(|identity| identity.credentials.id() != credentials.id());
            known.push_front(Identity::as_itself(credentials));
            known.truncate(NODE_KEYS_KEPT * self.node_providers.len());
            self.note_change();
        }
    }

    /// Whether this key is one that only nearside knows.
    pub(super) fn is_mapped(&self, access_key: &str) -> bool {
        self.listed.load().get(access_key).is_some_and(|identity| identity.is_mapped())
    }

    pub(super) fn is_listed(&self, keys: &Credentials) -> bool {
        self.listed.load().get(&keys.access_key).is_some_and(|identity| identity.credentials.id() == keys.id())
    }

    /// Accepts these temporary keys from now until they expire, also after a restart.
    pub async fn remember(&self, credentials: Credentials) -> Result<(), S3Error> {
        self.sessions.add(credentials, None).await
    }

    pub fn forget_expired(&self) {
        self.sessions.forget_expired();
    }
}
