//! What a random schedule is made of: commits, hand edits, orders, faults and restarts.

use std::collections::BTreeMap;

use chrono::Timelike;
use kedge_model::{Role, Version};
use kedge_sim::guests::Service;
use kedge_sim::{Backup, Fault, GuestFault, TaskKind};
use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;

use super::Lab;
use super::lab::{CLUSTER, vmid};
use super::pods::bare_pod;
use super::rollouts::NEEDS_REBOOT;

/// A setting that breaks a service, for as long as the fault stands.
const BAD_PATCH: &str = "machine: {sysctls: {vm.poison: '1'}}";
const KUBELET_FLAG: &str = "machine: {kubelet: {extraArgs: {some-flag: '1'}}}";
const PLAIN_VM: &str = "vms: {dns: {vmid: 301, image: IMAGE, storage: ceph, memory: MEMORY, nics: {net0: {bridge: vmbr0, ip: 192.0.2.1/24}}}}";
const PRIVILEGES: [&str; 5] = [
    "VM.Config.Options",
    "VM.PowerMgmt",
    "VM.Audit",
    "VM.Allocate",
    "Sys.Console",
];

#[derive(Debug, Clone)]
pub enum Move {
    BumpTalos,
    BumpKubernetes,
    ChangeMemory,
    Patch(&'static str),
    BadPatch(Service),
    /// A flag for the kubelet, which restarts it.
    KubeletFlag,
    AddNode(Role),
    RemoveNode(String),
    /// Declares again the node that was removed last.
    RevertRemoval,
    /// A window that opens in so many minutes, for five.
    Window(u32),
    AskForApprovals,
    /// Adds the components, changes one, or removes one, whichever is next.
    Components,
    /// The same for a plain VM.
    PlainVm,
    /// Takes back every commit of the schedule but those that added or removed a node.
    Revert,
    DeleteRule,
    DeleteHaResource(String),
    Rename(String),
    Stop(String),
    Reboot(String),
    Cordon(String),
    /// Tags a VM `kedge-hold`, or takes the tag off.
    Hold(String),
    BarePod(String),
    BackUp,
    Restore(String),
    Pause,
    Resume,
    /// Sets kedge's clock wrong by so many seconds.
    Skew(i64),
    Fail(Fault),
    Restart {
        keeps_state: bool,
    },
}

impl Move {
    pub fn pick(random: &mut Xoshiro256PlusPlus, nodes: &[String]) -> Self {
        let (node, count) = (
            nodes.choose(random).unwrap().clone(),
            random.random_range(1..6),
        );
        let host = format!("pve{}", random.random_range(1..=3));
        let tasks = [
            TaskKind::Clone,
            TaskKind::Config,
            TaskKind::Start,
            TaskKind::Stop,
            TaskKind::Destroy,
        ];
        let choices = match random.random_range(0..16) {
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
                    Fault::ApiUnreachable {
                        host: random.random_bool(0.5).then_some(host),
                    },
                    Fault::QuorumLost,
                    Fault::FailTasks {
                        kind: *tasks.choose(random).unwrap(),
                        count: 1,
                    },
                    GuestFault::NodeUnreachable { node: node.clone() }.into(),
                    GuestFault::UpgradeReverts { node }.into(),
                    Fault::Clear,
                ]
                .map(Self::Fail),
            ),
            9 => vec![Self::Restart {
                keeps_state: random.random_bool(0.5),
            }],
            10 | 11 => vec![
                Self::BadPatch(Service::Etcd),
                Self::BadPatch(Service::Kubelet),
                Self::BadPatch(Service::ApiServer),
                Self::KubeletFlag,
                Self::Components,
                Self::PlainVm,
                Self::RevertRemoval,
            ],
            12 | 13 => vec![
                Self::Pause,
                Self::Resume,
                Self::Resume,
                Self::Window(count * 3 - 3),
                Self::AskForApprovals,
                Self::Hold(node.clone()),
                Self::Fail(Fault::RevokePrivilege {
                    privilege: (*PRIVILEGES.choose(random).unwrap()).into(),
                }),
            ],
            _ => vec![
                Self::BackUp,
                Self::Restore(node.clone()),
                Self::Restore(node.clone()),
                Self::BarePod(node),
                Self::Skew(*[-7200, 0, 90, 7200].choose(random).unwrap()),
            ],
        };
        choices.choose(random).unwrap().clone()
    }
}

