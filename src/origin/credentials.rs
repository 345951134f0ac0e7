//! Whom a request is signed as, and credentials that renew themselves.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::imds::region::ImdsRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_http_client::tls;
use aws_smithy_runtime_api::client::http::SharedHttpClient;
use parking_lot::Mutex;

use crate::config::Region;
use crate::origin::detour::Detour;
use crate::origin::sts::Sts;
use crate::s3::{Credentials, S3Error};

const LOAD_TIMEOUT: Duration = Duration::from_secs(20);
/// Keys without an end are loaded again this often, so that a rotated file is noticed.
const RELOAD_AFTER: Duration = Duration::from_secs(300);
/// Long enough for a slow client to take a block, and for clocks that differ.
const EXPIRY_MARGIN: Duration = Duration::from_secs(120);
/// The least time between two loads, whatever callers ask for.
const LOAD_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("none were found")]
    NotFound,
    #[error("no answer in time")]
    TimedOut,
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone)]
pub enum Signer {
    Anonymous,
    Fixed(Arc<Credentials>),
    Renewed(Arc<Provider>),
}

impl Signer {
    /// Whether keys that nobody will renew are in their last moments.
    pub fn expires_soon(&self) -> bool {
        let Self::Fixed(credentials) = self else { return false };
        let left = credentials.expires.and_then(|end| end.duration_since(SystemTime::now()).ok());
        left.is_some_and(|left| left < EXPIRY_MARGIN)
    }

    pub async fn credentials(&self) -> Result<Option<Arc<Credentials>>, S3Error> {
        match self {
            Self::Anonymous => Ok(None),
            Self::Fixed(credentials) => Ok(Some(credentials.clone())),
            Self::Renewed(provider) => provider.current().await.map(Some),
        }
    }
}

enum Source {
    Fixed(Credentials),
    Standard { profile: Option<String>, region: String },
    Role { arn: String, sts: Arc<Sts>, assumed_by: Arc<Provider> },
}

/// Loads nothing until it is first asked.
pub struct Provider {
    source: Source,
    /// The credentials, and when to renew them.
    held: Mutex<Option<(Arc<Credentials>, Instant)>>,
    last_load: Arc<tokio::sync::Mutex<Option<LastLoad>>>,
}

type LastLoad = (Instant, Result<Arc<Credentials>, S3Error>);

impl Provider {
    /// A named profile, or else the standard chain.
    pub fn standard(profile: Option<String>, region: &str) -> Arc<Self> {
        Self::new(Source::Standard { profile, region: region.to_owned() })
    }

    pub fn fixed(access_key: &str, secret: &str) -> Arc<Self> {
        Self::new(Source::Fixed(Credentials::new(access_key, secret, None, None)))
    }

    pub fn role(arn: &str, sts: Arc<Sts>, assumed_by: Arc<Self>) -> Arc<Self> {
        Self::new(Source::Role { arn: arn.to_owned(), sts, assumed_by })
    }

    fn new(source: Source) -> Arc<Self> {
        Arc::new(Self { source, held: Mutex::default(), last_load: Arc::default() })
    }

    /// Waits only when there are no live credentials; those that are due are renewed in the background.
    pub async fn current(self: &Arc<Self>) -> Result<Arc<Credentials>, S3Error> {
        let held = self.held.lock().clone();
        let Some((credentials, renew_at)) = held.filter(|(credentials, _)| !credentials.has_expired()) else {
            return self.reload().await;
        };
        if Instant::now() >= renew_at {
            self.renew_in_background();
        }
        Ok(credentials)
    }

    fn renew_in_background(self: &Arc<Self>) {
        if let Ok(mut last_load) = self.last_load.clone().try_lock_owned() {
            let provider = self.clone();
            tokio::spawn(async move { provider.load_unless_just_done(&mut last_load).await });
        }
    }

    pub async fn reload(&self) -> Result<Arc<Credentials>, S3Error> {
        self.load_unless_just_done(&mut *self.last_load.lock().await).await
    }

    async fn load_unless_just_done(&self, last_load: &mut Option<LastLoad>) -> Result<Arc<Credentials>, S3Error> {
        if let Some((at, result)) = last_load
            && at.elapsed() < LOAD_PAUSE
        {
            return result.clone();
        }
        let loaded = tokio::time::timeout(LOAD_TIMEOUT, self.load()).await;
        let result = loaded.unwrap_or(Err(LoadError::TimedOut)).map(Arc::new).map_err(|cause| {
            tracing::warn!(cause = cause.to_string(), "cannot load {}", self.describe());
            S3Error::unavailable(format!("Cannot load {}: {cause}", self.describe()))
        });
        if let Ok(credentials) = &result {
            let life = credentials.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
            *self.held.lock() =
                Some((credentials.clone(), Instant::now() + life.map_or(RELOAD_AFTER, |life| life / 2)));
        }
        *last_load = Some((Instant::now(), result.clone()));
        result
    }

