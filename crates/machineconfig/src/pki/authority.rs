//! Certificate authorities, in the PEM forms that Talos writes.

use std::time::Duration;

use chrono::TimeDelta;
use p256::pkcs8::{DecodePrivateKey, EncodePrivateKey};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PKCS_ED25519, SerialNumber,
};
use rsa::pkcs1::{DecodeRsaPrivateKey, EncodeRsaPrivateKey};
use time::OffsetDateTime;
use zeroize::Zeroizing;

use super::Credentials;
use kedge_base::Time;

const AUTHORITY_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// A node's clock may be behind ours.
const CLOCK_SKEW: TimeDelta = TimeDelta::minutes(10);
/// What precedes an Ed25519 seed in PKCS#8 version 1, the only one that Talos reads. ring writes
/// version 2.
const ED25519_PREFIX: [u8; 16] = [
    0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20,
];
const INFALLIBLE: &str = "a fresh key signs and encodes";

pub type Pem = Zeroizing<String>;

#[derive(Clone, Copy)]
pub enum Algorithm {
    Ed25519,
    P256,
    Rsa4096,
}

fn to_pem(label: &str, der: &[u8]) -> Pem {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Zeroizing::new(pem::encode_config(&pem::Pem::new(label, der), config))
}

pub fn generate_key(algorithm: Algorithm) -> Pem {
    match algorithm {
        Algorithm::Ed25519 => {
            let seed = Zeroizing::new(rand::random::<[u8; 32]>());
            to_pem(
                "ED25519 PRIVATE KEY",
                &Zeroizing::new([&ED25519_PREFIX[..], &seed[..]].concat()),
            )
        }
        Algorithm::P256 => {
            let pair = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).expect(INFALLIBLE);
            let key = p256::SecretKey::from_pkcs8_der(pair.serialized_der()).expect(INFALLIBLE);
            to_pem(
                "EC PRIVATE KEY",
                &with_named_curve(&key.to_sec1_der().expect(INFALLIBLE)),
            )
        }
        Algorithm::Rsa4096 => {
            let key = rsa::PrivateKey::new(&mut rand::rng(), 4096).expect(INFALLIBLE);
            to_pem(
                "RSA PRIVATE KEY",
                key.to_pkcs1_der().expect(INFALLIBLE).as_bytes(),
            )
        }
    }
}

/// Go reads a SEC1 key only if it names its curve.
fn with_named_curve(sec1: &[u8]) -> Zeroizing<Vec<u8>> {
    const CURVE: [u8; 12] = [0xa0, 0x0a, 6, 8, 0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7];
    // After the sequence's header: the version and the scalar, and at the end the public point.
    let private = &sec1[2..39];
    let public = &sec1[sec1.len() - 70..];
    Zeroizing::new([&[0x30, 0x77], private, &CURVE, public].concat())
}

fn read_key(pem: &str) -> Option<KeyPair> {
    let block = pem::parse(pem).ok()?;
    let pkcs8 = match block.tag() {
        "EC PRIVATE KEY" => p256::SecretKey::from_sec1_der(block.contents())
            .ok()?
            .to_pkcs8_der()
            .ok()?
            .to_bytes(),
        "RSA PRIVATE KEY" => rsa::PrivateKey::from_pkcs1_der(block.contents())
            .ok()?
            .to_pkcs8_der()
            .ok()?
            .to_bytes(),
        _ => Zeroizing::new(block.into_contents()),
    };
    KeyPair::try_from(pkcs8.as_slice()).ok()
}

fn parameters(
    subject: &[(DnType, &str)],
    now: Time,
    lifetime: Duration,
) -> Option<CertificateParams> {
    let moment = |time: Time| OffsetDateTime::from_unix_timestamp(time.timestamp()).ok();
    let mut parameters = CertificateParams::default();
    parameters.not_before = moment(now.checked_sub_signed(CLOCK_SKEW)?)?;
    parameters.not_after = moment(now.checked_add_signed(TimeDelta::from_std(lifetime).ok()?)?)?;
    parameters.serial_number = Some(SerialNumber::from_slice(
        &(rand::random::<u128>() >> 1).to_be_bytes(),
    ));
    parameters.distinguished_name = DistinguishedName::new();
    for (part, value) in subject {
        parameters.distinguished_name.push(part.clone(), *value);
    }
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    Some(parameters)
}

pub struct Authority {
    pub certificate: Pem,
    pub key: Pem,
}

impl Authority {
    pub fn generate(organisation: Option<&str>, algorithm: Algorithm, now: Time) -> Self {
        let key = generate_key(algorithm);
        let subject = Vec::from_iter(organisation.map(|name| (DnType::OrganizationName, name)));
        let mut parameters =
            parameters(&subject, now, AUTHORITY_LIFETIME).expect("it is before the year 9989");
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.key_usages.push(KeyUsagePurpose::KeyCertSign);
        parameters
            .extended_key_usages
            .insert(0, ExtendedKeyUsagePurpose::ServerAuth);
        let certificate = parameters
            .self_signed(&read_key(&key).expect(INFALLIBLE))
            .expect(INFALLIBLE);
        Self {
            certificate: to_pem("CERTIFICATE", certificate.der()),
            key,
        }
    }

    /// When the certificate expires, and its public key.
    fn read_certificate(&self) -> Option<(Time, Vec<u8>)> {
        let block = pem::parse(self.certificate.as_bytes()).ok()?;
        let (_, certificate) = x509_parser::parse_x509_certificate(block.contents()).ok()?;
        let expiry = Time::from_timestamp(certificate.validity().not_after.timestamp(), 0)?;
        Some((
            expiry,
            certificate.public_key().subject_public_key.data.to_vec(),
        ))
    }

    pub fn expiry(&self) -> Option<Time> {
        self.read_certificate().map(|(expiry, _)| expiry)
    }

    pub fn fault(&self) -> Option<&'static str> {
        match (self.read_certificate(), read_key(&self.key)) {
            (None, _) => Some("its `crt` is not a certificate"),
            (_, None) => Some("its `key` is not an Ed25519, P-256 or RSA private key"),
            (Some((_, public)), Some(key)) => {
                (public != key.public_key_raw()).then_some("its `key` does not belong to its `crt`")
            }
        }
    }

    /// A client certificate with a fresh key. Both Talos and Kubernetes read the role from the
    /// organisation.
    pub fn issue(
        &self,
        role: Option<&str>,
        name: &str,
        now: Time,
        lifetime: Duration,
    ) -> Option<Credentials> {
        let signer = read_key(&self.key)?;
        let algorithm = if signer.algorithm() == &PKCS_ED25519 {
            Algorithm::Ed25519
        } else {
            Algorithm::P256
        };
        let key = read_key(&generate_key(algorithm))?;
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, signer).ok()?;
        let role = role.map(|role| (DnType::OrganizationName, role));
        let subject = Vec::from_iter(role.into_iter().chain([(DnType::CommonName, name)]));
        let mut parameters = parameters(&subject, now, lifetime)?;
        parameters.use_authority_key_identifier_extension = true;
        let certificate = parameters.signed_by(&key, &issuer).ok()?;
        Some(Credentials {
            ca: self.certificate.to_string(),
            certificate: to_pem("CERTIFICATE", certificate.der()).to_string(),
            key: to_pem("PRIVATE KEY", key.serialized_der()).as_str().into(),
        })
    }
}
