//! What the rows do to a world: commits, faults, and the planner's own steps.

use std::sync::Arc;
use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{
    AnyMark, ComponentStep, Edit, Etcd, HaResource, HaState, Halt, KubeNode, KubernetesState,
    KubernetesStep, LiveConfig, LiveVm, LocalEtcd, Machine, MachineId, Mark, MarkStep, NodeStep,
    Notes, Owner, Properties, ProxmoxStep, Restarts, Role, Seen, Step, TalosState, Unverified,
    VmId,
};
use serde_json::json;

use crate::live;
use crate::world::{CLUSTER, World};

pub const MINUTE: Duration = Duration::from_secs(60);

fn known<T>(seen: &mut Seen<T>) -> &mut T {
    match seen {
        Seen::Known(fact) => fact,
        _ => panic!("it is not known"),
    }
}

/// The parts of the live state, by a node's or plain VM's name.
impl World {
    pub fn vmid(&self, name: &str) -> VmId {
        let mut vms = self.observed.vms.values().filter_map(Seen::known);
        vms.find(|vm| vm.value("name") == Some(name)).unwrap().vmid
    }

    pub fn vm(&mut self, name: &str) -> &mut LiveVm {
        known(self.observed.vms.get_mut(&self.vmid(name)).unwrap())
    }

    pub fn mark(&mut self, name: &str) -> &mut Mark {
        self.vm(name).mark.as_mut().unwrap()
    }

    pub fn machine(&mut self, name: &str) -> &mut Machine {
        self.observed
            .machines
            .get_mut(&MachineId::Vm(self.vmid(name)))
            .unwrap()
    }

    pub fn talos(&mut self, name: &str) -> &mut TalosState {
        match self.machine(name) {
            Machine::Configured(talos) => talos,
            _ => panic!("{name} does not answer"),
        }
    }

    pub fn etcd(&mut self) -> &mut Etcd {
        known(&mut self.observed.etcd)
    }

    pub fn kubernetes(&mut self) -> &mut KubernetesState {
        known(&mut self.observed.kubernetes)
    }

    pub fn kube(&mut self, name: &str) -> &mut KubeNode {
        self.kubernetes()
            .nodes
            .iter_mut()
            .find(|kube| kube.name == name)
            .unwrap()
    }
}

/// Commits.
impl World {
    pub fn upgrade_talos(&mut self) {
        self.commit(json!({"talos": {"version": "v1.12.6"}}));
    }

    pub fn upgrade_kubernetes(&mut self) {
        self.commit(json!({"kubernetes": {"version": "1.35.0"}}));
    }

    /// It takes a power cycle.
    pub fn add_memory(&mut self, name: &str) {
        self.commit(json!({"nodes": {name: {"vm": {"memory": 8192}}}}));
    }

    /// It takes no reboot.
    pub fn add_sysctl(&mut self) {
        self.commit(json!({"talos": {"patches": {"all": [{"machine": {"sysctls": {"vm.swappiness": "1"}}}]}}}));
    }

    pub fn add_node(&mut self, name: &str, role: Role, number: u32) {
        let node = json!({"role": role, "ip": format!("192.0.2.{number}"), "vmid": 100 + number, "host": "pve3"});
        self.commit(json!({"nodes": {name: node}}));
    }

    /// With consent.
    pub fn remove_node(&mut self, name: &str) {
        self.commit(json!({"nodes": {name: null}}));
        self.options.allow_destructive = true;
    }
}

/// Faults, and what people do.
impl World {
    pub fn set(&mut self, name: &str, key: &str, value: &str) {
        self.vm(name)
            .active
            .insert(key.into(), Properties::parse(key, value));
        self.reread();
    }

    /// After an edit of a VM or its mark that the lists show too.
    pub fn reread(&mut self) {
        live::match_with(&mut self.observed, &self.desired);
    }

    pub fn hold(&mut self, name: &str) {
        self.set(name, "tags", "kedge-hold");
    }

    /// Talos does not answer, and Kubernetes has not noticed.
    pub fn silence(&mut self, name: &str) {
        *self.machine(name) = Machine::Unreachable(Problem::new("timed out"));
    }

    pub fn crash(&mut self, name: &str) {
        self.silence(name);
        self.kube(name).ready = false;
    }

    pub fn stop_vm(&mut self, name: &str) {
        self.observed
            .machines
            .remove(&MachineId::Vm(self.vmid(name)));
        self.vm(name).running = false;
    }

    pub fn break_etcd(&mut self, name: &str) {
        self.talos(name).etcd = Seen::Known(LocalEtcd::Unhealthy("no leader".into()));
    }

    /// Its Node and its etcd member stay.
    pub fn delete_vm(&mut self, name: &str) {
        let vmid = self.vmid(name);
        self.observed.machines.remove(&MachineId::Vm(vmid));
        self.observed.vms.insert(vmid, Seen::Absent);
        Arc::make_mut(&mut self.observed.proxmox_state.listed).remove(&vmid);
        self.reread();
    }

