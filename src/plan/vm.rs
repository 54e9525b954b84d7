//! Creating and starting VMs, and the settings that change without a reboot.

use super::bootstrap::{self, Life};
use super::facts::{Facts, Member, Standing};
use super::{settings, versions};
use crate::model::*;
use crate::problem::Problem;

pub fn plan(facts: &Facts, plan: &mut Plan) {
    for (node, standing) in &facts.slots {
        let change = match standing {
            Standing::Missing => {
                let next = clone(facts, node).unwrap_or_else(|problem| plan.refuse(node.vm_object(), problem));
                Some(create(facts, node, next))
            }
            Standing::Cloning => Some(create(facts, node, Blocker::Progress.because("the clone task is running"))),
            Standing::Leaving => Some(create(facts, node, Blocker::Turn.because("its removal ends first"))),
            Standing::Ours(member) => {
                check_disk(node, member, plan);
                let change = if member.vm.running { update(facts, node, member) } else { start(facts, node, member) };
                change.map(|change| Change { next: member.held().map_or(change.next, Next::Waits), ..change })
            }
            Standing::Unknown(_) | Standing::Foreign(_) => None,
        };
        plan.changes.extend(change);
    }
}

/// Whether a missing VM was there once, as far as can be told.
pub fn was_lost(facts: &Facts, node: &Node) -> bool {
    let is_registered =
        |kubernetes: &Kubernetes| kubernetes.nodes.iter().any(|known| known.addresses.contains(&node.ip));
    facts.life != Life::Unborn
        && (facts.controls.record.settled.contains_key(&node.vm_object().to_string())
            || facts.etcd_member(node.ip).is_some()
            || facts.kubernetes().map_or(facts.members().any(|member| member.mark.joined), is_registered))
}

fn create(facts: &Facts, node: &Node, next: Next) -> Change {
    let vm = &node.vm;
    let mut fields = vec![
        Field::added("host", &node.host),
        Field::added("template", vm.template),
        Field::added("storage", &vm.storage),
    ];
    fields.extend(vm.disk_gib.map(|gib| Field::added("disk", format!("{gib} GiB"))));
    let declared = settings::hardware(facts.cluster, node).into_iter().chain(settings::immediate(facts.cluster, node));
    fields.extend(declared.filter(|(key, _)| key != "name").map(|(key, value)| Field::added(key, value)));
    let lost = matches!(facts.observed.vms[&node.vmid], Seen::Absent) && was_lost(facts, node);
    Change::safe(node.vm_object(), Action::Create, fields, next).caused_by(if lost {
        Cause::Drift
    } else {
        Cause::Commit
    })
}

fn clone(facts: &Facts, node: &Node) -> Result<Next, Problem> {
    let (cluster, estate) = (facts.cluster, &facts.observed.estate);
    let template = estate.listed.get(&node.vm.template).filter(|template| !template.container).ok_or_else(|| {
        let problem = Problem::new(format!("there is no template {}, or the token cannot see it", node.vm.template));
        problem.hint("make it from a Talos nocloud image, or correct `vm.template`")
    })?;
    if !estate.hosts.contains_key(&node.host) {
        let hosts = estate.hosts.keys().map(String::as_str);
        return Err(Problem::new(format!("Proxmox has no host {}", node.host)).suggest(&node.host, hosts));
    }
    if let Some(wait) = obstacle(facts, node) {
        return Ok(wait);
    }
    if let Some(host) = [&node.host, &template.host].into_iter().find(|host| estate.hosts.get(*host) != Some(&true)) {
        return Ok(Blocker::Health.because(format!("the host {host} is offline")));
    }
    let mark = Mark {
        format: MARK_FORMAT,
        site: cluster.site.clone(),
        cluster: cluster.name.clone(),
        node: node.name.clone(),
        vmid: node.vmid,
        role: node.role,
        ip: node.ip,
        storage: node.vm.storage.clone(),
        endpoint: cluster.network.endpoint.clone(),
        secrets: cluster.bundle_fingerprint.clone(),
        contract: facts.members().map(|member| member.mark.contract).next().unwrap_or(cluster.contract),
        kubernetes: versions::settled(facts),
        upgrading_to: facts.members().find_map(|member| member.mark.upgrading_to.clone()),
        cloud_init: settings::cloud_init_text(cluster, node),
        bootstrap: bootstrap::record_for_new(facts, node),
        joined: false,
        claim: None,
        halt: None,
        leaving: false,
    };
    let (host, template_host) = (node.host.clone(), template.host.clone());
    Ok(Step::CloneVm { template: node.vm.template, template_host, host, mark: Box::new(mark) }.into())
}

