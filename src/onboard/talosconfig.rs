//! A person's talosconfig.

use std::net::Ipv4Addr;

use base64::prelude::{BASE64_STANDARD, Engine};
use zeroize::Zeroizing;

use kedge_base::problem::Problem;
use kedge_base::yaml::Node;
use kedge_machineconfig::Credentials;

pub struct Talosconfig(pub Node);

impl Talosconfig {
    /// The one named, or else the cluster's own, or else the current one.
    pub(super) fn context(
        &self,
        named: Option<&str>,
        cluster: &str,
    ) -> Result<Context<'_>, Problem> {
        let contexts = self.0.get("contexts").and_then(Node::as_map);
        let contexts =
            contexts.ok_or_else(|| Problem::new("this is no talosconfig: it has no `contexts`"))?;
        let own = contexts.contains_key(cluster).then_some(cluster);
        let name = named
            .or(own)
            .or_else(|| self.0.get("context")?.as_text())
            .unwrap_or_default();
        contexts.get(name).map(Context).ok_or_else(|| {
            let names = Vec::from_iter(contexts.keys().map(String::as_str)).join(", ");
            Problem::new(format!("the talosconfig has no context `{name}`"))
                .hint(format!("give --context: {names}"))
        })
    }

    /// The contexts that have this address among their endpoints.
    pub(super) fn contexts_through(&self, address: Ipv4Addr) -> impl Iterator<Item = &String> {
        let contexts = self
            .0
            .get("contexts")
            .and_then(Node::as_map)
            .into_iter()
            .flatten();
        let goes_through = move |context| {
            Context(context)
                .hosts("endpoints")
                .any(|host| host.parse() == Ok(address))
        };
        contexts
            .filter(move |(_, context)| goes_through(context))
            .map(|(name, _)| name)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Context<'a>(&'a Node);

impl<'a> Context<'a> {
    /// Those under `endpoints` or `nodes`, without a scheme or port.
    pub fn hosts(self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let entries = self
            .0
            .get(key)
            .and_then(Node::as_list)
            .unwrap_or_default()
            .iter()
            .filter_map(Node::as_text);
        entries.map(|entry| {
            entry
                .trim_start_matches("https://")
                .trim_end_matches('/')
                .trim_end_matches(":50000")
        })
    }

    pub fn credentials(self) -> Result<Credentials, Problem> {
        let pem = |key: &str| {
            let bytes = self
                .0
                .get(key)
                .and_then(Node::as_text)
                .and_then(|text| BASE64_STANDARD.decode(text).ok());
            bytes.and_then(|bytes| String::from_utf8(bytes).ok()).map(Zeroizing::new).ok_or_else(|| {
                let problem = Problem::new(format!("the talosconfig's context has no `{key}` in base64"));
                problem.hint("it needs a certificate of the role os:admin; a cluster that Omni manages has none")
            })
        };
        // Talos has its own label for what is plain PKCS#8.
        let key = pem("key")?
            .replace("ED25519 PRIVATE KEY", "PRIVATE KEY")
            .into();
        Ok(Credentials {
            ca: pem("ca")?.to_string(),
            certificate: pem("crt")?.to_string(),
            key,
        })
    }
}
