//! A cluster's bundle, from the other places that hold all of it.

use base64::prelude::{BASE64_STANDARD, Engine};
use zeroize::Zeroizing;

use super::Bundle;
use crate::{Config, document};
use kedge_base::problem::Problem;
use kedge_base::yaml::Node;

/// Each field of a bundle; its place in OpenTofu's `machine_secrets`; and in a config, before and
/// from contract 1.14.
const PLACES: &str = "
cluster.id cluster.id cluster.id DiscoveryIdentityConfig.clusterID
cluster.secret cluster.secret cluster.secret DiscoveryIdentityConfig.clusterSecret
secrets.bootstraptoken secrets.bootstrap_token cluster.token
secrets.aescbcencryptionsecret secrets.aescbc_encryption_secret cluster.aescbcEncryptionSecret \
    KubeEtcdEncryptionConfig.config.resources.providers.aescbc.keys.secret
secrets.secretboxencryptionsecret secrets.secretbox_encryption_secret cluster.secretboxEncryptionSecret \
    KubeEtcdEncryptionConfig.config.resources.providers.secretbox.keys.secret
trustdinfo.token trustdinfo.token machine.token
certs.etcd.crt certs.etcd.cert cluster.etcd.ca.crt
certs.etcd.key certs.etcd.key cluster.etcd.ca.key
certs.k8s.crt certs.k8s.cert cluster.ca.crt KubeAPIServerCAConfig.issuingCA.cert
certs.k8s.key certs.k8s.key cluster.ca.key KubeAPIServerCAConfig.issuingCA.key
certs.k8saggregator.crt certs.k8s_aggregator.cert cluster.aggregatorCA.crt KubeAggregatorCAConfig.issuingCA.cert
certs.k8saggregator.key certs.k8s_aggregator.key cluster.aggregatorCA.key KubeAggregatorCAConfig.issuingCA.key
certs.k8sserviceaccount.key certs.k8s_serviceaccount.key cluster.serviceAccount.key \
    KubeServiceAccountConfig.issuer.privateKey
certs.os.crt certs.os.cert machine.ca.crt
certs.os.key certs.os.key machine.ca.key";

fn places(field: &str) -> impl Iterator<Item = &'static str> {
    let row = PLACES
        .lines()
        .find(|row| row.split(' ').next() == Some(field));
    row.unwrap_or_default().split(' ').skip(1)
}

impl Bundle {
    pub fn of_control_plane(config: &Config) -> Result<Self, Problem> {
        Self::from_fields(|field| {
            places(field)
                .skip(1)
                .map(document::split)
                .find_map(|(kind, path)| {
                    document::reach(document::find(config.documents(), kind)?, &path)?
                        .as_text()
                        .filter(|it| !it.is_empty())
                })
        })
    }

    /// Every bundle in a file: its own, or those of an OpenTofu or Terraform state.
    pub fn all_in(file: &Node) -> Result<Vec<Self>, Problem> {
        if file.get("encrypted_data").is_some() {
            return Err(Problem::new("is an encrypted state")
                .hint("leave out --secrets: a control plane has them all"));
        }
        let Some(resources) = file.get("resources").and_then(Node::as_list) else {
            return Ok(vec![Self::parse(file)?]);
        };
        let resources = resources
            .iter()
            .filter(|it| document::text_at(it, &["type"]) == Some("talos_machine_secrets"));
        let instances = resources.flat_map(|resource| document::items_at(resource, &["instances"]));
        let secrets =
            instances.filter_map(|instance| instance.at(&["attributes", "machine_secrets"]));
        let bundle = |secrets| {
            Self::from_fields(|field| {
                document::text_at(secrets, &document::split(places(field).next()?).1)
            })
        };
        match secrets.map(bundle).collect::<Result<Vec<_>, _>>()? {
            bundles if bundles.is_empty() => {
                Err(Problem::new("is a state without a `talos_machine_secrets`"))
            }
            bundles => Ok(bundles),
        }
    }

    fn from_fields<'a>(value_of: impl Fn(&str) -> Option<&'a str>) -> Result<Self, Problem> {
        let stored = |text: &str| {
            if text.starts_with("-----BEGIN") {
                BASE64_STANDARD.encode(text)
            } else {
                text.into()
            }
        };
        Self::parse(
            &Self::from_fn(|field| value_of(field).map(stored).map(Zeroizing::new)).to_node(),
        )
    }
}
