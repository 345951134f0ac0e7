//! An origin's Security Token Service.

use bytes::Bytes;
use http::{Method, Response, header};

use crate::config::Endpoint;
use crate::origin::connections::Connection;
use crate::origin::detour::Detour;
use crate::origin::request::{OriginRequest, Payload, SigningScope};
use crate::origin::transport::Transport;
use crate::s3::{Credentials, Query, S3Error, Target, date, filtered, is_hop_by_hop, stream, xml};

const MAX_REPLY_BYTES: usize = 256 << 10;
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

pub struct Sts {
    transport: Transport,
    pub(super) endpoint: Endpoint,
    region: String,
    pub is_configured: bool,
}

impl Sts {
    pub(super) fn new(transport: Transport, endpoint: Endpoint, region: &str, is_configured: bool) -> Self {
        Self { transport, endpoint, region: region.to_owned(), is_configured }
    }

    /// Posts `parameters` as a form, signed if there are `credentials`.
    pub async fn call(
        &self,
        credentials: Option<&Credentials>,
        parameters: &Query,
    ) -> Result<Response<Bytes>, S3Error> {
        let outgoing = OriginRequest::new(Method::POST, &Target::default())
            .with_header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let payload = Payload::Bytes(parameters.canonical().into());
        let envelope = SigningScope {
            scheme: self.endpoint.scheme(),
            host: &self.endpoint.authority,
            path: "/",
            region: &self.region,
            service: "sts",
            credentials,
        };
        let head = envelope.seal(&outgoing, &payload.sha256())?;
        let exchange = async {
            let (mut head, body) =
                self.transport.exchange(head, &mut Some(payload), TIMEOUT, Connection::Any).await?.into_parts();
            head.headers = filtered(&head.headers, |name| !is_hop_by_hop(name));
            Ok(Response::from_parts(head, stream::collect(body, MAX_REPLY_BYTES).await?))
        };
        let late = |_| Err(S3Error::unavailable(format!("The STS at {} did not answer in time.", self.endpoint)));
        tokio::time::timeout(TIMEOUT, exchange).await.unwrap_or_else(late)
    }

    pub(super) async fn assume_role(&self, own: &Credentials, arn: &str) -> Result<Credentials, String> {
        self.assume(Some(own), &[("Action", "AssumeRole"), ("RoleArn", arn)]).await
    }

    /// The web identity that the standard variables name, at an STS that they name too.
    pub(super) async fn web_identity_from_environment(
        region: &str,
        detour: &Detour,
    ) -> Option<Result<Credentials, String>> {
        let variable = |name| std::env::var(name).ok();
        let endpoint: Endpoint =
            variable("AWS_ENDPOINT_URL_STS").or_else(|| variable("AWS_ENDPOINT_URL"))?.parse().ok()?;
        let endpoint = detour.instead_of(&endpoint).unwrap_or(endpoint);
        let (arn, token) =
            (variable("AWS_ROLE_ARN")?, std::fs::read_to_string(variable("AWS_WEB_IDENTITY_TOKEN_FILE")?).ok()?);
        let sts = Self::new(Transport::new(None, endpoint.tls).ok()?, endpoint, region, true);
        let fields = [("Action", "AssumeRoleWithWebIdentity"), ("RoleArn", &arn), ("WebIdentityToken", token.trim())];
        Some(sts.assume(None, &fields).await)
    }

    async fn assume(&self, own: Option<&Credentials>, fields: &[(&str, &str)]) -> Result<Credentials, String> {
        let mut parameters = Query::default();
        for (name, value) in fields.iter().chain(&[("Version", "2011-06-15"), ("RoleSessionName", "nearside")]) {
            parameters.push(name, *value);
        }
        let reply = self.call(own, &parameters).await.map_err(|error| error.message)?;
        credentials_in(reply.body()).ok_or_else(|| {
            format!("STS answered {} {}", reply.status().as_u16(), xml::text(reply.body(), "Code").unwrap_or_default())
        })
    }
}

/// The temporary keys in an STS reply.
pub fn credentials_in(document: &[u8]) -> Option<Credentials> {
    let field = |name| xml::text(document, name).map(|text| text.trim().to_owned());
    let expires = date::parse_iso(&field("Expiration")?)?;
    Some(Credentials::new(
        &field("AccessKeyId")?,
        &field("SecretAccessKey")?,
        Some(&field("SessionToken")?),
        Some(expires),
    ))
}
