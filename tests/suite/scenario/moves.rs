//! What a random schedule is made of: commits, hand edits, faults and restarts.

use kedge::model::{Role, Version};
use kedge::sim::{Fault, GuestFault, TaskKind};
use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;

use super::Lab;
use super::lab::{CLUSTER, vmid};
use super::rollouts::NEEDS_REBOOT;

#[derive(Debug, Clone)]
pub enum Move {
    BumpTalos,
    BumpKubernetes,
    ChangeMemory,
    Patch(&'static str),
    AddNode(Role),
    RemoveNode(String),
    /// Takes back every commit of the schedule but those that added or removed a node.
    Revert,
    DeleteRule,
    DeleteHaResource(String),
    Rename(String),
    Stop(String),
    Reboot(String),
    Cordon(String),
    Fail(Fault),
    Restart {
        keeps_state: bool,
    },
}

impl Move {
    pub fn pick(random: &mut Xoshiro256PlusPlus, nodes: &[String]) -> Self {
        let (node, count) = (nodes.choose(random).unwrap().clone(), random.random_range(1..6));
        let host = format!("pve{}", random.random_range(1..=3));
        let tasks = [TaskKind::Clone, TaskKind::Config, TaskKind::Start, TaskKind::Stop, TaskKind::Destroy];
        let choices = match random.random_range(0..10) {
            0..4 => vec![
                Self::BumpTalos,
                Self::BumpTalos,
                Self::BumpKubernetes,
                Self::ChangeMemory,
                Self::Patch("machine: {sysctls: {vm.swappiness: '7'}}"),
                Self::Patch(NEEDS_REBOOT),
                Self::AddNode(Role::Worker),
                Self::AddNode(Role::ControlPlane),
                Self::RemoveNode(node),
                Self::Revert,
            ],
            4 | 5 => vec![
                Self::DeleteRule,
                Self::DeleteHaResource(node.clone()),
                Self::Rename(node.clone()),
                Self::Stop(node.clone()),
                Self::Reboot(node.clone()),
                Self::Cordon(node),
            ],
            6..9 => Vec::from(
                [
                    Fault::LoseReplies { count },
                    Fault::StaleReads { count: count * 4 },
                    GuestFault::LoseTalosReplies { count }.into(),
                    GuestFault::LoseKubernetesReplies { count }.into(),
                    GuestFault::StaleKubernetesReads { count }.into(),
                    Fault::HostDown { host: host.clone() },
                    Fault::HostUp { host: host.clone() },
                    Fault::ApiUnreachable { host: random.random_bool(0.5).then_some(host) },
                    Fault::QuorumLost,
                    Fault::FailTasks { kind: *tasks.choose(random).unwrap(), count: 1 },
                    GuestFault::NodeUnreachable { node: node.clone() }.into(),
                    GuestFault::UpgradeReverts { node }.into(),
                    Fault::Clear,
                ]
                .map(Self::Fail),
            ),
            _ => vec![Self::Restart { keeps_state: random.random_bool(0.5) }],
        };
        choices.choose(random).unwrap().clone()
    }
}

/// The history of a schedule's commits.
pub struct Author {
    added: u8,
    first: (Version, Version),
    kubernetes: Version,
}

impl Author {
    pub fn new(lab: &Lab) -> Self {
        let cluster = &lab.load().unwrap().clusters["demo"];
        Self {
            added: 0,
            first: (cluster.talos.clone(), cluster.kubernetes.clone()),
            kubernetes: cluster.kubernetes.clone(),
        }
    }

    fn set_kubernetes(&mut self, lab: &mut Lab, version: Version) {
        let line = |version: &Version| format!("version: {}\n", version.to_string().trim_start_matches('v'));
        lab.change(CLUSTER, &line(&self.kubernetes), &line(&version));
        self.kubernetes = version;
    }

    /// A hand edit of something that is not there at the moment is refused, as it would be in life.
    pub fn make(&mut self, lab: &mut Lab, chosen: &Move) {
        let on_vm = |lab: &Lab, node: &str, method, path: &str, parameters: &[(&str, &str)]| {
            let vm = lab.world().vms.remove(&vmid(node)).ok_or("no such VM")?;
            lab.sim.as_root(method, &format!("/nodes/{}/qemu/{}{path}", vm.host, vmid(node)), parameters).map(drop)
        };
        let delete = |lab: &Lab, path: &str| lab.sim.as_root("DELETE", path, &[]).map(drop);
        let mut outcome = Ok(());
        match chosen {
            Move::BumpTalos => {
                let version: Version = lab.files["talos/version"].trim().parse().unwrap();
                lab.write("talos/version", &version.next_patch().to_string());
            }
            Move::BumpKubernetes => self.set_kubernetes(lab, self.kubernetes.next_patch()),
            Move::ChangeMemory if lab.files[CLUSTER].contains("memory: 4096") => {
                lab.change(CLUSTER, "memory: 4096", "memory: 6144")
            }
            Move::ChangeMemory => lab.change(CLUSTER, "memory: 6144", "memory: 4096"),
            Move::Patch(text) => lab.patch_all(text),
            // A rule that keeps VMs apart needs a host for each.
            Move::AddNode(role)
                if lab.files[CLUSTER].matches(&format!("role: {role}")).count() < lab.sim.settings().hosts =>
            {
                self.added += 1;
                lab.add_node(*role, 3 + self.added);
            }
            Move::RemoveNode(node)
                if lab.files[CLUSTER].matches(if node.contains("cp") { "-cp" } else { "-w" }).count() > 1 =>
            {
                lab.remove_node(node);
            }
            Move::AddNode(_) | Move::RemoveNode(_) => outcome = Err("the site would not be valid".into()),
            Move::Revert => {
                lab.write("talos/version", &self.first.0.to_string());
                lab.write(CLUSTER, &lab.files[CLUSTER].replace("memory: 6144", "memory: 4096"));
                self.set_kubernetes(lab, self.first.1.clone());
                lab.patch_all("");
            }
            Move::DeleteRule => outcome = delete(lab, "/cluster/ha/rules/kedge-home-demo-controlplane"),
            Move::DeleteHaResource(node) => outcome = delete(lab, &format!("/cluster/ha/resources/vm:{}", vmid(node))),
            Move::Rename(node) => outcome = on_vm(lab, node, "PUT", "/config", &[("name", "renamed")]),
            Move::Stop(node) => outcome = on_vm(lab, node, "POST", "/status/stop", &[]),
            Move::Reboot(node) => outcome = lab.sim.with_guests(|guests, now| guests.person_reboots(node, now)),
            Move::Cordon(node) => outcome = lab.sim.with_guests(|guests, now| guests.person_cordons(node, true, now)),
            Move::Fail(fault) => outcome = lab.sim.inject(fault.clone()).map_err(|problem| problem.message),
            Move::Restart { keeps_state } => {
                lab.kill();
                if !keeps_state {
                    lab.lose_state();
                }
                lab.start();
            }
        }
        lab.remark(format!("{chosen:?}{}", outcome.err().map(|why| format!(", refused: {why}")).unwrap_or_default()));
    }
}
