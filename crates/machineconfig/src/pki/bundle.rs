//! The secrets bundle, as `talosctl gen secrets` writes it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::Credentials;
use super::authority::{Algorithm, Authority, Pem, generate_key};
use crate::document;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_base::yaml::Node;

const SECRETBOX: &str = "secrets.secretboxencryptionsecret";
/// Clusters made before Talos 1.3 have this key in place of the secretbox one.
const AESCBC: &str = "secrets.aescbcencryptionsecret";
const SERVICE_ACCOUNT: &str = "certs.k8sserviceaccount.key";
const TOKENS: [&str; 2] = ["secrets.bootstraptoken", "trustdinfo.token"];
const FIELDS: [&str; 15] = [
    "cluster.id",
    "cluster.secret",
    TOKENS[0],
    AESCBC,
    SECRETBOX,
    TOKENS[1],
    "certs.etcd.crt",
    "certs.etcd.key",
    "certs.k8s.crt",
    "certs.k8s.key",
    "certs.k8saggregator.crt",
    "certs.k8saggregator.key",
    SERVICE_ACCOUNT,
    "certs.os.crt",
    "certs.os.key",
];

/// Each authority's key under `certs`, its name, its subject's organisation and its algorithm.
const AUTHORITIES: [(&str, &str, Option<&str>, Algorithm); 4] = [
    ("os", "Talos CA", Some("talos"), Algorithm::Ed25519),
    ("k8s", "Kubernetes CA", Some("kubernetes"), Algorithm::P256),
    ("etcd", "etcd CA", Some("etcd"), Algorithm::P256),
    ("k8saggregator", "aggregator CA", None, Algorithm::P256),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServiceAccountKey {
    /// What talosctl makes. It takes seconds.
    Rsa4096,
    P256,
}

/// Cheap to clone.
#[derive(Clone, PartialEq)]
pub struct Bundle(Arc<Node>);

impl Bundle {
    pub fn parse(node: &Node) -> Result<Self, Problem> {
        let text = |field: &str| document::text_at(node, &document::split(field).1);
        let wrong = |field: &str, what: &str| {
            Problem::new(format!("`{field}` {what}"))
                .at_line(node.line_of(&document::split(field).1))
                .hint(
                    "the file must be a bundle from `kedge secret talos` or `talosctl gen secrets`",
                )
        };
        let bundle = Self::from_fn(|field| text(field).map(|text| Zeroizing::new(text.to_owned())));
        for field in FIELDS {
            let is_optional = field == AESCBC || (field == SECRETBOX && text(AESCBC).is_some());
            if text(field).is_none() && !is_optional {
                return Err(wrong(field, "is missing"));
            }
            if field.starts_with("certs.")
                && bundle
                    .pem(field)
                    .is_none_or(|text| pem::parse(text.as_bytes()).is_err())
            {
                return Err(wrong(field, "is not base64 of PEM text"));
            }
        }
        for (key, ..) in AUTHORITIES {
            if let Some(fault) = bundle.authority(key).fault() {
                return Err(wrong(
                    &format!("certs.{key}"),
                    &format!("cannot be used: {fault}"),
                ));
            }
        }
        Ok(bundle)
    }

    pub(super) fn from_fn(mut value_of: impl FnMut(&str) -> Option<Zeroizing<String>>) -> Self {
        let mut node = Node::null();
        for field in FIELDS {
            if let Some(value) = value_of(field) {
                document::set(
                    &mut node,
                    &document::split(field).1,
                    Node::string(value.as_str()),
                );
            }
        }
        Self(Arc::new(node))
    }

    pub fn generate(now: Time, service_account: ServiceAccountKey) -> Self {
        let authorities = AUTHORITIES.map(|(key, _, organisation, algorithm)| {
            (key, Authority::generate(organisation, algorithm, now))
        });
        let base64 = |bytes: &[u8]| Some(Zeroizing::new(BASE64_STANDARD.encode(bytes)));
        Self::from_fn(|field| {
            let authority = authorities
                .iter()
                .find(|(key, _)| field.split('.').nth(1) == Some(key));
            match (field, authority, service_account) {
                (AESCBC, ..) => None,
                (SERVICE_ACCOUNT, _, ServiceAccountKey::Rsa4096) => {
                    base64(generate_key(Algorithm::Rsa4096).as_bytes())
                }
                (SERVICE_ACCOUNT, _, ServiceAccountKey::P256) => {
                    base64(generate_key(Algorithm::P256).as_bytes())
                }
                (_, Some((_, authority)), _) if field.ends_with(".crt") => {
                    base64(authority.certificate.as_bytes())
                }
                (_, Some((_, authority)), _) => base64(authority.key.as_bytes()),
                _ if TOKENS.contains(&field) => Some(token()),
                _ => base64(&rand::random::<[u8; 32]>()),
            }
        })
    }

    /// Stands in for a bundle that cannot be decrypted. It renders, and signs nothing.
    pub fn placeholder() -> Self {
        Self::from_fn(|field| {
            (field != AESCBC)
                .then(|| Zeroizing::new(BASE64_STANDARD.encode(format!("placeholder for {field}"))))
        })
    }

    /// Whether a field may be in Git as plain text.
    pub fn is_public(field: &str) -> bool {
        field == "cluster.id" || (field.starts_with("certs.") && field.ends_with(".crt"))
    }

    pub fn to_node(&self) -> Node {
        Node::clone(&self.0)
    }

    pub(crate) fn value(&self, field: &str) -> Option<&str> {
        document::text_at(&self.0, &document::split(field).1)
    }

    pub(crate) fn pem(&self, field: &str) -> Option<Pem> {
        let joined = Zeroizing::new(self.value(field)?.replace(['\r', '\n'], ""));
        String::from_utf8(BASE64_STANDARD.decode(&joined).ok()?)
            .ok()
            .map(Zeroizing::new)
    }

    fn authority(&self, key: &str) -> Authority {
        let pem = |part| self.pem(&format!("certs.{key}.{part}")).unwrap_or_default();
        Authority {
            certificate: pem("crt"),
            key: pem("key"),
        }
    }

    pub fn talos_admin(&self, now: Time, lifetime: Duration) -> Result<Credentials, Problem> {
        self.talos_role("os:admin", now, lifetime)
    }

    pub fn talos_role(
        &self,
        role: &str,
        now: Time,
        lifetime: Duration,
    ) -> Result<Credentials, Problem> {
        self.issue("os", ("kedge", Some(role)), now, lifetime)
    }

    pub fn kubernetes_admin(&self, now: Time, lifetime: Duration) -> Result<Credentials, Problem> {
        self.kubernetes_user("kedge", Some("system:masters"), now, lifetime)
    }

    pub fn kubernetes_user(
        &self,
        user: &str,
        group: Option<&str>,
        now: Time,
        lifetime: Duration,
    ) -> Result<Credentials, Problem> {
        self.issue("k8s", (user, group), now, lifetime)
    }

    /// As PEM.
    pub fn kubernetes_ca(&self) -> String {
        self.authority("k8s").certificate.to_string()
    }

    fn issue(
        &self,
        key: &str,
        (name, role): (&str, Option<&str>),
        now: Time,
        lifetime: Duration,
    ) -> Result<Credentials, Problem> {
        let authority = self.authority(key);
        if let Some(expiry) = authority.expiry().filter(|expiry| *expiry < now) {
            let problem = Problem::new(format!(
                "the CA `certs.{key}` expired on {}",
                expiry.date_naive()
            ));
            return Err(problem
                .hint("check this machine's clock; if it is right, the CA has to be replaced"));
        }
        let failure = || {
            Problem::new(format!(
                "the CA `certs.{key}` cannot sign a certificate of this lifetime"
            ))
        };
        authority
            .issue(role, name, now, lifetime)
            .ok_or_else(failure)
    }

    pub fn expiries(&self) -> Vec<(&'static str, Time)> {
        AUTHORITIES
            .iter()
            .filter_map(|(key, name, ..)| Some((*name, self.authority(key).expiry()?)))
            .collect()
    }

    /// Sixteen hex digits that change with any of the secrets and reveal none.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        for field in FIELDS {
            hash.update(self.value(field).unwrap_or_default());
            hash.update([0]);
        }
        hex::encode(&hash.finalize()[..8])
    }

    /// A digest against which nobody without the bundle can try guesses of a password.
    pub fn salted_digest<'a>(&'a self, parts: impl IntoIterator<Item = &'a str>) -> String {
        kedge_base::digest(self.value("cluster.secret").into_iter().chain(parts))
    }
}

fn token() -> Zeroizing<String> {
    let character = |index| {
        if index == 6 {
            Some('.')
        } else {
            char::from_digit(rand::random_range(0..36), 36)
        }
    };
    Zeroizing::new((0..23).filter_map(character).collect())
}

impl fmt::Debug for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bundle({})", self.fingerprint())
    }
}
