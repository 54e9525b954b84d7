//! `kedge.yaml`: the Proxmox clusters and what they share.

use std::collections::BTreeMap;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::{Found, Source, format};
use crate::model::{Factory, Proxmox, Trust};
use crate::problem::Problem;

const FORMAT: &str = "1";
const PUBLIC_FACTORY: &str = "https://factory.talos.dev";

pub struct Site {
    pub name: String,
    pub proxmox: BTreeMap<String, Arc<Proxmox>>,
    pub factory: Factory,
}

pub fn read(source: &Source, found: &mut Found) -> Option<Site> {
    if source.at(&["format"]).is_some_and(|format| format.as_text() != Some(FORMAT)) {
        found.add(source.problem(&["format"], format!("this kedge reads format {FORMAT}")).hint("upgrade kedge"));
        return None;
    }
    let site: format::Site = found.take(source.typed())?;
    if site.proxmox.is_empty() {
        found.add(source.problem(&["proxmox"], "at least one Proxmox cluster is needed"));
    }
    let factory = Url::parse(site.image_factory.as_deref().unwrap_or(PUBLIC_FACTORY)).ok();
    let factory = factory.filter(|url| ["http", "https"].contains(&url.scheme()) && url.password().is_none());
    let factory = found.take(factory.ok_or_else(|| source.problem(&["imageFactory"], "expected an HTTP or HTTPS URL")));
    let proxmox = site.proxmox.iter().map(|(name, entry)| Some((name.clone(), proxmox(name, entry, source, found)?)));
    let proxmox = proxmox.collect::<Vec<_>>().into_iter().collect::<Option<_>>();
    Some(Site { name: site.site.0, proxmox: proxmox?, factory: Factory(factory?) })
}

fn proxmox(name: &str, entry: &format::Proxmox, source: &Source, found: &mut Found) -> Option<Arc<Proxmox>> {
    let key = |last| ["proxmox", name, last];
    let reserved = [("tunnel", "SSH tunnels"), ("imageStorage", "templates"), ("sdn", "SDN"), ("vms", "plain VMs")];
    for (last, what) in reserved {
        found.take(source.unsupported(&key(last), what));
    }
    let endpoints: Option<Vec<_>> = entry.endpoints.iter().map(|text| endpoint(text)).collect();
    let endpoints = found.take(endpoints.filter(|urls| !urls.is_empty()).ok_or_else(|| {
        source.problem(&key("endpoints"), "expected a list of HTTPS addresses, such as https://pve1.lab.example:8006")
    }));
    let token = found.take(token(&entry.token, source, &key("token")));
    let trust = found.take(trust(entry, source, name));
    Some(Arc::new(Proxmox { name: name.to_owned(), endpoints: endpoints?, token: token?, trust: trust? }))
}

/// Takes what people paste: a bare host, the API's base, or the web interface's address.
fn endpoint(text: &str) -> Option<Url> {
    let text = text.trim();
    let mut url = Url::parse(&if text.contains("://") { text.to_owned() } else { format!("https://{text}") }).ok()?;
    if !text.contains("://") && url.port().is_none() && !text.contains(":443") {
        url.set_port(Some(8006)).ok()?;
    }
    let base = url.path().trim_end_matches('/').trim_end_matches("/api2/json").to_owned();
    url.set_path(&format!("{base}/"));
    url.set_fragment(None);
    url.set_query(None);
    (url.scheme() == "https" && url.username().is_empty() && url.password().is_none()).then_some(url)
}

fn token(reference: &format::Secret, source: &Source, key: &[&str]) -> Result<SecretString, Problem> {
    let Some(secret) = source.secret(key, reference)? else {
        return Ok(SecretString::default());
    };
    let token = secret.expose_secret().trim().trim_start_matches("PVEAPIToken=");
    let parts = token.split_once('@').and_then(|(_, rest)| rest.split_once('!')?.1.split_once('='));
    if parts.is_none_or(|(_, value)| value.is_empty()) || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        let message = format!("the secret `{}` is not of the form user@realm!name=value", reference.secret);
        return Err(source.problem(key, message));
    }
    Ok(token.into())
}

fn trust(entry: &format::Proxmox, source: &Source, name: &str) -> Result<Trust, Problem> {
    let key = |last| ["proxmox", name, last];
    match (&entry.ca, &entry.fingerprints[..]) {
        (None, []) => Ok(Trust::SystemRoots),
        (Some(path), []) => source.follow(&key("ca"), path, |path| {
            Ok(source.files.certificates(path)?.map_or(Trust::SystemRoots, Trust::Authority))
        }),
        (None, prints) => {
            let digests = prints.iter().map(|print| hex::decode(print.trim().replace(':', "")).ok()?.try_into().ok());
            let digests = digests.collect::<Option<_>>().map(Trust::Fingerprints);
            digests.ok_or_else(|| source.problem(&key("fingerprints"), "expected SHA-256 fingerprints in hexadecimal"))
        }
        (Some(_), _) => Err(source.problem(&key("fingerprints"), "give `ca` or `fingerprints`, not both")),
    }
}
