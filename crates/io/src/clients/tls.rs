//! Client TLS settings.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, OtherError, RootCertStore,
    SignatureScheme,
};
use secrecy::ExposeSecret;
use sha2::{Digest, Sha256};

use super::{Fault, Tls};
use kedge_model::Trust;

pub fn client_config(tls: &Tls) -> Result<ClientConfig, Box<dyn std::error::Error>> {
    let provider = kedge_sys::crypto::provider();
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let roots = |certificates: Vec<CertificateDer<'static>>| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        roots
    };
    let pinned = |digests| Arc::new(Pinned { digests, provider });
    let builder = match &tls.trust {
        Trust::SystemRoots => {
            builder.with_root_certificates(roots(rustls_native_certs::load_native_certs().certs))
        }
        Trust::Authority(pem) => builder.with_root_certificates(roots(certificates(pem)?)),
        Trust::Fingerprints(digests) => builder
            .dangerous()
            .with_custom_certificate_verifier(pinned(Some(digests.clone()))),
        Trust::Anyone => builder
            .dangerous()
            .with_custom_certificate_verifier(pinned(None)),
    };
    let Some(identity) = &tls.identity else {
        return Ok(builder.with_no_client_auth());
    };
    let key = PrivateKeyDer::from_pem_slice(identity.key.expose_secret().as_bytes())?;
    Ok(builder.with_client_auth_cert(certificates(&identity.certificate)?, key)?)
}

/// The reason that `Pinned` gave for refusing a certificate.
pub(super) fn fault_in(error: &CertificateError) -> Option<Fault> {
    match error {
        CertificateError::Other(OtherError(cause)) => cause.downcast_ref().cloned(),
        _ => None,
    }
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, rustls::pki_types::pem::Error> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).collect()
}

/// Accepts the certificates with these digests, or without a list any certificate whose key the
/// server holds.
#[derive(Debug)]
struct Pinned {
    digests: Option<Vec<[u8; 32]>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let digest: [u8; 32] = Sha256::digest(certificate).into();
        match &self.digests {
            Some(digests) if !digests.contains(&digest) => {
                // As Proxmox shows it.
                let fingerprint = digest.map(|byte| format!("{byte:02X}")).join(":");
                let fault = Arc::new(Fault::UnlistedCertificate(fingerprint));
                Err(CertificateError::Other(OtherError(fault)).into())
            }
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}
