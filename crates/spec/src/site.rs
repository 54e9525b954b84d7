//! `kedge.yaml`: the Proxmox clusters and what they share.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::checks::UniqueIds;
use super::{Diagnostics, Source, format, plain, policy, rules, sdn};
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_machineconfig::Config;
use kedge_model::{ApiAccess, CephPool, Factory, ProxmoxSpec, Replicas, Trust};

const FORMAT: &str = "1";
pub const PUBLIC_FACTORY: &str = "https://factory.talos.dev";
pub const TOKEN_FORM: &str = "user@realm!name=value";
/// pveproxy has three workers, and a handler blocks its worker.
const REQUESTS: usize = 4;

pub struct Site {
    pub name: String,
    pub proxmox: BTreeMap<String, Arc<ProxmoxSpec>>,
    pub factory: Factory,
    /// The last that was rendered, with which the next shares what it can.
    pub last_config: RefCell<Option<Config>>,
}

pub fn read(
    source: &Source,
    unique_ids: &mut UniqueIds,
    diagnostics: &mut Diagnostics,
) -> Option<Site> {
    if source
        .at(&["format"])
        .is_some_and(|format| format.as_text() != Some(FORMAT))
    {
        diagnostics.add(
            source
                .problem(&["format"], format!("this kedge reads format {FORMAT}"))
                .hint("upgrade kedge"),
        );
        return None;
    }
    let (site, _) = diagnostics
        .take_rest::<format::Site>(source)
        .filter(|(_, is_whole)| *is_whole)?;
    let factory = Url::parse(site.image_factory.as_deref().unwrap_or(PUBLIC_FACTORY)).ok();
    let factory =
        factory.filter(|url| ["http", "https"].contains(&url.scheme()) && url.password().is_none());
    let factory = diagnostics.take(
        factory.ok_or_else(|| source.problem(&["imageFactory"], "expected an HTTP or HTTPS URL")),
    );
    let mut whole = Site {
        last_config: RefCell::default(),
        name: site.site.0,
        proxmox: BTreeMap::new(),
        factory: Factory(factory?),
    };
    let read = |(name, entry): (&String, _)| {
        let proxmox = proxmox(
            &whole,
            name,
            entry,
            &source.within(&["proxmox", name]),
            unique_ids,
            diagnostics,
        )?;
        Some((name.clone(), Arc::new(proxmox)))
    };
    whole.proxmox = site
        .proxmox
        .iter()
        .map(read)
        .collect::<Vec<_>>()
        .into_iter()
        .collect::<Option<_>>()?;
    Some(whole)
}

fn proxmox(
    site: &Site,
    name: &str,
    entry: &format::Proxmox,
    source: &Source,
    unique_ids: &mut UniqueIds,
    diagnostics: &mut Diagnostics,
) -> Option<ProxmoxSpec> {
    let access = access(entry, source, diagnostics);
    let sdn = sdn::read(&entry.sdn, &source.within(&["sdn"]), diagnostics);
    let overcommit =
        Some(entry.overcommit.unwrap_or(1.0)).filter(|factor| (0.1..=100.0).contains(factor));
    let overcommit = diagnostics.take(overcommit.ok_or_else(|| {
        source
            .problem(&["overcommit"], "expected a factor from 0.1 to 100")
            .hint("1.5 gives out half as much again")
    }));
    let mut ceph_pools = BTreeMap::new();
    for (name, pool) in &entry.ceph_pools {
        match ceph_pool(name, pool) {
            Ok(pool) => {
                ceph_pools.insert(name.clone(), pool);
            }
            Err(why) => diagnostics.add(source.problem(&["cephPools", name], why)),
        }
    }
    let vms = plain::read_all(&site.name, &entry.vms, &sdn, source, diagnostics)?;
    for guest in &vms {
        unique_ids.add_plain_vm(guest, name, source, diagnostics);
    }
    let mut names = BTreeMap::from_iter(vms.iter().map(|guest| (guest.name.as_str(), vec![guest])));
    for replica in vms.iter().filter(|guest| !guest.group.is_empty()) {
        names.entry(&replica.group).or_default().push(replica);
    }
    let no_rules = BTreeMap::new();
    let entries = entry.ha.as_ref().map_or(&no_rules, |ha| &ha.rules);
    let rules = rules::read(
        entries,
        &names,
        &format!("kedge-{}", site.name),
        false,
        source,
        diagnostics,
    );
    let policy = diagnostics
        .take(source.at(&["policy"]).map(yaml::typed).transpose())?
        .unwrap_or_default();
    Some(ProxmoxSpec {
        name: name.to_owned(),
        policy: policy::read(&policy, source, diagnostics)?,
        access: access?,
        factory: site.factory.clone(),
        image_storage: entry
            .image_storage
            .clone()
            .map_or("local".into(), |storage| storage.0),
        overcommit: overcommit?,
        maintenance: entry
            .maintenance
            .iter()
            .map(|host| host.0.clone())
            .collect(),
        sdn,
        ceph_pools,
        vms,
        rules,
    })
}