    fn load(&self) -> futures_util::future::BoxFuture<'_, Result<Credentials, LoadError>> {
        Box::pin(async move {
            match &self.source {
                Source::Fixed(credentials) => Ok(credentials.clone()),
                Source::Standard { profile, region } => {
                    load_standard(profile.as_deref(), region, &Detour::default()).await
                }
                Source::Role { arn, sts, assumed_by } => {
                    let own = assumed_by.current().await.map_err(|error| LoadError::Failed(error.message.into()))?;
                    sts.assume_role(&own, arn).await.map_err(LoadError::Failed)
                }
            }
        })
    }

    fn describe(&self) -> String {
        match &self.source {
            Source::Fixed(_) | Source::Standard { profile: None, .. } => "the node's AWS credentials".to_owned(),
            Source::Standard { profile: Some(profile), .. } => format!("the credentials of profile {profile}"),
            Source::Role { arn, .. } => format!("credentials for the role {arn}"),
        }
    }
}

/// New each time, so that the profile files are read afresh.
fn sdk_settings() -> ProviderConfig {
    ProviderConfig::without_region().with_http_client(sdk_client())
}

fn sdk_client() -> SharedHttpClient {
    let ring = tls::Provider::Rustls(tls::rustls_provider::CryptoMode::Ring);
    aws_smithy_http_client::Builder::new().tls_provider(ring).build_https()
}

pub async fn load_standard(profile: Option<&str>, region: &str, detour: &Detour) -> Result<Credentials, LoadError> {
    let loading = tokio::time::timeout(LOAD_TIMEOUT, load_from_chain(profile, region, detour));
    loading.await.unwrap_or(Err(LoadError::TimedOut))
}

async fn load_from_chain(profile: Option<&str>, region: &str, detour: &Detour) -> Result<Credentials, LoadError> {
    let region_name = region;
    let region = aws_config::Region::new(region.to_owned());
    let settings = ProviderConfig::without_region()
        .with_http_client(detour.around(sdk_client()))
        .with_region(Some(region.clone()));
    let loaded = match profile {
        Some(profile) => {
            let provider = ProfileFileCredentialsProvider::builder().configure(&settings).profile_name(profile).build();
            provider.provide_credentials().await
        }
        None => {
            DefaultCredentialsChain::builder()
                .configure(settings)
                .region(region)
                .build()
                .await
                .provide_credentials()
                .await
        }
    };
    match loaded {
        Ok(keys) => {
            Ok(Credentials::new(keys.access_key_id(), keys.secret_access_key(), keys.session_token(), keys.expiry()))
        }
        Err(CredentialsError::CredentialsNotLoaded(_)) => Err(LoadError::NotFound),
        // MinIO's STS leaves the assumed role's ARN empty, and the SDK then throws good keys away.
        Err(error @ CredentialsError::Unhandled(_)) if profile.is_none() => {
            let loaded = Sts::web_identity_from_environment(region_name, detour).await;
            loaded.unwrap_or_else(|| Err(error.to_string())).map_err(LoadError::Failed)
        }
        // The causes behind it may quote a credentials file or a helper's output.
        Err(error) => Err(LoadError::Failed(error.to_string())),
    }
}

pub fn region_from_environment() -> Option<String> {
    let named = |variable| Some(std::env::var(variable).ok()?.parse::<Region>().ok()?.0);
    named("AWS_REGION").or_else(|| named("AWS_DEFAULT_REGION"))
}

/// From the variables, else the profile, else the instance's metadata.
pub async fn standard_region(profile: Option<&str>) -> Option<String> {
    let mut in_file = ProfileFileRegionProvider::builder().configure(&sdk_settings());
    if let Some(profile) = profile {
        in_file = in_file.profile_name(profile);
    }
    let chain = RegionProviderChain::first_try(region_from_environment().map(aws_config::Region::new))
        .or_else(in_file.build())
        .or_else(ImdsRegionProvider::builder().configure(&sdk_settings()).build());
    Some(chain.region().await?.as_ref().parse::<Region>().ok()?.0)
}
