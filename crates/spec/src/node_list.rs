//! A cluster's nodes: those that `nodes` names, and those that `pools` expand to.

use std::net::Ipv4Addr;

use ipnet::Ipv4AddrRange;

use super::format::{self, Boolean, Identifier, Label, Shorthand};
use super::{Diagnostics, Source};
use kedge_base::problem::Problem;
use kedge_model::{Role, VmId, derived_vmid};

const MAX_NODES: usize = 5000;

pub struct Entry<'a> {
    pub name: String,
    /// Where it is declared: under `nodes` or `pools`.
    pub key: [&'a str; 2],
    pub role: Role,
    pub ip: Option<Ipv4Addr>,
    /// None for bare metal.
    pub vmid: Option<VmId>,
    pub allowed_hosts: &'a [Identifier],
    /// None for one of a pool.
    pub own: Option<&'a format::Node>,
}

impl<'a> Entry<'a> {
    pub fn key(&self, last: &'a str) -> [&'a str; 3] {
        let last = if last == "ip" && self.own.is_none() {
            "addresses"
        } else {
            last
        };
        [self.key[0], self.key[1], last]
    }
}

/// Control planes first, then by name; a pool's by number.
pub fn read<'a>(
    site: &str,
    cluster: &str,
    file: &'a format::Cluster,
    source: &Source,
    diagnostics: &mut Diagnostics,
) -> Option<Vec<Entry<'a>>> {
    let replicas = file.pools.values().map(|pool| pool.replicas.0 as usize);
    if file.nodes.len() + replicas.sum::<usize>() > MAX_NODES {
        diagnostics.add(source.problem(
            &["nodes"],
            format!("a cluster has at most {MAX_NODES} nodes"),
        ));
        return None;
    }
    let nodes = file
        .nodes
        .iter()
        .map(|(name, node)| named(site, name, node, file, source).map(|entry| vec![entry]));
    let pools = file
        .pools
        .iter()
        .map(|(name, pool)| expanded(site, cluster, name, pool, source));
    let entries: Vec<_> = nodes
        .chain(pools)
        .map(|entries| diagnostics.take(entries))
        .collect();
    let mut entries: Vec<_> = entries
        .into_iter()
        .collect::<Option<Vec<_>>>()?
        .into_iter()
        .flatten()
        .collect();
    entries.sort_by_key(|entry| entry.role);
    Some(entries)
}

fn named<'a>(
    site: &str,
    name: &'a str,
    node: &'a format::Node,
    file: &format::Cluster,
    source: &Source,
) -> Result<Entry<'a>, Problem> {
    let problem = |key, message| source.problem(&["nodes", name, key], message);
    Label::try_from(name.to_owned()).map_err(|rule| source.problem(&["nodes", name], rule))?;
    let of_vm = [
        ("host", node.host.is_some()),
        ("vmid", node.vmid.is_some()),
        ("mac", node.mac.is_some()),
    ];
    let of_vm = of_vm
        .into_iter()
        .chain([("ip6", node.ip6.is_some())])
        .find(|(_, is_given)| *is_given);
    let is_metal = match node.vm.as_ref().or(file.vm.as_ref()) {
        Some(vm) => matches!(vm, Shorthand::Short(Boolean(false))),
        None => of_vm.is_none(),
    };
    let ip = node.ip.and_then(|ip| ip.fixed());
    match (is_metal, of_vm) {
        (true, Some((key, _))) => {
            return Err(problem(
                key,
                "only a VM has this, and the node is bare metal",
            ));
        }
        (true, None) if ip.is_none() => {
            return Err(problem(
                "ip",
                "a node without a VM is bare metal, which needs its address",
            )
            .hint("or give it a `vm`"));
        }
        (false, _) if node.uuid.is_some() => {
            return Err(problem("uuid", "only bare metal has this"));
        }
        _ => {}
    }
    let vmid = (!is_metal).then(|| {
        node.vmid
            .unwrap_or_else(|| derived_vmid([site, "vm", name]))
    });
    Ok(Entry {
        name: name.to_owned(),
        key: ["nodes", name],
        role: node.role,
        ip,
        vmid,
        allowed_hosts: &[],
        own: Some(node),
    })
}

/// Name, id and address each follow from a node's number alone, so scaling changes none of them.
fn expanded<'a>(
    site: &str,
    cluster: &str,
    name: &'a str,
    pool: &'a format::Pool,
    source: &Source,
) -> Result<Vec<Entry<'a>>, Problem> {
    let replicas = pool.replicas.0;
    Label::try_from(format!("{cluster}-{name}-999"))
        .map_err(|rule| source.problem(&["pools", name], rule))?;
    let mut addresses = pool
        .addresses
        .as_ref()
        .map(|range| Ipv4AddrRange::new(*range.0.start(), *range.0.end()));
    let first_id = pool
        .vmid
        .unwrap_or_else(|| derived_vmid([site, "pool", cluster, name]) / 1000 * 1000 + 1);
    let entry = |number: u32| {
        let too_few = || {
            source.problem(
                &["pools", name, "addresses"],
                format!("the range is too short for {replicas} nodes"),
            )
        };
        Ok(Entry {
            name: format!("{cluster}-{name}-{number}"),
            key: ["pools", name],
            role: pool.role,
            ip: addresses
                .as_mut()
                .map(|range| range.next().ok_or_else(too_few))
                .transpose()?,
            vmid: Some(first_id.saturating_add(number - 1)),
            allowed_hosts: &pool.hosts,
            own: None,
        })
    };
    (1..=replicas).map(entry).collect()
}