fn access(
    entry: &format::Proxmox,
    source: &Source,
    diagnostics: &mut Diagnostics,
) -> Option<ApiAccess> {
    let endpoints: Option<Vec<_>> = entry.endpoints.iter().map(|text| endpoint(text)).collect();
    let endpoints = diagnostics.take(endpoints.filter(|urls| !urls.is_empty()).ok_or_else(|| {
        source.problem(
            &["endpoints"],
            "expected a list of HTTPS addresses, such as https://pve1.lab.example:8006",
        )
    }));
    let token = diagnostics.take(token(&entry.token, source, &["token"]));
    let trust = diagnostics.take(trust(entry, source));
    Some(ApiAccess {
        endpoints: endpoints?,
        token: token?,
        trust: trust?,
        tunnels: entry
            .tunnel
            .iter()
            .flat_map(|tunnel| tunnel.all())
            .map(|tunnel| tunnel.0.clone())
            .collect(),
        requests: entry
            .requests
            .map_or(REQUESTS, |requests| requests.0 as usize),
    })
}

fn ceph_pool(name: &str, pool: &format::CephPool) -> Result<CephPool, &'static str> {
    let is_id = name.len() > 1 && name.starts_with(|first: char| first.is_ascii_alphabetic());
    format::Identifier::try_from(name.to_owned())?;
    let size = pool.size.map_or(3, |size| size.0 as u8);
    let min_size = pool.min_size.map_or(size.min(2), |size| size.0 as u8);
    if !is_id {
        return Err("a pool's name has two characters or more, a letter first");
    }
    if min_size > size {
        return Err("`minSize` cannot be above `size`");
    }
    Ok(CephPool {
        replicas: Replicas { size, min_size },
        is_storage: pool.storage.unwrap_or(true),
    })
}

/// Takes what people paste: a bare host, the API's base, or the web interface's address.
pub fn endpoint(text: &str) -> Option<Url> {
    let text = text.trim();
    let mut url = Url::parse(&if text.contains("://") {
        text.to_owned()
    } else {
        format!("https://{text}")
    })
    .ok()?;
    if !text.contains("://") && url.port().is_none() && !text.contains(":443") {
        url.set_port(Some(8006)).ok()?;
    }
    let base = url
        .path()
        .trim_end_matches('/')
        .trim_end_matches("/api2/json")
        .to_owned();
    url.set_path(&format!("{base}/"));
    url.set_fragment(None);
    url.set_query(None);
    (url.scheme() == "https" && url.username().is_empty() && url.password().is_none())
        .then_some(url)
}

fn token(
    reference: &format::Secret,
    source: &Source,
    key: &[&str],
) -> Result<SecretString, Problem> {
    let Some(secret) = source.secret(key, reference)? else {
        return Ok(SecretString::default());
    };
    let wrong = || {
        source.problem(
            key,
            format!(
                "the secret `{}` is not of the form {TOKEN_FORM}",
                reference.secret
            ),
        )
    };
    Ok(bare_token(secret.expose_secret()).ok_or_else(wrong)?.into())
}

/// Takes the whole value of the header too.
pub fn bare_token(text: &str) -> Option<&str> {
    let token = text.trim().trim_start_matches("PVEAPIToken=");
    let (_, value) = token
        .split_once('@')?
        .1
        .split_once('!')?
        .1
        .split_once('=')?;
    (!value.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic())).then_some(token)
}

fn trust(entry: &format::Proxmox, source: &Source) -> Result<Trust, Problem> {
    match (&entry.ca, &entry.fingerprints[..]) {
        (None, []) => Ok(Trust::SystemRoots),
        (Some(path), []) => source.follow(&["ca"], path, |path| {
            Ok(source
                .files
                .certificates(path)?
                .map_or(Trust::SystemRoots, Trust::Authority))
        }),
        (None, prints) => {
            let digests = prints.iter().map(|print| {
                hex::decode(print.trim().replace(':', ""))
                    .ok()?
                    .try_into()
                    .ok()
            });
            let digests = digests.collect::<Option<_>>().map(Trust::Fingerprints);
            digests.ok_or_else(|| {
                source.problem(
                    &["fingerprints"],
                    "expected SHA-256 fingerprints in hexadecimal",
                )
            })
        }
        (Some(_), _) => {
            Err(source.problem(&["fingerprints"], "give `ca` or `fingerprints`, not both"))
        }
    }
}
