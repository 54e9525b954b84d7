//! The VM settings that Git declares, compared field by field. What Git leaves out is kept as it is.

use crate::model::{Cluster, Field, LiveVm, Node, Properties, Settings, digest};

/// Applies at once on a running VM.
pub fn immediate(cluster: &Cluster, node: &Node) -> Settings {
    let mut settings = cloud_init(cluster, node);
    settings.insert("name".into(), Properties::plain(&node.name));
    settings.extend(node.vm.onboot.map(|onboot| ("onboot".into(), Properties::plain(u8::from(onboot)))));
    if !node.vm.tags.is_empty() {
        settings.insert("tags".into(), Properties::plain(node.vm.tags.join(";")));
    }
    settings
}

/// Takes a cold start, or cuts the guest's link.
pub fn hardware(cluster: &Cluster, node: &Node) -> Settings {
    let vm = &node.vm;
    let declared = [
        ("cpu", vm.cpu.clone()),
        ("cores", vm.cores.map(Properties::plain)),
        ("memory", vm.memory_mib.map(Properties::plain)),
        ("net0", Some(Properties::default().with("bridge", &cluster.network.bridge))),
    ];
    declared.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

/// Proxmox takes these at once, but the guest sees them only at its next cold start.
fn cloud_init(cluster: &Cluster, node: &Node) -> Settings {
    let network = &cluster.network;
    let address = format!("{}/{}", node.ip, network.subnet.prefix_len());
    let mut settings =
        Settings::from([("ipconfig0".into(), Properties::default().with("ip", address).with("gw", network.gateway))]);
    if !network.dns.is_empty() {
        let servers: Vec<_> = network.dns.iter().map(ToString::to_string).collect();
        settings.insert("nameserver".into(), Properties::plain(servers.join(" ")));
    }
    settings
}

/// Marks store this, so its form never changes.
pub fn cloud_init_text(cluster: &Cluster, node: &Node) -> String {
    cloud_init(cluster, node).values().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

pub fn hardware_digest(cluster: &Cluster, node: &Node) -> String {
    digest(spelt_out(&hardware(cluster, node)).chain([cloud_init_text(cluster, node)]))
}

pub fn immediate_digest(cluster: &Cluster, node: &Node) -> String {
    digest(spelt_out(&immediate(cluster, node)).chain(node.vm.disk_gib.map(|gib| gib.to_string())))
}

fn spelt_out(settings: &Settings) -> impl Iterator<Item = String> {
    settings.iter().map(|(key, value)| format!("{key}={value}"))
}

/// What to write, and how to show it.
#[derive(Default)]
pub struct Differences {
    pub set: Settings,
    pub fields: Vec<Field>,
}

/// Against what the guest has now or, if the VM is stopped, what it would start with.
pub fn differences(wanted: Settings, vm: &LiveVm) -> Differences {
    let mut found = Differences::default();
    for (key, wanted) in wanted {
        let next = vm.pending.get(&key).map_or(vm.active.get(&key), Option::as_ref);
        let live = if vm.running { vm.active.get(&key) } else { next };
        let merged = merge(&key, live, &wanted);
        if is_met(&key, live, &merged) {
            continue;
        }
        let changed = merged.fields().filter(|(field, value)| live.and_then(|live| live.get(field)) != Some(value));
        found.fields.extend(changed.map(|(field, value)| {
            let name = if field.is_empty() { key.clone() } else { format!("{key}.{field}") };
            Field::new(name, live.and_then(|live| live.get(field)), value)
        }));
        found.set.insert(key, merged);
    }
    found
}

/// The declared keys that are right now, but that a pending value would put wrong.
pub fn spoilt_by_pending<'a>(wanted: &Settings, vm: &'a LiveVm) -> Vec<(&'a String, Option<&'a Properties>)> {
    let is_right =
        |key: &String, live| wanted.get(key).is_none_or(|wanted| is_met(key, live, &merge(key, live, wanted)));
    let pending = vm.pending.iter().map(|(key, value)| (key, value.as_ref()));
    pending.filter(|(key, value)| is_right(key, vm.active.get(*key)) && !is_right(key, *value)).collect()
}

/// A property string is replaced whole, so the fields that Git leaves out, a NIC's MAC above all, are written back.
fn merge(key: &str, live: Option<&Properties>, wanted: &Properties) -> Properties {
    let base = match (key, live) {
        ("tags", Some(live)) if wanted.words().iter().all(|tag| live.words().contains(tag)) => return live.clone(),
        ("tags", Some(live)) => {
            return Properties::plain(Properties::plain(format!("{live};{wanted}")).words().join(";"));
        }
        (_, Some(live)) => live.clone(),
        ("net0", None) => Properties::default().with("model", "virtio"),
        (_, None) => Properties::default(),
    };
    wanted.fields().fold(base, |merged, (field, value)| merged.with(field, value))
}

fn is_met(key: &str, live: Option<&Properties>, merged: &Properties) -> bool {
    let default = match key {
        "cores" => Some("1"),
        "cpu" => Some("kvm64"),
        "memory" => Some("512"),
        "onboot" => Some("0"),
        _ => None,
    };
    live.cloned().or(default.map(Properties::plain)).as_ref() == Some(merged)
}
