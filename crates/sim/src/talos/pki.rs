//! A cluster's certificate authorities, as its nodes use them.

use kedge_sys::crypto::{provider, provider_with_x25519_only};
use std::collections::HashMap;
use std::error::Error;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use p256::pkcs8::EncodePrivateKey;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, KeyUsagePurpose};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, UnixTime};
use rustls::server::{ClientCertVerifierBuilder, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use time::OffsetDateTime;
use zeroize::Zeroizing;

use kedge_base::Time;

type Failure = Box<dyn Error + Send + Sync>;

pub struct Authority {
    pub pem: Arc<str>,
    key: Option<Zeroizing<String>>,
    verified: Mutex<HashMap<String, Client>>,
}

#[derive(Clone)]
pub struct Client {
    pub name: Arc<str>,
    pub organisations: Arc<[String]>,
    pub only_client_auth: bool,
    /// In seconds since 1970.
    valid: std::ops::RangeInclusive<i64>,
}

/// How a listener shakes hands: the CA that signs its certificate, and the node's host name.
#[derive(Clone)]
pub enum Tls {
    Maintenance,
    Talos(Arc<Authority>, Arc<str>),
    Kubernetes(Arc<Authority>, Arc<str>),
}

impl Authority {
    pub fn new(certificate: String, key: Option<String>) -> Self {
        Self {
            pem: certificate.into(),
            key: key.map(Zeroizing::new),
            verified: Mutex::default(),
        }
    }

    pub fn can_sign(&self) -> bool {
        self.key.is_some()
    }

    /// Checks a client's certificate. The error is the TLS alert that Go would send.
    pub fn verify(&self, certificate: &str, now: Time) -> Result<Client, &'static str> {
        let mut verified = self.verified.lock().unwrap_or_else(PoisonError::into_inner);
        let client = match verified.get(certificate) {
            Some(client) => client.clone(),
            None => {
                let client = self
                    .check_signature(certificate)
                    .map_err(|_| "unknown certificate authority")?;
                if verified.len() >= 1024 {
                    verified.clear();
                }
                verified.insert(certificate.to_owned(), client.clone());
                client
            }
        };
        if client.valid.contains(&now.timestamp()) {
            Ok(client)
        } else {
            Err("expired certificate")
        }
    }

    fn check_signature(&self, certificate: &str) -> Result<Client, Failure> {
        let leaf_der = der(certificate)?;
        let ca_der = der(&self.pem)?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&leaf_der)?;
        let (_, ca) = x509_parser::parse_x509_certificate(&ca_der)?;
        let from = parsed.validity().not_before.timestamp();
        let when_new = UnixTime::since_unix_epoch(Duration::from_secs(from.try_into()?));
        self.verifier()?
            .build()?
            .verify_client_cert(&leaf_der, &[], when_new)?;
        let only_client_auth = parsed.extended_key_usage()?.is_some_and(|usage| {
            let usage = usage.value;
            let others = [
                usage.any,
                usage.server_auth,
                usage.code_signing,
                usage.email_protection,
                usage.ocsp_signing,
            ];
            usage.client_auth
                && !usage.time_stamping
                && !others.contains(&true)
                && usage.other.is_empty()
        });
        let organisations = parsed
            .subject()
            .iter_organization()
            .filter_map(|name| name.as_str().ok());
        let mut names = parsed.subject().iter_common_name();
        Ok(Client {
            name: names
                .find_map(|name| name.as_str().ok())
                .unwrap_or_default()
                .into(),
            organisations: organisations.map(str::to_owned).collect(),
            only_client_auth,
            valid: from..=parsed
                .validity()
                .not_after
                .min(ca.validity().not_after)
                .timestamp(),
        })
    }

    fn verifier(&self) -> Result<ClientCertVerifierBuilder, Failure> {
        let mut roots = RootCertStore::empty();
        roots.add(der(&self.pem)?)?;
        Ok(WebPkiClientVerifier::builder_with_provider(
            Arc::new(roots),
            provider(),
        ))
    }

    fn issuer(&self) -> Result<Issuer<'static, KeyPair>, Failure> {
        let key = pem::parse(self.key.as_deref().ok_or("the CA has no key")?)?;
        let key = if key.tag() == "EC PRIVATE KEY" {
            KeyPair::try_from(
                p256::SecretKey::from_sec1_der(key.contents())?
                    .to_pkcs8_der()?
                    .as_bytes(),
            )?
        } else {
            KeyPair::try_from(key.contents())?
        };
        Ok(Issuer::from_ca_cert_pem(&self.pem, key)?)
    }

    /// A Kubernetes administrator's certificate and key, as PEM.
    pub fn mint_admin(&self, now: Time) -> Result<(String, String), Failure> {
        let mut params = params(
            "admin",
            Vec::new(),
            ExtendedKeyUsagePurpose::ClientAuth,
            now,
        )?;
        params
            .distinguished_name
            .push(DnType::OrganizationName, "system:masters");
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let sec1 = <p256::SecretKey as p256::pkcs8::DecodePrivateKey>::from_pkcs8_der(
            key.serialized_der(),
        )?;
        Ok((
            params.signed_by(&key, &self.issuer()?)?.pem(),
            sec1.to_sec1_pem(Default::default())?.to_string(),
        ))
    }
}

impl Tls {
    pub fn server_config(&self, address: Ipv4Addr) -> Result<ServerConfig, Failure> {
        let builder = ServerConfig::builder_with_provider(provider_with_x25519_only())
            .with_safe_default_protocol_versions()?;
        let key = match self {
            Self::Kubernetes(..) => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
            _ => KeyPair::generate_for(&rcgen::PKCS_ED25519)?,
        };
        // Real sockets are checked against the real time.
        let server = |name: &str| {
            params(
                name,
                vec![address.to_string(), name.to_owned()],
                ExtendedKeyUsagePurpose::ServerAuth,
                Utc::now(),
            )
        };
        let (builder, certificate) = match self {
            Self::Maintenance => (
                builder.with_no_client_auth(),
                server("maintenance-service.talos.dev")?.self_signed(&key)?,
            ),
            Self::Talos(ca, name) | Self::Kubernetes(ca, name) => {
                let verifier = ca.verifier()?;
                let verifier = if matches!(self, Self::Talos(..)) {
                    verifier
                } else {
                    verifier.allow_unauthenticated()
                };
                (
                    builder.with_client_cert_verifier(verifier.build()?),
                    server(name)?.signed_by(&key, &ca.issuer()?)?,
                )
            }
        };
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let mut config = builder.with_single_cert(vec![certificate.der().clone()], key.into())?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        if matches!(self, Self::Kubernetes(..)) {
            config.alpn_protocols.push(b"http/1.1".to_vec());
        }
        Ok(config)
    }
}

fn der(certificate: &str) -> Result<CertificateDer<'static>, Failure> {
    Ok(pem::parse(certificate)?.into_contents().into())
}

fn params(
    common_name: &str,
    names: Vec<String>,
    usage: ExtendedKeyUsagePurpose,
    now: Time,
) -> Result<CertificateParams, Failure> {
    let mut params = CertificateParams::new(names)?;
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![usage];
    params.not_before = OffsetDateTime::from_unix_timestamp(now.timestamp() - 10)?;
    params.not_after =
        OffsetDateTime::from_unix_timestamp((now + TimeDelta::days(365)).timestamp())?;
    Ok(params)
}