fn obstacle(facts: &Facts, node: &Node) -> Option<Next> {
    let mut listed = facts.observed.estate.listed.iter();
    if let Some((vmid, _)) = listed.find(|(_, guest)| guest.unread && guest.name.as_ref() == Some(&node.name)) {
        return Some(Blocker::Health.because(format!("VM {vmid} has this name, and cannot be read")));
    }
    let waits = || match node.role {
        Role::ControlPlane => bootstrap::room_for_control_plane(facts, node),
        Role::Worker => facts.grace(&(node.vm_object(), Action::Create)).filter(|_| was_lost(facts, node)),
    };
    facts.course.frozen().or_else(waits)
}

/// A stopped VM takes all its settings before it starts, since nothing is disrupted by that.
fn start(facts: &Facts, node: &Node, member: &Member) -> Option<Change> {
    let cycling =
        member.mark.claim.iter().flat_map(|claim| &claim.attempt).any(|attempt| attempt.act == Act::PowerCycle);
    if cycling && member.mark.halt.is_none() {
        return None;
    }
    let (cluster, vm) = (facts.cluster, member.vm);
    let wanted = settings::immediate(cluster, node).into_iter().chain(settings::hardware(cluster, node)).collect();
    let settings::Differences { mut set, mut fields } = settings::differences(wanted, vm);
    if !vm.active.values().any(|value| value.get("").is_some_and(|volume| volume.contains("cloudinit"))) {
        let free = ["ide2", "ide0", "ide3", "ide1"].into_iter().find(|slot| !vm.active.contains_key(*slot));
        set.extend(free.map(|slot| (slot.to_owned(), Properties::plain(format!("{}:cloudinit", node.vm.storage)))));
    }
    let cloud_init = settings::cloud_init_text(cluster, node);
    let next = if member.ha.is_some_and(|ha| ha.state == "started") {
        Blocker::Progress.because("the HA manager is starting it")
    } else if let Some(grace) = facts.grace(&(node.vm_object(), Action::Start)).filter(|_| member.mark.joined) {
        grace
    } else if !set.is_empty() || member.mark.cloud_init != cloud_init {
        let edit = Edit { set, ..member.edit(|mark| mark.cloud_init = cloud_init) };
        Step::EditVm { edit: Box::new(edit), purpose: "set the hardware and address" }.into()
    } else {
        growth(node, member).map_or(Step::StartVm(vm.into()), |(_, step)| step).into()
    };
    if !member.mark.joined {
        return Some(create(facts, node, next));
    }
    fields.insert(0, Field::new("status", Some("stopped"), "running"));
    Some(Change::safe(node.vm_object(), Action::Start, fields, next).caused_by(Cause::Drift))
}

fn update(facts: &Facts, node: &Node, member: &Member) -> Option<Change> {
    let settings::Differences { set, mut fields } =
        settings::differences(settings::immediate(facts.cluster, node), member.vm);
    let spoilt = settings::spoilt_by_pending(&settings::hardware(facts.cluster, node), member.vm);
    fields.extend(spoilt.iter().map(|(key, value)| {
        Field::removed(format!("pending {key}"), value.map_or("deletion".into(), ToString::to_string))
    }));
    let edit =
        Edit { vm: member.vm.into(), mark: None, set, revert: spoilt.iter().map(|(key, _)| (*key).clone()).collect() };
    let edit = (!fields.is_empty()).then(|| Step::EditVm { edit: Box::new(edit), purpose: "set the VM's config" });
    let (field, resize) = growth(node, member).unzip();
    fields.extend(field);
    Some(Change::safe(node.vm_object(), Action::Update, fields, edit.or(resize)?.into()))
}

/// The boot disk's key, its size in bytes, and the size in GiB that Git wants.
fn disk_size<'a>(node: &Node, member: &Member<'a>) -> Option<(&'a str, u64, u64)> {
    let (key, disk) = member.vm.boot_disk()?;
    Some((key, disk.bytes()?, node.vm.disk_gib?))
}

fn growth(node: &Node, member: &Member) -> Option<(Field, Step)> {
    let (key, bytes, gib) = disk_size(node, member).filter(|(_, bytes, gib)| *bytes < gib << 30)?;
    let field = Field::new("disk", Some(format!("{} GiB", bytes >> 30)), format!("{gib} GiB"));
    Some((field, Step::ResizeDisk { vm: member.vm.into(), disk: key.to_owned(), gib }))
}

fn check_disk(node: &Node, member: &Member, plan: &mut Plan) {
    if let Some((key, bytes, gib)) = disk_size(node, member).filter(|(_, bytes, gib)| bytes >> 30 > *gib) {
        let problem = Problem::new(format!("{key} holds {} GiB, and cannot shrink to {gib}", bytes >> 30));
        plan.find(
            FindingKind::Refused,
            node.vm_object(),
            problem.hint("raise `vm.disk`, or add a smaller node and remove this one"),
        );
    }
}
