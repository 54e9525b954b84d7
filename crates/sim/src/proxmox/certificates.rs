//! The cluster's own CA, and a certificate from it for each host.

use std::error::Error;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sha2::{Digest, Sha256};

use crate::Settings;
use kedge_sys::crypto::provider_with_x25519_only;

pub struct Certificates {
    pub authority: Arc<str>,
    /// In the order of the hosts' addresses.
    pub hosts: Vec<HostCertificate>,
}

pub struct HostCertificate {
    pub fingerprint: String,
    pub config: Arc<ServerConfig>,
}

impl Certificates {
    pub fn mint(settings: &Settings) -> Result<Self, Box<dyn Error>> {
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, "Proxmox Virtual Environment");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate()?;
        let authority = params.self_signed(&key)?.pem().into();
        let issuer = Issuer::new(params, key);
        let hosts = settings.host_addresses().map(|(name, address)| {
            let mut params = CertificateParams::new([
                address.ip().to_string(),
                name.clone(),
                "localhost".to_owned(),
            ])?;
            params.distinguished_name.push(DnType::CommonName, name);
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            let certificate = params.signed_by(&key, &issuer)?.der().clone();
            let pairs: Vec<_> = Sha256::digest(&certificate)
                .iter()
                .map(|byte| format!("{byte:02X}"))
                .collect();
            // Like pveproxy, it sends no chain and offers no HTTP/2.
            let config = ServerConfig::builder_with_provider(provider_with_x25519_only())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(
                    vec![certificate],
                    PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
                )?;
            Ok(HostCertificate {
                fingerprint: pairs.join(":"),
                config: Arc::new(config),
            })
        });
        Ok(Self {
            authority,
            hosts: hosts.collect::<Result<_, Box<dyn Error>>>()?,
        })
    }
}
