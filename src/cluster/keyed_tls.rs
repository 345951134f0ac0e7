//! TLS 1.3 without certificates: every node derives one Ed25519 key from the cluster's secret, and each end of a
//! connection must show that it holds it (raw public keys, RFC 7250).

use std::sync::Arc;

use anyhow::Context;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::crypto::tls13::expand;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, CipherSuite, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use subtle::ConstantTimeEq;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::config::Secret;
use crate::net::connect::cryptography;

/// What comes before the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Clone)]
pub struct KeyedTls {
    pub connector: TlsConnector,
    pub acceptor: TlsAcceptor,
    pub name: ServerName<'static>,
}

impl KeyedTls {
    pub fn new(secret: &Secret) -> anyhow::Result<Self> {
        let (key, versions) = (Arc::new(Key::derive(secret)?), [&rustls::version::TLS13]);
        // It is as strong as the key, and faster than AES-256.
        let mut preferring = Arc::unwrap_or_clone(cryptography());
        preferring.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let mut client = rustls::ClientConfig::builder_with_provider(preferring.into())
            .with_protocol_versions(&versions)?
            .dangerous()
            .with_custom_certificate_verifier(key.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.pair.clone())));
        let mut server = rustls::ServerConfig::builder_with_provider(cryptography())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(key.clone())
            .with_cert_resolver(key.clone());
        // All nodes go by one name, so a ticket would mostly be shown to a node that did not issue it.
        (client.resumption, server.send_tls13_tickets) = (Resumption::disabled(), 0);
        let name = key.name.clone().try_into()?;
        Ok(Self { connector: Arc::new(client).into(), acceptor: Arc::new(server).into(), name })
    }
}

struct Key {
    pair: Arc<CertifiedKey>,
    /// Derived too. A stranger who connects without it is not shown the public key, against which to guess the secret.
    name: String,
    algorithms: WebPkiSupportedAlgorithms,
}

impl std::fmt::Debug for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Key")
    }
}

impl Key {
    fn derive(secret: &Secret) -> anyhow::Result<Self> {
        let provider = cryptography();
        let suite = provider.cipher_suites.iter().find(|suite| suite.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256);
        let hkdf = suite.and_then(|suite| suite.tls13()).context("rustls has no HKDF-SHA256")?.hkdf_provider;
        let expander = hkdf.extract_from_secret(Some(b"nearside peers"), secret.reveal().as_bytes());
        let (seed, name): ([u8; 32], [u8; 16]) = (expand(&*expander, &[b"key"]), expand(&*expander, &[b"name"]));
        let private = PrivateKeyDer::Pkcs8([PKCS8_PREFIX, &seed].concat().into());
        let private = provider.key_provider.load_private_key(private)?;
        let public = private.public_key().context("the key has no public half")?.to_vec();
        Ok(Self {
            pair: Arc::new(CertifiedKey::new(vec![public.into()], private)),
            name: format!("{}.invalid", hex::encode(name)),
            algorithms: provider.signature_verification_algorithms,
        })
    }

    fn check_is_own(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        if self.pair.cert[0] == *shown { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }

    fn check_signature(
        &self,
        message: &[u8],
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let public = self.pair.cert[0].as_ref().into();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &public, signed, &self.algorithms)
    }
}

impl ResolvesServerCert for Key {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        bool::from(hello.server_name()?.as_bytes().ct_eq(self.name.as_bytes())).then(|| self.pair.clone())
    }

    fn only_raw_public_keys(&self) -> bool {
        true
    }
}

/// The methods that both of rustls's verifiers have.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.check_signature(message, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Key {
    signature_checks!();

    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_is_own(shown).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Key {
    signature_checks!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check_is_own(shown).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(text: &str) -> Secret {
        Secret::new(text).unwrap()
    }

    /// Nodes of different releases must derive the same. The values come from OpenSSL.
    #[test]
    fn a_secret_keeps_its_key_and_name() {
        let key = Key::derive(&secret("the-secret-of-this-cluster")).unwrap();
        assert_eq!(
            hex::encode(&key.pair.cert[0]),
            "302a300506032b6570032100fe16a4812b48155ddfca9370ef11533de8a66067673e0d8d9b41254d541f1a21"
        );
        assert_eq!(key.name, "7cb39d9dce375427b32c9ea99d6cf5fe.invalid");
    }

    /// The name can be overheard, and so can the public key by whoever repeats the name.
    #[tokio::test]
    async fn each_end_must_hold_the_private_key() {
        let (own, other) = (secret("the-secret-of-this-cluster"), Key::derive(&secret("another-secret")).unwrap());
        let (tls, key) = (KeyedTls::new(&own).unwrap(), Arc::new(Key::derive(&own).unwrap()));
        let borrowed = Arc::new(CertifiedKey::new(key.pair.cert.clone(), other.pair.key.clone()));
        for (pair, is_member) in [(key.pair.clone(), true), (other.pair, false), (borrowed, false)] {
            let (mut client, mut server) = ((**tls.connector.config()).clone(), (**tls.acceptor.config()).clone());
            client.client_auth_cert_resolver = Arc::new(AlwaysResolvesClientRawPublicKeys::new(pair.clone()));
            server.cert_resolver = Arc::new(Key { pair, name: key.name.clone(), algorithms: key.algorithms });
            let (client, server) = (TlsConnector::from(Arc::new(client)), TlsAcceptor::from(Arc::new(server)));
            for (connector, acceptor) in [(&client, &tls.acceptor), (&tls.connector, &server)] {
                let (near, far) = tokio::io::duplex(1 << 16);
                let ends = tokio::try_join!(connector.connect(tls.name.clone(), near), acceptor.accept(far));
                assert_eq!(ends.is_ok(), is_member);
            }
        }
    }
}
