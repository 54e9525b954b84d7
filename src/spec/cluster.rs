//! `clusters/NAME.yaml`: one Kubernetes cluster.

use std::sync::Arc;

use super::format::{self, Label};
use super::site::Site;
use super::talos::Talos;
use super::{Found, Source, checks, component, policy};
use crate::machineconfig::Bundle;
use crate::model::{Cluster, Network, Node, Properties, Proxmox, Role, Vm};
use crate::problem::Problem;

const MAX_NODES: usize = 5000;

/// Without a site, it still finds what is wrong with the file itself.
pub fn read(name: &str, source: &Source, site: Option<&Site>, found: &mut Found) -> Option<Cluster> {
    found.take(
        Label::try_from(name.to_owned()).map_err(|rule| {
            Problem::new(format!("the file's name is the cluster's, and {rule}")).in_file(&source.path)
        }),
    );
    let file: format::Cluster = found.take(source.typed())?;
    if file.nodes.len() > MAX_NODES {
        found.add(source.problem(&["nodes"], format!("a cluster has at most {MAX_NODES} nodes")));
        return None;
    }
    checks::within_cluster(&file, source, found);
    let policy = policy::read(&file.policy, source, found);
    let vms: Vec<_> = file.nodes.iter().map(|(name, node)| found.take(vm(name, node, &file.vm, source))).collect();
    let talos = Talos::read(name, &file.talos, source, found);
    let bundle = talos.as_ref().map_or_else(Bundle::placeholder, |talos| talos.bundle.clone());
    let components = component::read_all(name, &file.components, source, &bundle, found);
    let proxmox = found.take(proxmox(&file, site?, source));
    let (site, mut talos, network) = (site?, talos?, network(&file)?);
    let nodes = file.nodes.iter().zip(vms).map(|((name, node), vm)| {
        let (config, schematic) = talos.render(name, node, &network, &site.factory, found)?;
        let (host, config_digest) = (node.host.0.clone(), config.digest());
        let format::Node { role, ip, vmid, .. } = *node;
        Some(Node { name: name.clone(), role, host, ip, vmid, vm: vm?, schematic, config, config_digest })
    });
    let mut nodes: Vec<Node> = nodes.collect::<Vec<_>>().into_iter().collect::<Option<_>>()?;
    nodes.sort_by_key(|node| node.role);
    Some(Cluster {
        site: site.name.clone(),
        name: name.to_owned(),
        proxmox: proxmox?,
        factory: site.factory.clone(),
        talos: talos.version,
        contract: talos.contract,
        bundle_fingerprint: talos.fingerprint,
        expiries: talos.bundle.expiries(),
        bundle: talos.bundle,
        kubernetes: talos.kubernetes,
        network,
        ha: file.ha,
        nodes,
        components: components?,
        policy: policy?,
    })
}

fn proxmox(file: &format::Cluster, site: &Site, source: &Source) -> Result<Arc<Proxmox>, Problem> {
    let names = || site.proxmox.keys().map(String::as_str);
    let choices = format!("use one of: {}", names().collect::<Vec<_>>().join(", "));
    let only = site.proxmox.keys().next().filter(|_| site.proxmox.len() == 1);
    let name = file.proxmox.as_ref().or(only);
    let name =
        name.ok_or_else(|| source.problem(&["proxmox"], "say which Proxmox the cluster is on").hint(&choices))?;
    site.proxmox.get(name).cloned().ok_or_else(|| {
        source.problem(&["proxmox"], format!("the site has no Proxmox `{name}`")).hint(&choices).suggest(name, names())
    })
}

fn network(file: &format::Cluster) -> Option<Network> {
    let format::Network { bridge, subnet, gateway, vip, dns } = &file.network;
    let control_plane = file.nodes.values().find(|node| node.role == Role::ControlPlane)?;
    Some(Network {
        bridge: bridge.0.clone(),
        subnet: subnet.trunc(),
        gateway: *gateway,
        vip: *vip,
        dns: dns.clone(),
        endpoint: format!("https://{}:6443", vip.unwrap_or(control_plane.ip)),
    })
}

fn vm(name: &str, node: &format::Node, defaults: &format::Vm, source: &Source) -> Result<Vm, Problem> {
    let own = &node.vm;
    let needed = |key, hint| source.problem(&["vm", key], "every node needs one").hint(hint);
    let template = own.template.or(defaults.template);
    let template =
        template.ok_or_else(|| needed("template", "give the vmid of a template made from a Talos nocloud image"))?;
    let storage = own.storage.as_ref().or(defaults.storage.as_ref());
    let storage = storage.ok_or_else(|| needed("storage", "name the Proxmox storage for the VMs' disks"))?;
    if template == node.vmid {
        return Err(source.problem(&["nodes", name, "vmid"], "this is the template's id"));
    }
    let key = |key, is_own| if is_own { vec!["nodes", name, "vm", key] } else { vec!["vm", key] };
    let memory_mib = own.memory.or(defaults.memory).map(|size| size.0);
    if let Some(memory) = memory_mib.filter(|memory| *memory < 512) {
        let problem =
            source.problem(&key("memory", own.memory.is_some()), format!("Talos cannot boot in {memory} MiB"));
        return Err(problem.hint(format!("a bare number counts MiB; did you mean {memory}GiB?")));
    }
    let mut tags: Vec<_> =
        [defaults, own].iter().flat_map(|vm| vm.tags.iter().flatten()).map(|tag| tag.0.to_lowercase()).collect();
    tags.sort();
    tags.dedup();
    if tags.iter().any(|tag| tag == "kedge-hold") {
        let problem =
            source.problem(&key("tags", own.tags.is_some()), "with `kedge-hold`, kedge would stop at its own VM");
        return Err(problem.hint("set that tag in Proxmox, for as long as you work on the VM"));
    }
    let cpu = own.cpu.as_ref().or(defaults.cpu.as_ref()).map(|cpu| Properties::parse("cpu", cpu));
    if let Some(model @ ("kvm64" | "qemu64")) = cpu.as_ref().and_then(|cpu| cpu.get("")) {
        let problem = source.problem(&key("cpu", own.cpu.is_some()), format!("Talos cannot boot on {model}"));
        return Err(problem.hint("use x86-64-v2-AES or newer, or host"));
    }
    Ok(Vm {
        template,
        storage: storage.0.clone(),
        cpu,
        cores: own.cores.or(defaults.cores).map(|cores| cores.get().into()),
        memory_mib,
        disk_gib: own.disk.or(defaults.disk).map(|size| size.0),
        onboot: own.onboot.or(defaults.onboot),
        tags,
    })
}
