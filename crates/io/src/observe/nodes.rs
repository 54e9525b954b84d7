//! Finding each Talos node: in its VM, at a leased address, or on bare metal.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::machines::{self, Cache};
use crate::clients::proxmox::ProxmoxClient;
use crate::clients::talos::TalosClient;
use chrono::TimeDelta;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{Cluster, KubeNode, LiveVm, Machine, MachineId, Mark, RestartKind, Role, Stage};

/// After this long a rebooting node is waited for like any other.
const USUAL_REBOOT: TimeDelta = TimeDelta::minutes(3);

pub async fn at_its_address(
    talos: &TalosClient,
    cluster: &Cluster,
    mark: &Mark,
    cache: &mut Cache,
) -> Machine {
    let node = cluster.nodes.iter().find(|node| node.name == mark.node);
    match mark.ip {
        Some(address)
            if is_rebooting_beside_others(cluster, mark, talos.now())
                && machines::is_silent(talos, address, cache).await =>
        {
            Machine::Unreachable(Problem::new("it is rebooting"))
        }
        Some(address) => machines::read(talos, address, mark, node, cache).await,
        None => Machine::Unreachable(Problem::new("its guest agent has told no address")),
    }
}

/// Waiting out its silence in each pass would hold up the steps of the other workers.
fn is_rebooting_beside_others(cluster: &Cluster, mark: &Mark, now: Time) -> bool {
    let attempt = mark.claim.as_ref().and_then(|claim| claim.attempt.as_ref());
    cluster.workers_at_once() > 1
        && mark.role == Role::Worker
        && attempt
            .is_some_and(|it| it.kind != RestartKind::Install && (now - it.at).abs() < USUAL_REBOOT)
}

/// Without the guest agent's port, its service keeps a boot from ending, although all else runs.
/// Such a node is drained and missed like any that runs, so that a rollout can give each its port
/// in turn.
pub fn note_missing_agent_port(cluster: &Cluster, vm: &LiveVm, machine: &mut Machine) {
    let Machine::Configured(talos) = machine else {
        return;
    };
    let declared = cluster.guests().find(|guest| guest.vmid == vm.vmid);
    let is_off_in_git = declared.is_some_and(|guest| guest.turns_agent_off());
    let has_port = matches!(vm.value("agent"), Some("1" | "on" | "yes" | "true"));
    if !has_port
        && !is_off_in_git
        && matches!(&talos.pending_services[..], [only] if only.waits_for_agent_port())
    {
        talos.stage = Stage::Running;
        talos.pending_services.clear();
        talos.lacks_agent_port = true;
    }
}

/// A lease can pass to another machine, so what answers must prove to be this VM. If it does not,
/// this also gives the address that the guest agent tells.
pub async fn confirm_lease(
    proxmox: &ProxmoxClient,
    talos: &TalosClient,
    cluster: &Cluster,
    vm: &LiveVm,
    mark: &Mark,
    found: Machine,
) -> (Machine, Option<Ipv4Addr>) {
    let uuid = match (&found, mark.ip) {
        (Machine::Maintenance { uuid, .. }, _) => Ok(uuid.clone()),
        (Machine::Configured(_), Some(address)) => {
            talos.node(address).uuid().await.map_err(Problem::from)
        }
        (Machine::Unreachable(why), _) => Err(why.clone()),
        _ => Ok(String::new()),
    };
    let why = match uuid {
        Ok(uuid) if vm.uuid().is_some_and(|own| own.eq_ignore_ascii_case(&uuid)) => {
            return (found, None);
        }
        Ok(_) => Problem::new("another machine has its last address"),
        Err(why) => why,
    };
    match proxmox.guest_addresses(vm).await {
        Ok(addresses) if addresses.iter().any(|address| Some(*address) == mark.ip) => {
            (Machine::Unreachable(why), None)
        }
        Ok(addresses) => (
            Machine::Unreachable(why),
            addresses
                .into_iter()
                .find(|it| Some(*it) != cluster.network.vip),
        ),
        Err(error) if mark.ip.is_none() => (Machine::Unreachable(error.into()), None),
        Err(_) => (Machine::Unreachable(why), None),
    }
}

/// The node that Git has in this VM, if it answers to the cluster's certificate and proves to run
/// there.
pub async fn in_unmarked(
    proxmox: &ProxmoxClient,
    talos: &TalosClient,
    cluster: &Cluster,
    vm: &LiveVm,
    cache: &mut Cache,
) -> Option<(Mark, Machine)> {
    let node = cluster
        .nodes
        .iter()
        .find(|node| node.machine_id() == MachineId::Vm(vm.vmid))?;
    let address = match node.ip {
        Some(address) => address,
        None => proxmox
            .guest_addresses(vm)
            .await
            .ok()?
            .into_iter()
            .find(|it| Some(*it) != cluster.network.vip)?,
    };
    let hardware_ids = talos.node(address).hardware_ids().await.ok()?;
    if hardware_ids.match_score(vm) == 0 {
        return None;
    }
    let mark = Mark {
        ip: Some(address),
        ..Mark::new(cluster, node)
    };
    let machine = machines::read(talos, address, &mark, Some(node), cache).await;
    matches!(machine, Machine::Configured(_)).then_some((mark, machine))
}

/// The journal's marks, and new ones for the bare metal that it does not know.
pub fn metal(cluster: &Cluster, mut stored: BTreeMap<String, Mark>) -> BTreeMap<String, Mark> {
    for node in cluster.nodes.iter().filter(|node| node.vm.is_none()) {
        stored
            .entry(node.name.clone())
            .or_insert_with(|| Mark::new(cluster, node));
    }
    stored
}

/// Takes the copies on the Nodes where they are newer, as they are once the journal is lost.
pub fn update_metal(marks: &mut BTreeMap<String, Mark>, cluster: &Cluster, nodes: &[KubeNode]) {
    let copies = nodes.iter().filter_map(|node| {
        node.mark
            .as_deref()
            .filter(|mark| mark.ip.is_some_and(|ip| node.addresses.contains(&ip)))
    });
    for copy in copies.filter(|copy| copy.is_of(cluster) && copy.vmid.is_none()) {
        if marks
            .get(&copy.node)
            .is_none_or(|known| known.serial < copy.serial)
        {
            marks.insert(copy.node.clone(), copy.clone());
        }
    }
}

/// The address of a control plane that should be in a VM, and that has the cluster's certificate.
pub async fn answering_control_plane(talos: &TalosClient, cluster: &Cluster) -> Option<Ipv4Addr> {
    let addresses = cluster
        .control_planes()
        .filter(|node| node.vm.is_some())
        .filter_map(|node| node.ip);
    let probes = addresses
        .map(|address| async move { talos.node(address).boot_id().await.ok().map(|_| address) });
    futures::future::join_all(probes.collect::<Vec<_>>())
        .await
        .into_iter()
        .flatten()
        .next()
}
