//! The stores behind the proxy, and signed requests to them.

pub mod address;
pub mod amazon;
pub mod budget;
pub mod class;
pub mod client;
pub mod connections;
pub mod credentials;
pub mod deadlines;
pub mod delegated;
pub mod detour;
pub mod hang_up;
pub mod latency;
pub mod limiter;
pub mod read;
pub mod request;
pub mod resend;
pub mod resume;
pub mod sdk;
pub mod send;
pub mod stall;
pub mod sts;
pub mod traffic;
pub mod transport;
pub mod tries;

use std::sync::Arc;

use anyhow::Context;
use http::StatusCode;

use crate::config::{self, Addressing, Config, Endpoint};
use crate::origin::sts::Sts;
use crate::origin::traffic::Traffic;
use crate::origin::transport::Transport;
use crate::s3::S3Error;

pub use class::TrafficClass;
pub use client::{ClientError, S3Client};
pub use credentials::{LoadError, Provider, Signer, load_standard, region_from_environment, standard_region};
pub use delegated::{DelegatedGet, ObjectName};
pub use detour::Detour;
pub use request::{OriginRequest, Payload, SigningScope, USER_AGENT, is_own_via};
pub use stall::StallWatch;
pub use traffic::is_trouble;
pub use transport::{SendError, SendErrorKind};
pub use tries::Tries;

const MAX_REGIONS_KEPT: u64 = 10_000;
/// CoreWeave's store and its accelerator, which take no path-style requests.
const VIRTUAL_ONLY: [&str; 2] = ["cwobject.com", "cwlota.com"];

pub struct Origin {
    pub endpoint: Endpoint,
    /// The node's own credentials here.
    pub node: Arc<Provider>,
    pub sts: Arc<Sts>,
    region: String,
    /// Whether a request names its bucket in the host.
    is_virtual: bool,
    amazon: Option<amazon::Host>,
    buckets: Vec<String>,
    traffic: Arc<Traffic>,
    /// The regions that buckets turned out to be in; any other bucket is taken to be in `region`.
    bucket_regions: moka::sync::Cache<String, String>,
}

impl Origin {
    pub async fn new(settings: &config::Origin) -> anyhow::Result<Self> {
        let amazon = settings.endpoint.as_ref().and_then(amazon::Host::of);
        let region = match (&settings.region, &settings.endpoint) {
            (Some(region), _) => Some(region.0.clone()),
            (None, Some(_)) => amazon.and_then(|host| host.region).or_else(credentials::region_from_environment),
            (None, None) => credentials::standard_region(settings.profile.as_deref()).await,
        };
        let region = region.unwrap_or_else(|| amazon::FIRST_REGION.to_owned());
        let endpoint = settings.endpoint.clone().unwrap_or_else(|| amazon::Host::default().s3(&region));
        let amazon = amazon::Host::of(&endpoint);
        let sts_endpoint = match (&settings.sts_endpoint, &amazon) {
            (Some(configured), _) => configured.clone(),
            (None, Some(host)) => host.sts(&region),
            (None, None) => endpoint.clone(),
        };
        let is_virtual = match (settings.addressing, &amazon) {
            (Addressing::Auto, Some(host)) => !host.is_private_link,
            (Addressing::Auto, None) => VIRTUAL_ONLY.contains(&endpoint.host_and_port().0),
            (chosen, _) => chosen == Addressing::Virtual,
        };
        let transport = Transport::new(settings.ca_file.as_deref(), endpoint.tls || sts_endpoint.tls)
            .with_context(|| format!("origin {endpoint}"))?;
        Ok(Self {
            node: match &settings.own_keys {
                Some((access_key, secret)) => Provider::fixed(access_key, secret.reveal()),
                None => Provider::standard(settings.profile.clone(), &region),
            },
            sts: Arc::new(Sts::new(transport.clone(), sts_endpoint, &region, settings.sts_endpoint.is_some())),
            traffic: Traffic::new(transport, &endpoint.to_string()),
            endpoint,
            region,
            is_virtual,
            amazon,
            buckets: settings.buckets.clone(),
            bucket_regions: moka::sync::Cache::new(MAX_REGIONS_KEPT),
        })
    }

