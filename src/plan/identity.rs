//! What can never change on a live node or cluster. One such edit stops every write to the cluster.

use std::collections::BTreeSet;

use super::facts::{Facts, Member, Standing};
use crate::model::{Cluster, FindingKind, Mark, Node, Object, Plan};
use crate::problem::Problem;

const NEW_NODE: &str = "restore it; to change it, add a node under a new name, then remove this one";
const NEW_CLUSTER: &str = "restore it; to change it, build a new cluster beside this one";

pub fn holds(facts: &Facts, plan: &mut Plan) -> bool {
    let cluster = facts.cluster;
    let mut refusals = Vec::new();
    let mut refuse = |object: Object, what: String, hint: &str| {
        let refusal = (object, cannot_change(&what, hint));
        if !refusals.contains(&refusal) {
            refusals.push(refusal);
        }
    };
    let whole = || Object::Cluster(cluster.name.clone());
    let renamed = |mark: &Mark| format!("the name of the live cluster `{}`", mark.cluster);
    for (node, standing) in &facts.slots {
        let object = || Object::Node(node.name.clone());
        match standing {
            Standing::Ours(member) => node_changes(node, member).for_each(|what| refuse(object(), what, NEW_NODE)),
            Standing::Foreign(vm) => {
                (vm.mark.iter().filter(|mark| mark.site == cluster.site && mark.cluster != cluster.name))
                    .for_each(|mark| refuse(whole(), renamed(mark), NEW_CLUSTER))
            }
            _ => {}
        }
        for old in facts.leavers.iter().filter(|leaver| leaver.vm.vmid != node.vmid) {
            if old.name() == node.name || old.mark.ip == node.ip {
                refuse(
                    object(),
                    format!("the vmid ({}) of the live node {} at {}", old.vm.vmid, old.name(), old.mark.ip),
                    NEW_NODE,
                );
            }
        }
    }
    for mark in facts.observed.estate.strays.iter().filter_map(|vm| vm.mark.as_ref()) {
        if mark.cluster != cluster.name && mark.secrets == cluster.bundle_fingerprint {
            refuse(whole(), renamed(mark), NEW_CLUSTER);
        }
    }
    for member in facts.members() {
        if member.mark.endpoint != cluster.network.endpoint {
            refuse(whole(), format!("the VIP or endpoint ({}) of a live cluster", member.mark.endpoint), NEW_CLUSTER);
        }
        if member.mark.secrets != cluster.bundle_fingerprint {
            refuse(whole(), "the secrets bundle of a live cluster".into(), NEW_CLUSTER);
        }
    }
    for (node, member) in facts.declared().filter(|(_, member)| member.mark.endpoint == cluster.network.endpoint) {
        let Some(live) = member.talos().filter(|talos| talos.config.digest != node.config_digest) else { continue };
        let (live, wanted) = (live.config.parsed.identity(), node.config.identity());
        for (what, _) in live.iter().filter(|(what, value)| wanted.get(*what).is_some_and(|wanted| wanted != *value)) {
            refuse(whole(), format!("the {what} of a live cluster"), NEW_CLUSTER);
        }
        let hostname = node.config.static_hostname().zip(member.kube);
        if let Some((_, kube)) = hostname.filter(|(name, kube)| name.split('.').next() != kube.name.split('.').next()) {
            refuse(member.node_object(), format!("the host name ({}) of a live node", kube.name), NEW_NODE);
        }
    }
    let holds = refusals.is_empty();
    refusals.into_iter().for_each(|(object, problem)| plan.find(FindingKind::Refused, object, problem));
    holds
}

/// The same refusals, as far as two commits tell. A new storage may follow a disk that a person has moved.
pub fn between(old: &Cluster, new: &Cluster) -> Vec<(Object, Problem)> {
    let mut whole = BTreeSet::new();
    let mut refusals = Vec::new();
    for (before, node) in old.nodes.iter().flat_map(|before| new.nodes.iter().map(move |node| (before, node))) {
        if before.vmid != node.vmid && before.name != node.name && before.ip != node.ip {
            continue;
        }
        let facets = |node: &Node| {
            let Node { name, ip, role, vmid, .. } = node;
            [
                ("name", name.clone()),
                ("address", ip.to_string()),
                ("role", role.to_string()),
                ("vmid", vmid.to_string()),
            ]
        };
        for ((what, live), _) in facets(before).into_iter().zip(facets(node)).filter(|(a, b)| a != b) {
            refusals.push((
                Object::Node(node.name.clone()),
                cannot_change(&format!("the {what} ({live}) of a live node"), NEW_NODE),
            ));
        }
        let (live, wanted) = (before.config.identity(), node.config.identity());
        let changed = live.iter().filter(|(what, value)| wanted.get(*what).is_some_and(|wanted| wanted != *value));
        whole.extend(changed.map(|(what, _)| format!("the {what} of a live cluster")));
    }
    if old.network.endpoint != new.network.endpoint {
        whole = BTreeSet::from([format!("the VIP or endpoint ({}) of a live cluster", old.network.endpoint)]);
    }
    refusals.extend(whole.iter().map(|what| (Object::Cluster(new.name.clone()), cannot_change(what, NEW_CLUSTER))));
    refusals
}

fn cannot_change(what: &str, hint: &str) -> Problem {
    Problem::new(format!("{what} cannot change")).hint(hint)
}

fn node_changes(node: &Node, member: &Member) -> impl Iterator<Item = String> {
    let mark = member.mark;
    // A person may move the disk, and then say so in Git.
    let volume = member.vm.boot_disk().and_then(|(_, disk)| disk.get("")?.split_once(':'));
    let storage =
        volume.map(|(storage, _)| storage).filter(|storage| *storage == node.vm.storage).unwrap_or(&mark.storage);
    [
        ("name", mark.node.clone(), node.name.clone()),
        ("address", mark.ip.to_string(), node.ip.to_string()),
        ("role", mark.role.to_string(), node.role.to_string()),
        ("storage", storage.to_owned(), node.vm.storage.clone()),
    ]
    .into_iter()
    .filter(|(_, live, wanted)| live != wanted)
    .map(|(what, live, _)| format!("the {what} ({live}) of a live node"))
}
