//! Bundles, and the certificates that they sign.

use std::time::Duration;

use chrono::{TimeDelta, Utc};
use kedge_base::Time;
use kedge_base::yaml::{self, Node};
use kedge_machineconfig::{Bundle, Credentials, ServiceAccountKey};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use secrecy::ExposeSecret;

const HOUR: Duration = Duration::from_secs(3600);

fn is_accepted(credentials: &Credentials, at: Time) -> bool {
    let provider = kedge_sys::crypto::provider();
    let certificate = CertificateDer::from_pem_slice(credentials.certificate.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(credentials.key.expose_secret().as_bytes()).unwrap();
    rustls::sign::CertifiedKey::from_der(vec![certificate.clone()], key, &provider).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(credentials.ca.as_bytes()).unwrap())
        .unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider)
        .build()
        .unwrap();
    verifier
        .verify_client_cert(
            &certificate,
            &[],
            UnixTime::since_unix_epoch(Duration::from_secs(at.timestamp() as u64)),
        )
        .is_ok()
}

#[test]
fn r15_a_bundle_signs_short_lived_admins_for_ten_years() {
    let made = Utc::now();
    let bundle = Bundle::generate(made, ServiceAccountKey::P256);
    let now = made + TimeDelta::days(400);
    for (credentials, role) in [
        (bundle.talos_admin(now, HOUR), "os:admin"),
        (bundle.kubernetes_admin(now, HOUR), "system:masters"),
    ] {
        let credentials = credentials.unwrap();
        assert_eq!(
            [-60, -5, 59, 61]
                .map(|minutes| is_accepted(&credentials, now + TimeDelta::minutes(minutes))),
            [false, true, true, false]
        );
        let der = CertificateDer::from_pem_slice(credentials.certificate.as_bytes()).unwrap();
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).unwrap();
        assert_eq!(
            certificate.subject().to_string(),
            format!("O={role}, CN=kedge")
        );
        let usage = certificate.extended_key_usage().unwrap().unwrap().value;
        assert!(usage.client_auth && !usage.server_auth);
        assert!(!format!("{credentials:?}").contains("PRIVATE"));
    }
    let days_left = bundle
        .expiries()
        .into_iter()
        .map(|(_, expiry)| (expiry - made + TimeDelta::hours(1)).num_days());
    assert_eq!(days_left.collect::<Vec<_>>(), [3650; 4]);
    assert!(
        bundle
            .talos_admin(made + TimeDelta::days(3651), HOUR)
            .unwrap_err()
            .message
            .contains("expired on")
    );
    assert!(bundle.talos_admin(made, Duration::MAX).is_err());
    assert!(Bundle::placeholder().talos_admin(made, HOUR).is_err());
}

#[test]
fn a_bundle_reads_back_and_a_damaged_one_is_refused_by_field() {
    let [bundle, other] = [(); 2].map(|()| Bundle::generate(Utc::now(), ServiceAccountKey::P256));
    let read_back =
        Bundle::parse(&yaml::documents(&yaml::to_text(&[bundle.to_node()])).unwrap()[0]).unwrap();
    assert_eq!(read_back.fingerprint(), bundle.fingerprint());
    assert_ne!(other.fingerprint(), bundle.fingerprint());
    let refusal = |pointer: &str, value: serde_json::Value| {
        let mut json = bundle.to_node().expose_json();
        *json.pointer_mut(pointer).unwrap() = value;
        Bundle::parse(&Node::from(json)).unwrap_err().message
    };
    assert_eq!(
        refusal("/trustdinfo", "".into()),
        "`trustdinfo.token` is missing"
    );
    assert_eq!(
        refusal("/certs/etcd/key", "ENC[AES256_GCM]".into()),
        "`certs.etcd.key` is not base64 of PEM text"
    );
    let foreign = other.to_node().expose_json()["certs"]["os"]["key"].clone();
    assert_eq!(
        refusal("/certs/os/key", foreign),
        "`certs.os` cannot be used: its `key` does not belong to its `crt`"
    );
}
