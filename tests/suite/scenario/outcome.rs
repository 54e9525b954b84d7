//! The simulator's true state, less what differs between two equally good runs: random ids, MACs,
//! serials and the leader.

use std::collections::{BTreeMap, BTreeSet};

use super::Lab;

pub fn outcome(lab: &Lab) -> BTreeMap<String, String> {
    let (world, mut facts) = (lab.world(), BTreeMap::new());
    for (vmid, vm) in &world.vms {
        let declared = vm
            .config
            .iter()
            .filter(|(key, _)| !["smbios1", "vmgenid", "meta"].contains(&key.as_str()));
        let without_mac = |value: &str| {
            format!(
                "{:?}",
                BTreeSet::from_iter(value.split(',').filter(|part| !part.starts_with("virtio=")))
            )
        };
        facts.extend(declared.map(|(key, value)| (format!("vm {vmid} {key}"), without_mac(value))));
        facts.insert(
            format!("vm {vmid}"),
            format!("{:?}", (&vm.host, vm.running, &vm.pending)),
        );
    }
    for (host, volume) in world.files.keys() {
        facts.insert(format!("{volume} on {host}"), String::new());
    }
    for (name, node) in &world.guests.nodes {
        let talos = (
            node.mode,
            node.healthy,
            &node.version,
            &node.schematic,
            node.needs_reboot,
        );
        let configs = (&node.active_config, &node.persisted_config);
        let annotations: Vec<_> = node
            .annotations
            .iter()
            .map(|(key, value)| (key, value.split("\"serial\"").next()))
            .collect();
        let kubernetes = (&node.kubernetes, node.ready, node.cordoned, annotations);
        facts.insert(
            format!("node {name}"),
            format!(
                "{:?}",
                (
                    talos,
                    configs,
                    kubernetes,
                    node.hardware.cores,
                    node.hardware.memory_mib
                )
            ),
        );
    }
    for (name, cluster) in &world.guests.clusters {
        let members: Vec<_> = cluster
            .members
            .iter()
            .map(|member| (&member.name, member.learner))
            .collect();
        let state = (
            members,
            cluster.quorum,
            cluster.bootstraps,
            &cluster.nodes,
            &cluster.workloads,
            &cluster.inventory,
        );
        facts.insert(format!("cluster {name}"), format!("{state:?}"));
        for map in lab
            .sim
            .with_guests(|guests, _| guests.objects(name, "ConfigMap"))
        {
            let metadata = &map["metadata"];
            if metadata["namespace"] != "kube-system"
                || metadata["labels"]["kedge/component"].is_string()
            {
                facts.insert(
                    format!("ConfigMap {}", metadata["name"]),
                    map["data"].to_string(),
                );
            }
        }
    }
    facts.insert(
        "ha".into(),
        format!("{:?}", (&world.ha_resources, &world.ha_rules)),
    );
    facts.insert(
        "shared".into(),
        format!("{:?}", (&world.sdn, &world.pools, &world.ceph_pools)),
    );
    facts.insert("volumes".into(), format!("{:?}", world.volumes));
    facts.insert("reboots".into(), format!("{:?}", lab.sim.stats().reboots));
    facts
}

/// Each fact on which two outcomes disagree.
pub fn differences(
    wanted: &BTreeMap<String, String>,
    found: &BTreeMap<String, String>,
) -> Vec<String> {
    let keys = wanted
        .keys()
        .chain(found.keys().filter(|key| !wanted.contains_key(*key)));
    let differing = keys.filter(|key| wanted.get(*key) != found.get(*key));
    differing
        .map(|key| {
            format!(
                "{key}: wanted {:?}, found {:?}",
                wanted.get(key),
                found.get(key)
            )
        })
        .collect()
}