    pub fn region_of(&self, bucket: &str) -> String {
        self.bucket_regions.get(bucket).unwrap_or_else(|| self.region.clone())
    }

    /// The host to ask, and whether it names the bucket.
    fn host_for(&self, bucket: &str, region: &str) -> (String, bool) {
        let moved = self.amazon.as_ref().and_then(|host| host.moved_to(region));
        let host = moved.unwrap_or_else(|| self.endpoint.authority.clone());
        // A dot in the name would not match the origin's wildcard certificate.
        let fits_a_host = (3..=63).contains(&bucket.len())
            && !bucket.starts_with('-')
            && !bucket.ends_with('-')
            && bucket.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        if self.is_virtual && fits_a_host { (format!("{bucket}.{host}"), true) } else { (host, false) }
    }
}

/// The largest object that the store is known to take: 48.8 TiB on Amazon S3, and else the 5 TiB of most others.
pub fn max_object_bytes(endpoint: &Endpoint) -> u64 {
    if is_amazon(endpoint) { u64::from(crate::s3::MAX_PARTS) * crate::s3::MAX_PART_BYTES } else { 5 << 40 }
}

pub fn is_amazon(endpoint: &Endpoint) -> bool {
    amazon::Host::of(endpoint).is_some()
}

pub struct Origins(Vec<Arc<Origin>>);

