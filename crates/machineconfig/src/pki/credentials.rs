use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use kedge_base::yaml;

/// A client certificate, its key and the CA to trust, in PEM that rustls and Go both read.
#[derive(Debug, Clone)]
pub struct Credentials {
    pub ca: String,
    pub certificate: String,
    pub key: SecretString,
}

impl Credentials {
    fn encoded(&self) -> [String; 3] {
        [&self.ca, &self.certificate, self.key.expose_secret()]
            .map(|pem| BASE64_STANDARD.encode(pem))
    }

    pub fn talosconfig(
        &self,
        context: &str,
        endpoints: &[String],
        nodes: &[String],
    ) -> SecretString {
        let [ca, crt, key] = self.encoded();
        text(json!({
            "context": context,
            "contexts": {context: {"endpoints": endpoints, "nodes": nodes, "ca": ca, "crt": crt, "key": key}},
        }))
    }

    pub fn kubeconfig(&self, cluster: &str, server: &str) -> SecretString {
        self.kubeconfig_of("admin", cluster, server)
    }

    pub fn kubeconfig_of(&self, user: &str, cluster: &str, server: &str) -> SecretString {
        let [ca, certificate, key] = self.encoded();
        let user = format!("{user}@{cluster}");
        text(json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": cluster, "cluster": {"server": server, "certificate-authority-data": ca}}],
            "users": [{"name": user, "user": {"client-certificate-data": certificate, "client-key-data": key}}],
            "contexts": [{"name": user, "context": {"cluster": cluster, "namespace": "default", "user": user}}],
            "current-context": user,
        }))
    }
}

fn text(document: serde_json::Value) -> SecretString {
    yaml::to_text(&[document.into()]).as_str().into()
}
