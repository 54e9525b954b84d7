//! Makes the moves of a random schedule in a lab.

use std::collections::{BTreeMap, BTreeSet};

use chrono::Timelike;
use kedge::orders::Request;
use kedge_model::{Chore, Version};
use kedge_sim::{Backup, GuestFault};

use super::Lab;
use super::chores::request;
use super::halts::budget;
use super::hosts::SITE;
use super::lab::{CLUSTER, vmid};
use super::moves::Move;
use super::pods::bare_pod;
use super::user_data::{DATA, SECRET};

/// A setting that breaks a service, for as long as the fault stands.
const BAD_PATCH: &str = "machine: {sysctls: {vm.poison: '1'}}";
const KUBELET_FLAG: &str = "machine: {kubelet: {extraArgs: {some-flag: '1'}}}";
const PLAIN_VM: &str = "vms: {dns: {vmid: 301, image: IMAGE, storage: ceph, memory: MEMORY, nics: {net0: {bridge: vmbr0, ip: 192.0.2.1/24}}}}";
const APP: &str = "vms: {app: {vmid: 300, image: IMAGE, storage: ceph, memory: 1024, agent: true, userData: vms/data.yaml, nics: {net0: {bridge: vmbr0, ip: 192.0.2.11/24}}}}";
pub const APP_VMID: u32 = 300;

/// The history of a schedule's commits.
pub struct Author {
    added: u8,
    first: (Version, Version),
    kubernetes: Version,
    removed: Vec<String>,
    /// The latest of each node.
    backups: BTreeMap<String, Backup>,
    held: Vec<String>,
    maintained: BTreeSet<String>,
    plain_vms: usize,
}

impl Author {
    pub fn new(lab: &Lab) -> Self {
        let cluster = &lab.load().unwrap().clusters["demo"];
        let mut author = Self {
            removed: Vec::new(),
            backups: BTreeMap::new(),
            held: Vec::new(),
            maintained: BTreeSet::new(),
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
        for host in self.maintained.clone() {
            self.make(lab, &Move::Maintenance(host));
        }
        if !lab.object("PodDisruptionBudget", "keep-web").is_null() {
            budget(lab, 100);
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
        let ask = |lab: &Lab, request| lab.ask(&request).map_err(|problem| problem.message);
        let mut outcome = Ok(());
        match chosen {
            Move::BumpTalos => {
                let version: Version = lab.files["talos/version"].trim().parse().unwrap();
                lab.write("talos/version", &version.next_patch().to_string());
            }
            Move::BumpTalosTwice => {
                self.make(lab, &Move::BumpTalos);
                self.make(lab, &Move::BumpTalos);
            }
            Move::Maintenance(host) => {
                if !self.maintained.remove(host) {
                    self.maintained.insert(host.clone());
                }
                lab.maintain(&Vec::from_iter(self.maintained.clone()).join(", "));
            }
            Move::ChangeStorage if lab.files[CLUSTER].contains("storage: ceph") => {
                lab.change(CLUSTER, "storage: ceph", "storage: fast")
            }
            Move::ChangeStorage => lab.change(CLUSTER, "storage: fast", "storage: ceph"),
            Move::Order(chore, node) => {
                let is_agreed = *chore == Chore::Reboot;
                outcome = ask(
                    lab,
                    Request {
                        is_agreed,
                        ..request(*chore, &[node])
                    },
                );
            }
            Move::Cancel(chore, node) => {
                outcome = ask(
                    lab,
                    Request {
                        cancels: true,
                        ..request(*chore, &[node])
                    },
                );
            }
            Move::RebootCluster => {
                let cluster = Some("demo".into());
                outcome = ask(
                    lab,
                    Request {
                        cluster,
                        ..request(Chore::Reboot, &[])
                    },
                );
            }
            Move::Hang(node) => {
                if !lab.files[CLUSTER].contains("repair:") {
                    lab.policy("repair: {after: 20s}");
                }
                lab.inject(GuestFault::NodeHangs { node: node.clone() });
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
            Move::App if !lab.files[SITE].contains("app:") => {
                if !lab.files.contains_key(DATA) {
                    lab.set_token("marker-token-of-the-app");
                    lab.write(DATA, SECRET);
                }
                lab.share(APP);
            }
            Move::App if lab.files[SITE].contains(".11/24") => lab.change(SITE, ".11/24", ".12/24"),
            Move::App => lab.share(""),
            Move::ChangeUserData if lab.files.contains_key(DATA) => {
                lab.change(DATA, "/etc/", "/etc/x")
            }
            Move::ChangeUserData => outcome = Err("there is none".into()),
            Move::ReplaceApp => {
                let is_agreed = false;
                outcome = ask(
                    lab,
                    Request {
                        is_agreed,
                        ..request(Chore::Replace, &["app"])
                    },
                );
            }
            Move::StopApp => {
                let vm = lab
                    .world()
                    .vms
                    .remove(&APP_VMID)
                    .ok_or("no such VM".to_owned());
                let stop = |host| format!("/nodes/{host}/qemu/{APP_VMID}/status/stop");
                outcome = vm.and_then(|vm| lab.sim.as_root("POST", &stop(vm.host), &[]).map(drop));
            }
            Move::Budget(unavailable) => budget(lab, *unavailable),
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