    pub fn hide_vm(&mut self, name: &str) {
        let vmid = self.vmid(name);
        self.observed.machines.remove(&MachineId::Vm(vmid));
        self.observed
            .vms
            .insert(vmid, Seen::Unknown(Problem::new("its host is down")));
    }

    pub fn lose_kubernetes(&mut self) {
        self.observed.kubernetes = Seen::Unknown(Problem::new("timed out"));
    }

    pub fn put_under_ha(&mut self, name: &str, state: HaState) {
        let notes = Notes::default().with_mark(&Owner::new("home", Some(CLUSTER)));
        let vmid = self.vmid(name);
        Arc::make_mut(&mut self.observed.proxmox_state.ha_resources).insert(
            vmid,
            HaResource {
                state,
                notes,
                group: None,
                fails_back: true,
            },
        );
    }

    /// Its VM runs, and waits for its first config.
    pub fn make_new(&mut self, name: &str) {
        *self.machine(name) = Machine::Maintenance {
            uuid: format!("uuid-{name}"),
            version: "v1.12.5".parse().ok(),
        };
        self.mark(name).joined = false;
        self.kubernetes().nodes.retain(|kube| kube.name != name);
        self.etcd().members.retain(|member| member.name != name);
    }

    /// A halt of what Git wants of it now.
    pub fn halt(&mut self, name: &str) {
        let (_, plan) = self.plans().remove(0);
        let target = plan.targets[&kedge_model::Object::Node(name.into())].clone();
        self.mark(name).halt = Some(Halt {
            target,
            reason: "it failed".into(),
            at: self.now,
        });
    }

    pub fn leave_unverified(&mut self, name: &str) {
        let unverified = Unverified {
            trial: Default::default(),
            commit: None,
            needs_ready: true,
            was_unhealthy: false,
            generation: None,
        };
        self.mark(name).unverified = Some(unverified);
    }

    /// It is on a new boot, and Kubernetes has not seen that yet.
    pub fn boot(&mut self, name: &str) {
        self.talos(name).boot_id = "second-boot".into();
    }

    pub fn register(&mut self, name: &str) {
        self.kube(name).boot_id = self.talos(name).boot_id.clone();
    }

    /// The services that its new config restarts have done so.
    pub fn restart_services(&mut self, name: &str) {
        self.talos(name).restarts = Seen::Known(Restarts {
            is_kubelet_outdated: false,
            static_pods: [].into(),
        });
    }
}

/// The planner's steps.
impl World {
    /// Makes the writes of a change's next steps. A restart is only recorded: what follows is the
    /// row's to say.
    pub fn take(&mut self, steps: usize, change: &str) {
        for _ in 0..steps {
            let planned = self.planned(change).unwrap();
            let step = self.step_of(change);
            assert_eq!(self.ask_guard(&planned), Ok(()), "{step}");
            self.write(step, planned.change.object.node().unwrap_or_default());
            self.reread();
        }
    }

    fn write(&mut self, step: Step, node: &str) {
        match step {
            Step::Mark(MarkStep::Edit { edit, .. })
            | Step::Node(NodeStep::Claim { edit, .. } | NodeStep::Restart { edit, .. })
            | Step::Proxmox(ProxmoxStep::PowerCyclePlainVm(edit)) => self.write_mark(*edit),
            Step::Mark(MarkStep::Record { edits, .. }) => {
                for edit in edits {
                    self.write_mark(edit);
                }
            }
            Step::Node(NodeStep::Reconfigure {
                record,
                node,
                config,
                ..
            }) => {
                if let Some(edit) = record {
                    self.write_mark(*edit);
                }
                let mut nodes = self.desired.nodes();
                let name = nodes
                    .find(|spec| spec.ip == Some(node))
                    .unwrap()
                    .name
                    .clone();
                drop(nodes);
                self.talos(&name).config = LiveConfig {
                    digest: config.digest(),
                    parsed: config,
                };
            }
            Step::Kubernetes(KubernetesStep::Cordon { annotation, .. }) => {
                self.kube(node).cordoned = true;
                self.kube(node).cordon_annotation = Some(annotation);
            }
            Step::Kubernetes(KubernetesStep::Uncordon { .. }) => {
                self.kube(node).cordoned = false;
                self.kube(node).cordon_annotation = None;
            }
            Step::Kubernetes(KubernetesStep::Evict { .. }) => {
                self.kube(node).pods = Some(Vec::new())
            }
            Step::Component(step) => {
                let ComponentStep { name, mark, .. } = *step;
                self.kubernetes()
                    .marks
                    .extend(mark.map(|mark| (name, Ok(mark))));
            }
            other => panic!("no row takes this step yet: {other}"),
        }
    }

    fn write_mark(&mut self, edit: Edit) {
        let vm = known(self.observed.vms.get_mut(&edit.vm().unwrap().vmid).unwrap());
        // A running VM would keep them pending.
        if !vm.running {
            vm.active.extend(edit.set);
            vm.active.retain(|key, _| !edit.delete.contains(key));
        }
        match edit.mark.unwrap() {
            AnyMark::Node(mark) => vm.mark = Some(*mark),
            AnyMark::Plain(mark) => vm.plain_mark = Some(*mark),
        }
    }
}
