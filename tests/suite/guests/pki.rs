//! A cluster's keys and machine configs, made without kedge's own generator.

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
};
use serde_json::{Value, json};

pub const VIP: &str = "127.9.0.10";

pub struct Authority {
    pub certificate: String,
    key: String,
}

pub struct Keys {
    pub talos: Authority,
    pub kubernetes: Authority,
}

fn params(organisation: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::OrganizationName, organisation);
    params
}

impl Authority {
    fn new(organisation: &str, key: KeyPair) -> Self {
        let mut params = params(organisation);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self {
            certificate: params.self_signed(&key).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }

    pub fn of_talos_config(config: &str) -> Self {
        let ca =
            kedge_base::yaml::documents(config).unwrap()[0].expose_json()["machine"]["ca"].take();
        let pem = |part: &str| {
            String::from_utf8(BASE64_STANDARD.decode(ca[part].as_str().unwrap()).unwrap()).unwrap()
        };
        Self {
            certificate: pem("crt"),
            key: pem("key"),
        }
    }

    pub fn client(&self, role: &str) -> String {
        self.client_with(role, |_| {})
    }

    pub fn client_with(&self, role: &str, change: impl FnOnce(&mut CertificateParams)) -> String {
        let mut params = params(role);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        change(&mut params);
        let issuer =
            Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key).unwrap())
                .unwrap();
        params
            .signed_by(&KeyPair::generate().unwrap(), &issuer)
            .unwrap()
            .pem()
    }

    fn in_config(&self, with_key: bool) -> Value {
        let key = if with_key { self.key.as_str() } else { "" };
        json!({"crt": BASE64_STANDARD.encode(&self.certificate), "key": BASE64_STANDARD.encode(key)})
    }
}

impl Keys {
    pub fn new() -> Self {
        Self {
            talos: Authority::new(
                "talos",
                KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap(),
            ),
            kubernetes: Authority::new(
                "kubernetes",
                KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(),
            ),
        }
    }

    /// A v1alpha1 config with a merge patch applied. Every version from 1.9 to 1.14 takes
    /// Kubernetes 1.32.
    pub fn config(&self, control_plane: bool, patch: Value) -> String {
        let image = |name: &str| json!({"image": format!("registry.example/{name}:v1.32.0")});
        let mut config = json!({
            "version": "v1alpha1",
            "machine": {"type": "worker", "token": "abcdef.0123456789abcdef", "ca": self.talos.in_config(control_plane), "kubelet": image("kubelet")},
            "cluster": {
                "clusterName": "demo",
                "controlPlane": {"endpoint": format!("https://{VIP}:6443")},
                "network": {"dnsDomain": "cluster.local"},
                "ca": self.kubernetes.in_config(control_plane),
            },
        });
        if control_plane {
            let own = json!({
                "machine": {"type": "controlplane", "network": {"interfaces": [{"interface": "eth0", "vip": {"ip": VIP}}]}},
                "cluster": {
                    "apiServer": image("kube-apiserver"),
                    "controllerManager": image("kube-controller-manager"),
                    "scheduler": image("kube-scheduler"),
                    "proxy": image("kube-proxy"),
                },
            });
            json_patch::merge(&mut config, &own);
        }
        json_patch::merge(&mut config, &patch);
        format!(
            "# kept as typed\n{}",
            *kedge_base::yaml::to_text(&[config.into()])
        )
    }
}