/// The history of a schedule's commits.
pub struct Author {
    added: u8,
    first: (Version, Version),
    kubernetes: Version,
    removed: Vec<String>,
    /// The latest of each node.
    backups: BTreeMap<String, Backup>,
    held: Vec<String>,
    plain_vms: usize,
}

impl Author {
    pub fn new(lab: &Lab) -> Self {
        let cluster = &lab.load().unwrap().clusters["demo"];
        let mut author = Self {
            removed: Vec::new(),
            backups: BTreeMap::new(),
            held: Vec::new(),
            plain_vms: 0,
            added: 0,
            first: (cluster.talos.clone(), cluster.kubernetes.clone()),
            kubernetes: cluster.kubernetes.clone(),
        };
        author.back_up(lab, |_| true);
        author
    }

    /// Of the nodes that have joined, and whose notes pass.
    pub fn back_up(&mut self, lab: &Lab, passes: impl Fn(&str) -> bool) {
        for (id, vm) in lab.world().vms {
            let notes = vm
                .config
                .get("description")
                .filter(|notes| notes.contains("\"joined\"") && passes(notes));
            let node = notes.and_then(|notes| notes.split("\"node\":\"").nth(1)?.split('"').next());
            self.backups
                .extend(node.map(String::from).zip(lab.sim.back_up(id)));
        }
    }

    /// Takes off every brake that the schedule has put on.
    pub fn let_go(&mut self, lab: &mut Lab) {
        for node in self.held.clone() {
            self.make(lab, &Move::Hold(node));
        }
        self.set_window(lab, None);
        lab.skew_clock(0);
        if lab.is_paused() {
            lab.resume();
        }
    }

    fn set_window(&self, lab: &mut Lab, window: Option<String>) {
        let rest: String = lab.files[CLUSTER]
            .split_inclusive('\n')
            .filter(|line| !line.starts_with("  window:"))
            .collect();
        let line = window
            .map(|window| format!("  window: {window}\n"))
            .unwrap_or_default();
        lab.write(
            CLUSTER,
            &rest.replace("policy:\n", &format!("policy:\n{line}")),
        );
    }

    fn set_kubernetes(&mut self, lab: &mut Lab, version: Version) {
        let line = |version: &Version| {
            format!("version: {}\n", version.to_string().trim_start_matches('v'))
        };
        lab.change(CLUSTER, &line(&self.kubernetes), &line(&version));
        self.kubernetes = version;
    }

