//! `clusters/NAME.yaml`: one Kubernetes cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::checks::UniqueIds;
use super::format::{self, Boolean, Label, Shorthand};
use super::node::{self, ClusterContext};
use super::node_list::{self, Entry};
use super::site::Site;
use super::talos::Talos;
use super::{Diagnostics, Source, checks, component, input_files, policy, rules};
use kedge_base::problem::Problem;
use kedge_machineconfig::Bundle;
use kedge_model::{Cluster, Network, NodeSpec, ProxmoxSpec, Role, Sdn, UNLEASED};

/// Without a site, it still finds what is wrong with the file itself.
pub fn read(
    name: &str,
    source: &Source,
    site: Option<&Site>,
    unique_ids: &mut UniqueIds,
    diagnostics: &mut Diagnostics,
) -> Option<Cluster> {
    if let Err(rule) = Label::try_from(name.to_owned()) {
        diagnostics.add(
            Problem::new(format!("the file's name is the cluster's, and {rule}"))
                .in_file(&source.path),
        );
    }
    let (file, is_whole) = diagnostics.take_rest::<format::Cluster>(source)?;
    // What a faulty key leaves of a file can still have an address twice, but whatever it lacks may
    // be that key.
    let site_name = site.map_or("", |site| &site.name);
    let mut ignored = Diagnostics::default();
    let entries = node_list::read(
        site_name,
        name,
        &file,
        source,
        if is_whole { diagnostics } else { &mut ignored },
    );
    if let Some(entries) = &entries {
        checks::addresses_and_ids(&file.network, entries, source, diagnostics);
        unique_ids.add_nodes(name, &file, entries, site, source, diagnostics)?;
    }
    let has_versions = is_whole
        || (source.holds::<format::Talos>("talos")
            && source.holds::<format::Kubernetes>("kubernetes"));
    let talos = if has_versions {
        Talos::read(name, &file.talos, source, diagnostics)
    } else {
        None
    };
    let bundle = talos
        .as_ref()
        .map_or_else(Bundle::placeholder, |talos| talos.bundle.clone());
    let components = component::read_all(name, &file.components, source, &bundle, diagnostics);
    if !is_whole {
        return None;
    }
    if let Some(entries) = &entries {
        checks::control_planes(&file.network, entries, source, diagnostics);
    }
    let policy = policy::read(&file.policy, source, diagnostics);
    let site = site?;
    let entries = entries?;
    let proxmox = diagnostics.take(proxmox(&file, &entries, site, source));
    let mut talos = talos?;
    let network = network(&file.network, &entries)?;
    let no_sdn = Sdn::default();
    let context = ClusterContext {
        site,
        cluster: name,
        file: &file,
        source,
        network: &network,
        sdn: proxmox
            .as_ref()
            .and_then(Option::as_ref)
            .map_or(&no_sdn, |proxmox| &proxmox.sdn),
        ha: !matches!(file.ha, None | Some(Shorthand::Short(Boolean(false)))),
        workloads_on_control_planes: file
            .kubernetes
            .workloads_on_control_planes
            .unwrap_or(entries.len() == 1),
    };
    let nodes: Vec<_> = entries
        .iter()
        .map(|entry| node::read(entry, &context, &mut talos, diagnostics))
        .collect();
    let mut nodes: Vec<NodeSpec> = nodes.into_iter().collect::<Option<_>>()?;
    let plain_vms = proxmox.iter().flatten().flat_map(|proxmox| &proxmox.vms);
    let needs = crate::plain::needs::resolve(&file.needs, plain_vms, source, &["needs"]);
    let needs = diagnostics.take(needs)?;
    for guest in nodes.iter_mut().flat_map(|node| &mut node.vm) {
        guest.needs.clone_from(&needs);
    }
    let ha = file.ha.as_ref().and_then(Shorthand::full);
    let prefix = format!("kedge-{}-{name}", site.name);
    let no_rules = BTreeMap::new();
    let keeps_roles_apart = context.ha && ha.and_then(|ha| ha.roles_apart).unwrap_or(true);
    let rules = rules::read(
        ha.map_or(&no_rules, |ha| &ha.rules),
        &names(&file, &entries, &nodes),
        &prefix,
        keeps_roles_apart,
        source,
        diagnostics,
    );
    let mut cluster = Cluster {
        site: site.name.clone(),
        name: name.to_owned(),
        keeps_roles_apart,
        proxmox: proxmox?,
        factory: site.factory.clone(),
        talos: talos.version,
        contract: talos.contract,
        has_sealed_bundle: talos.is_sealed,
        bundle_fingerprint: talos.fingerprint,
        expiries: talos.bundle.expiries(),
        bundle: talos.bundle,
        kubernetes: talos.kubernetes,
        topology_region: diagnostics.take(topology_region(&file, source))?,
        network,
        rules,
        nodes,
        components: components?,
        files: BTreeMap::new(),
        policy: policy?,
    };
    if source.files.cluster_files().nth(1).is_some() {
        cluster.files = input_files::of(&cluster, &entries, source);
    }
    unique_ids.add_cluster(&cluster, &entries, source, diagnostics);
    Some(cluster)
}

