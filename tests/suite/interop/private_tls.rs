//! TLS under a CA that a test has made.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio_rustls::TlsAcceptor;

pub fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// The certificates are PEM.
pub struct PrivateTls {
    pub acceptor: TlsAcceptor,
    pub ca: String,
    pub leaf: String,
}

impl PrivateTls {
    pub fn new(names: &[&str]) -> Self {
        let (ca, key) = (authority("site CA"), KeyPair::generate().unwrap());
        let names = Vec::from_iter(names.iter().map(ToString::to_string));
        let leaf = CertificateParams::new(names)
            .unwrap()
            .signed_by(&key, &ca)
            .unwrap();
        let tls = rustls::ServerConfig::builder_with_provider(kedge_sys::crypto::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key.into());
        Self {
            acceptor: Arc::new(tls.unwrap()).into(),
            ca: ca.pem(),
            leaf: leaf.pem(),
        }
    }
}