    /// A hand edit of something that is not there at the moment is refused, as it would be in life.
    pub fn make(&mut self, lab: &mut Lab, chosen: &Move) {
        let on_vm = |lab: &Lab, node: &str, method, path: &str, parameters: &[(&str, &str)]| {
            let vm = lab.world().vms.remove(&vmid(node)).ok_or("no such VM")?;
            lab.sim
                .as_root(
                    method,
                    &format!("/nodes/{}/qemu/{}{path}", vm.host, vmid(node)),
                    parameters,
                )
                .map(drop)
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
            Move::BadPatch(service) => {
                lab.inject(GuestFault::UnhealthyWithConfig {
                    service: *service,
                    text: "vm.poison".into(),
                    node: None,
                });
                lab.patch_all(BAD_PATCH);
            }
            Move::KubeletFlag if lab.files[CLUSTER].contains("contract: v1.14") => {
                lab.patch_all(super::bad_configs::KUBELET_FLAG)
            }
            Move::KubeletFlag => lab.patch_all(KUBELET_FLAG),
            Move::Window(minutes) => {
                let opens = lab.clock.now() + chrono::TimeDelta::minutes((*minutes).into());
                self.set_window(
                    lab,
                    Some(format!(
                        "{{start: '{} {} * * *', duration: 5m}}",
                        opens.minute(),
                        opens.hour()
                    )),
                );
            }
            Move::AskForApprovals if lab.files[CLUSTER].contains("approve:") => {
                outcome = Err("it does already".into())
            }
            Move::AskForApprovals => lab.policy("approve: disruptive"),
            Move::Components if !lab.files[CLUSTER].contains("components:") => {
                super::components::declare(lab)
            }
            Move::Components if lab.files["k8s/store/store.yaml"].contains("store:1") => {
                lab.change("k8s/store/store.yaml", "store:1", "store:2");
            }
            Move::Components => lab.write(
                CLUSTER,
                &lab.files[CLUSTER].replace("[shop, store]", "[store]"),
            ),
            Move::PlainVm => {
                let memory = ["1024", "2048"].get(self.plain_vms % 3);
                lab.share(
                    &memory
                        .map(|memory| PLAIN_VM.replace("MEMORY", memory))
                        .unwrap_or_default(),
                );
                self.plain_vms += 1;
            }
            Move::RevertRemoval => match self.removed.pop() {
                Some(line)
                    if lab.files[CLUSTER]
                        .matches(if line.contains("-cp") { "-cp" } else { "-w" })
                        .count()
                        < lab.sim.settings().hosts =>
                {
                    lab.write(CLUSTER, &format!("{}{line}\n", lab.files[CLUSTER]));
                }
                _ => outcome = Err("there is no node to bring back, or no room".into()),
            },
            Move::Hold(node) if self.held.contains(node) => {
                outcome = on_vm(lab, node, "PUT", "/config", &[("delete", "tags")]);
                self.held.retain(|held| held != node || outcome.is_err());
            }
            Move::Hold(node) => {
                outcome = on_vm(lab, node, "PUT", "/config", &[("tags", "kedge-hold")]);
                self.held.extend(outcome.is_ok().then(|| node.clone()));
            }
            Move::BarePod(node) => {
                let pod = bare_pod(&format!("by-hand-{}", lab.clock.now().timestamp()), node);
                let is_schedulable = lab
                    .world()
                    .guests
                    .nodes
                    .get(node)
                    .is_some_and(|node| node.ready && !node.cordoned);
                outcome = if is_schedulable {
                    lab.sim
                        .with_guests(|guests, now| guests.person_puts("demo", pod, now))
                } else {
                    Err("the node takes no pods".into())
                };
            }
            Move::BackUp => self.back_up(lab, |_| true),
            Move::Restore(node) => {
                outcome = self
                    .backups
                    .get(node)
                    .ok_or("there is no backup".into())
                    .and_then(|it| lab.sim.restore(it.clone()));
                // A halt in the mark that it replaces is gone.
                lab.witness()
                    .declare(|declared| drop(declared.halted_at.take_if(|halted| halted == node)));
            }
            Move::Pause => lab.pause(),
            Move::Resume => lab.resume(),
            Move::Skew(seconds) => lab.skew_clock(*seconds),
            // A rule that keeps VMs apart needs a host for each.
            Move::AddNode(role)
                if lab.files[CLUSTER].matches(&format!("role: {role}")).count()
                    < lab.sim.settings().hosts =>
            {
                self.added += 1;
                lab.add_node(*role, 3 + self.added);
            }
            Move::RemoveNode(node)
                if lab.files[CLUSTER]
                    .matches(if node.contains("cp") { "-cp" } else { "-w" })
                    .count()
                    > 1 =>
            {
                self.removed.extend(
                    lab.files[CLUSTER]
                        .lines()
                        .find(|line| line.starts_with(&format!("  {node}:")))
                        .map(String::from),
                );
                lab.remove_node(node);
            }
            Move::AddNode(_) | Move::RemoveNode(_) => {
                outcome = Err("the site would not be valid".into())
            }
            Move::Revert => {
                lab.write("talos/version", &self.first.0.to_string());
                lab.write(
                    CLUSTER,
                    &lab.files[CLUSTER].replace("memory: 6144", "memory: 4096"),
                );
                self.set_kubernetes(lab, self.first.1.clone());
                lab.patch_all("");
            }
            Move::DeleteRule => {
                outcome = delete(lab, "/cluster/ha/rules/kedge-home-demo-controlplane")
            }
            Move::DeleteHaResource(node) => {
                outcome = delete(lab, &format!("/cluster/ha/resources/vm:{}", vmid(node)))
            }
            Move::Rename(node) => {
                outcome = on_vm(lab, node, "PUT", "/config", &[("name", "renamed")])
            }
            Move::Stop(node) => outcome = on_vm(lab, node, "POST", "/status/stop", &[]),
            Move::Reboot(node) => {
                outcome = lab
                    .sim
                    .with_guests(|guests, now| guests.person_reboots(node, now))
            }
            Move::Cordon(node) => {
                outcome = lab
                    .sim
                    .with_guests(|guests, now| guests.person_cordons(node, true, now))
            }
            Move::Fail(fault) => {
                outcome = lab
                    .sim
                    .inject(fault.clone())
                    .map_err(|problem| problem.message)
            }
            Move::Restart { keeps_state } => {
                lab.kill();
                if !keeps_state {
                    lab.lose_state();
                }
                lab.start();
            }
        }
        lab.remark(format!(
            "{chosen:?}{}",
            outcome
                .err()
                .map(|why| format!(", refused: {why}"))
                .unwrap_or_default()
        ));
    }
}