impl Origins {
    pub async fn new(config: &Config) -> anyhow::Result<Self> {
        let mut origins = Vec::new();
        for settings in &config.origins {
            origins.push(Arc::new(Origin::new(settings.get_ref()).await?));
        }
        Ok(Self(origins))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Origin>> {
        self.0.iter()
    }

    pub fn for_bucket(&self, bucket: &str) -> Result<&Arc<Origin>, S3Error> {
        if bucket.is_empty() {
            return Ok(self.main());
        }
        self.iter().find(|origin| origin.buckets.iter().any(|pattern| matches(pattern, bucket))).ok_or_else(|| {
            S3Error::new(
                StatusCode::NOT_FOUND,
                "NoSuchBucket",
                format!("No origin is configured for the bucket {bucket}."),
            )
        })
    }

    /// The origin for calls that name no bucket.
    pub fn main(&self) -> &Arc<Origin> {
        self.iter().find(|origin| origin.buckets.iter().any(|pattern| pattern == "*")).unwrap_or(&self.0[0])
    }

    /// The origin whose STS gives out temporary keys.
    pub fn for_sts(&self) -> &Arc<Origin> {
        self.iter().find(|origin| origin.sts.is_configured).unwrap_or_else(|| self.main())
    }
}

/// `*` in the pattern stands for any run of characters.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, others)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = others.rsplit_once('*').unwrap_or(("", others));
    let inner = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    inner.is_some_and(|inner| middle.split('*').try_fold(inner, |rest, part| Some(rest.split_once(part)?.1)).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_anything() {
        for (pattern, name) in [("*", "a"), ("lab-*", "lab-"), ("*-eu", "x-eu"), ("a*b*c", "aXbYbc"), ("abc", "abc")] {
            assert!(matches(pattern, name), "{pattern}");
        }
        for (pattern, name) in [("lab-*", "la"), ("ab*ba", "aba"), ("a*b*c", "ac"), ("abc", "abcd")] {
            assert!(!matches(pattern, name), "{pattern}");
        }
    }

    /// It connects to nothing.
    async fn origin(host: Option<&str>, region: Option<&str>) -> Origin {
        let endpoint = host.map(|host| format!("https://{host}").parse().unwrap());
        let region = region.map(|region| region.parse().unwrap());
        Origin::new(&config::Origin { endpoint, region, ..Default::default() }).await.unwrap()
    }

    const PRIVATE_LINK: &str = "bucket.vpce-1a2b-3c4d.s3.eu-west-1.vpce.amazonaws.com";

    #[tokio::test]
    async fn the_host_follows_the_bucket_and_its_region() {
        for (configured, bucket, region, expected) in [
            ("s3.dualstack.eu-west-1.amazonaws.com", "data", "eu-west-1", "data.s3.dualstack.eu-west-1.amazonaws.com"),
            ("s3.dualstack.eu-west-1.amazonaws.com", "a.b", "us-west-2", "s3.dualstack.us-west-2.amazonaws.com"),
            ("s3-fips.us-east-1.amazonaws.com", "data", "us-west-2", "data.s3-fips.us-west-2.amazonaws.com"),
            ("s3.amazonaws.com", "a.b", "eu-west-1", "s3.eu-west-1.amazonaws.com"),
            ("s3.amazonaws.com", "data", "af-south-1", "data.s3.af-south-1.amazonaws.com"),
            ("s3.amazonaws.com", "data", "us-east-1", "data.s3.amazonaws.com"),
            ("s3-eu-west-1.amazonaws.com", "data", "us-west-2", "data.s3.us-west-2.amazonaws.com"),
            ("s3-accelerate.amazonaws.com", "data", "us-west-2", "data.s3-accelerate.amazonaws.com"),
            ("s3.eusc-de-east-1.amazonaws.eu", "data", "eusc-de-east-1", "data.s3.eusc-de-east-1.amazonaws.eu"),
            (PRIVATE_LINK, "data", "us-west-2", PRIVATE_LINK),
            ("cwobject.com", "data", "us-east-1", "data.cwobject.com"),
            ("cwlota.com", "data", "us-east-1", "data.cwlota.com"),
            ("s3.example.com", "data", "us-west-2", "s3.example.com"),
            ("minio-1.eu-west-1.elb.amazonaws.com", "data", "us-west-2", "minio-1.eu-west-1.elb.amazonaws.com"),
        ] {
            // The bucket is in the node's own region, or turned out to be in another.
            for own in [region, "eu-north-1"] {
                let found = origin(Some(configured), Some(own)).await.host_for(bucket, region);
                assert_eq!(found, (expected.to_owned(), expected.starts_with("data.")), "{configured} in {own}");
            }
        }
    }

    #[tokio::test]
    async fn the_region_and_sts_follow_an_amazon_endpoint() {
        for (configured, region, sts) in [
            (PRIVATE_LINK, "eu-west-1", "sts.eu-west-1.amazonaws.com"),
            ("s3.dualstack.eu-west-1.amazonaws.com", "eu-west-1", "sts.eu-west-1.api.aws"),
            ("s3-fips.us-east-2.amazonaws.com", "us-east-2", "sts-fips.us-east-2.amazonaws.com"),
            ("s3-fips.dualstack.us-east-2.amazonaws.com", "us-east-2", "sts-fips.us-east-2.api.aws"),
            ("s3-fips-us-gov-west-1.amazonaws.com", "us-gov-west-1", "sts.us-gov-west-1.amazonaws.com"),
            ("s3.cn-north-1.amazonaws.com.cn", "cn-north-1", "sts.cn-north-1.amazonaws.com.cn"),
        ] {
            let origin = origin(Some(configured), None).await;
            assert_eq!((origin.region.as_str(), origin.sts.endpoint.authority.as_str()), (region, sts));
        }
        let sovereign = origin(None, Some("eusc-de-east-1")).await;
        assert_eq!(sovereign.endpoint.authority, "s3.eusc-de-east-1.amazonaws.eu");
        assert_eq!(sovereign.sts.endpoint.authority, "sts.eusc-de-east-1.amazonaws.eu");
    }
}
