//! Where an origin takes the requests for one target.

use http::Request;

use crate::origin::credentials::Signer;
use crate::origin::request::{OriginRequest, SigningScope};
use crate::s3::S3Error;

#[derive(Clone)]
pub struct Address {
    pub scheme: &'static str,
    pub host: String,
    /// Percent-encoded.
    pub path: String,
    pub region: String,
}

impl Address {
    pub async fn sign(
        &self,
        signer: &Signer,
        outgoing: &OriginRequest,
        payload_hash: &str,
    ) -> Result<Request<()>, S3Error> {
        let (Self { scheme, host, path, region }, credentials) = (self, signer.credentials().await?);
        let scope = SigningScope { scheme, host, path, region, service: "s3", credentials: credentials.as_deref() };
        scope.seal(outgoing, payload_hash)
    }
}