fn names<'a>(
    file: &'a format::Cluster,
    entries: &[Entry<'a>],
    nodes: &'a [NodeSpec],
) -> rules::Names<'a> {
    let mut names: rules::Names = file
        .pools
        .keys()
        .map(|pool| (pool.as_str(), Vec::new()))
        .collect();
    for (entry, guest) in entries
        .iter()
        .zip(nodes)
        .filter_map(|(entry, node)| Some((entry, node.vm.as_ref()?)))
    {
        names.insert(&guest.name, vec![guest]);
        if entry.own.is_none()
            && let Some(pool) = names.get_mut(entry.key[1])
        {
            pool.push(guest);
        }
    }
    names
}

fn proxmox(
    file: &format::Cluster,
    entries: &[Entry],
    site: &Site,
    source: &Source,
) -> Result<Option<Arc<ProxmoxSpec>>, Problem> {
    let names = || site.proxmox.keys().map(String::as_str);
    let choices = if site.proxmox.is_empty() {
        "declare one under `proxmox` in kedge.yaml".to_owned()
    } else {
        format!("use one of: {}", names().collect::<Vec<_>>().join(", "))
    };
    let only = if site.proxmox.len() == 1 {
        site.proxmox.keys().next()
    } else {
        None
    };
    let Some(name) = file.proxmox.as_ref().or(only) else {
        let has_vms = entries.iter().any(|entry| entry.vmid.is_some());
        let problem = source
            .problem(&["proxmox"], "say which Proxmox the cluster is on")
            .hint(&choices);
        return if has_vms { Err(problem) } else { Ok(None) };
    };
    site.proxmox.get(name).cloned().map(Some).ok_or_else(|| {
        source
            .problem(&["proxmox"], format!("the site has no Proxmox `{name}`"))
            .hint(&choices)
            .suggest(name, names())
    })
}

fn network(file: &format::Network, entries: &[Entry]) -> Option<Network> {
    let control_plane = entries
        .iter()
        .find(|entry| entry.role == Role::ControlPlane)?;
    let host = file
        .vip
        .or(control_plane.ip)
        .map_or(UNLEASED.to_owned(), |address| address.to_string());
    let endpoint = file.endpoint.as_ref().map_or_else(
        || format!("https://{host}:6443"),
        |endpoint| endpoint.0.clone(),
    );
    Some(Network {
        vip: file.vip,
        endpoint,
    })
}

fn topology_region(file: &format::Cluster, source: &Source) -> Result<Option<String>, Problem> {
    let region = file.kubernetes.topology_region.as_ref().map(|it| &it.0);
    let is_end = |letter: char| letter.is_ascii_alphanumeric();
    if region.is_some_and(|it| it.len() > 63 || !it.starts_with(is_end) || !it.ends_with(is_end)) {
        let message =
            "a label has up to 63 characters, and starts and ends with a letter or a digit";
        return Err(source.problem(&["kubernetes", "topologyRegion"], message));
    }
    Ok(region.cloned())
}
