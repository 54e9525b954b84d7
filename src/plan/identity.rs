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
            Standing::Ours(member) => {
                node_changes(cluster, node, member).for_each(|what| refuse(object(), what, NEW_NODE))
            }
            Standing::Foreign(vm) => {
                (vm.mark.iter().filter(|mark| mark.site == cluster.site && mark.cluster != cluster.name))
                    .for_each(|mark| refuse(whole(), renamed(mark), NEW_CLUSTER))
            }
            _ => {}
        }
        let is_its_twin =
            |old: &&Member| old.name() == node.name || (node.ip.is_some() && !old.mark.dhcp && old.mark.ip == node.ip);
        for old in facts.leavers.iter().filter(|leaver| leaver.mark.seat() != node.seat()).filter(is_its_twin) {
            let what = old.mark.vmid.map_or("the name or bare metal".into(), |vmid| format!("the vmid ({vmid})"));
            refuse(object(), format!("{what} of the live node {} at {}", old.name(), old.address()), NEW_NODE);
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
        if before.seat() != node.seat() && before.name != node.name && (node.ip.is_none() || before.ip != node.ip) {
            continue;
        }
        let changes = changes(&Mark::new(old, before), &Mark::new(new, node));
        refusals.extend(changes.map(|what| (Object::Node(node.name.clone()), cannot_change(&what, NEW_NODE))));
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

fn node_changes(cluster: &Cluster, node: &Node, member: &Member) -> impl Iterator<Item = String> + use<> {
    let (live, wanted) = (member.mark, Mark::new(cluster, node));
    // A person may move the disk, and then say so in Git.
    let volume = member.vm.and_then(|vm| vm.boot_disk()?.1.storage());
    let is_moved = live.storage != wanted.storage && volume != Some(&wanted.storage);
    changes(live, &wanted).chain(is_moved.then(|| format!("the storage ({}) of a live node", live.storage)))
}

fn changes(live: &Mark, wanted: &Mark) -> impl Iterator<Item = String> + use<> {
    let address = |mark: &Mark| mark.ip.filter(|_| !mark.dhcp).map_or("DHCP".into(), |ip| ip.to_string());
    let facets = |mark: &Mark| {
        [
            ("name", mark.node.clone()),
            ("address", address(mark)),
            ("role", mark.role.to_string()),
            ("vmid", mark.vmid.map_or("none".into(), |vmid| vmid.to_string())),
            ("Secure Boot", if mark.secure_boot { "on" } else { "off" }.into()),
        ]
    };
    let changed = facets(live).into_iter().zip(facets(wanted)).filter(|(live, wanted)| live != wanted);
    changed.map(|((what, live), _)| format!("the {what} ({live}) of a live node"))
}
