//! A seeded walk that mixes commits, faults and the planner's own steps. `KEDGE_WALKS=2000` takes
//! more of them.

use std::sync::Arc;

use kedge_base::problem::Problem;
use kedge_machineconfig::KubeComponent;
use kedge_model::{
    EtcdStep, HaState, KubernetesStep, LiveConfig, LocalEtcd, Machine, MachineId, MarkStep,
    NodeStep, Pod, PodOwner, ProxmoxStep, Restarts, Seen, Stage, Step,
};
use serde_json::json;

use crate::edits::MINUTE;
use crate::world::{CLUSTER, World};

use super::states::{
    in_maintenance, kube, mark, move_to_dhcp, move_to_metal, set_learner, set_ready, talos, write,
};
use super::{NODES, permitted_steps};

#[test]
fn the_guard_permits_every_step_of_a_random_walk() {
    let walks = std::env::var("KEDGE_WALKS").map_or(10, |count| count.parse().unwrap());
    let mut failures = Vec::new();
    for seed in 0..walks {
        let mut walk = Walk::new(seed);
        if let Err(refusal) = walk.run() {
            failures.push(format!("seed {seed}: {refusal}\n  {}", walk.log.join(", ")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

struct Walk {
    /// Its etcd and Kubernetes are known even while the observer could not read them.
    world: World,
    random: u64,
    is_kubernetes_lost: bool,
    has_cni: bool,
    log: Vec<String>,
}

impl Walk {
    fn new(seed: u64) -> Self {
        Self {
            world: World::healthy(),
            random: seed,
            is_kubernetes_lost: false,
            has_cni: true,
            log: Vec::new(),
        }
    }

    /// SplitMix64.
    fn below(&mut self, limit: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut mixed = self.random;
        mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % limit as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn run(&mut self) -> Result<(), String> {
        self.choose_site();
        self.commit();
        for _ in 0..40 {
            match self.below(20) {
                0 => self.commit(),
                1..=3 => self.fault(),
                4..=5 => self.operate(),
                6..=9 => self.recover(),
                _ => {}
            }
            self.pass()?;
        }
        Ok(())
    }

    fn choose_site(&mut self) {
        self.world.options.allow_destructive = true;
        self.world.options.allow_disruptive = true;
        let site = self.pick(&["plain", "one", "two", "metal", "dhcp", "no cni"]);
        self.log.push(site.into());
        let world = &mut self.world;
        match site {
            "one" | "two" => {
                let mut patch = json!({"nodes": {"cp3": null}, "policy": {"allowDowntime": true}});
                if site == "one" {
                    patch["nodes"]["cp2"] = json!(null);
                }
                world.commit(patch);
                world.converge();
            }
            "metal" => move_to_metal(world, &["cp1", "w1"]),
            "dhcp" => move_to_dhcp(world, &["cp1", "w1", "w2"]),
            "no cni" => {
                self.has_cni = false;
                for name in NODES {
                    set_ready(world, name, false);
                }
            }
            _ => {}
        }
    }

    fn commit(&mut self) {
        let kubelet = json!({"machine": {"kubelet": {"extraArgs": {"v": "2"}}}});
        let sysctl = json!({"machine": {"sysctls": {"vm.swappiness": "1"}}});
        let window = json!({"start": "0 2 * * sun", "duration": "4h"});
        let cluster = &self.world.desired.clusters[CLUSTER];
        let is_last = cluster.control_planes().count() == 1;
        let removed = self.pick(&NODES[if is_last { 3 } else { 0 }..]);
        let patches = [
            json!({"talos": {"version": "v1.12.6"}}),
            json!({"talos": {"version": "v1.12.5", "patches": null}}),
            json!({"kubernetes": {"version": "1.35.0"}}),
            json!({"kubernetes": {"version": "1.34.1"}}),
            json!({"talos": {"patches": {"all": [kubelet]}}}),
            json!({"talos": {"patches": {"all": [sysctl]}}}),
            json!({"vm": {"memory": 8192}}),
            json!({"nodes": {removed: null}}),
            json!({"nodes": {removed: null}, "talos": {"version": "v1.12.6"}}),
            json!({"talos": {"version": "v1.12.6"}, "policy": {"window": window, "approve": "disruptive"}}),
            json!({"talos": {"patches": {"all": [kubelet]}}, "policy": {"window": window, "approve": "disruptive"}}),
            json!({"talos": {"patches": {"all": [sysctl]}}, "policy": {"mode": {"proxmox": "observe"}}}),
        ];
        let patch = patches[self.below(patches.len())].clone();
        self.log.push(patch.to_string());
        self.world.commit(patch);
        self.world.options.ignore_window = true;
    }

    /// What a person says.
    fn operate(&mut self) {
        let order = self.pick(&["yes", "destroy", "now", "approve", "resume", "restore"]);
        self.log.push(order.into());
        let world = &mut self.world;
        match order {
            "yes" => world.options.allow_disruptive ^= true,
            "destroy" => world.options.allow_destructive ^= true,
            "now" => world.options.ignore_window ^= true,
            "restore" => world.options.restore ^= true,
            "approve" => {
                let changes = world.plans().into_iter().flat_map(|(_, plan)| plan.changes);
                let ids = changes.filter_map(|change| Some(change.approval?.id));
                world.options.approved = ids.collect();
            }
            _ => {
                for name in NODES {
                    let halt = mark(world, name).and_then(|mark| mark.halt.clone());
                    world.options.lifted.extend(halt.map(|halt| halt.at));
                }
            }
        }
    }

    fn fault(&mut self) {
        let name = self.pick(&NODES);
        let fault = self.pick(&[
            "silence",
            "crash",
            "not ready",
            "boot",
            "break etcd",
            "learner",
            "wipe",
            "lose kubernetes",
            "bare pod",
            "delete node",
            "stop",
            "delete",
            "hold",
            "backup",
            "ha stopped",
            "ha disabled",
            "restored",
        ]);
        let world = &mut self.world;
        let Some(mark) = mark(world, name).cloned() else {
            return;
        };
        self.log.push(format!("{fault} {name}"));
        let has_etcd = talos(world, name).is_some_and(|talos| talos.etcd.known().is_some());
        let answers = talos(world, name).is_some();
        let machines = &mut world.observed.machines;
        match fault {
            "silence" | "crash" if answers => {
                machines.insert(
                    mark.machine_id(),
                    Machine::Unreachable(Problem::new("timed out")),
                );
                if fault == "crash" {
                    set_ready(world, name, false);
                }
            }
            "not ready" => set_ready(world, name, false),
            "boot" if answers => self.reboot(name),
            "break etcd" if has_etcd => {
                talos(world, name).unwrap().etcd = Seen::Known(LocalEtcd::Unhealthy("slow".into()));
            }
            "learner" if has_etcd => set_learner(world, &mark, true),
            "wipe" if answers => {
                machines.insert(mark.machine_id(), in_maintenance(name));
                set_ready(world, name, false);
            }
            "lose kubernetes" => self.is_kubernetes_lost = true,
            "bare pod" => {
                if let Some(kube) = kube(world, name) {
                    kube.pods.get_or_insert_default().push(Pod {
                        claims: Vec::new(),
                        uid: String::new(),
                        ignores_cordon: false,
                        namespace: "default".into(),
                        name: format!("debug-{name}"),
                        terminating: false,
                        is_finished: false,
                        owner: PodOwner::Nothing,
                    });
                }
            }
            "delete node" => world.kubernetes().nodes.retain(|kube| kube.name != name),
            _ if mark.vmid.is_none() => {}
            "stop" => {
                world.stop_vm(name);
                set_ready(world, name, false);
            }
            "delete" => {
                set_ready(world, name, false);
                world.delete_vm(name);
            }
            "hold" => world.hold(name),
            "backup" => world.set(name, "lock", "backup"),
            "ha stopped" => world.put_under_ha(name, HaState::Stopped),
            "ha disabled" => world.put_under_ha(name, HaState::Disabled),
            "restored" => {
                let generation = format!("restored-{}", self.log.len());
                world.set(name, "vmgenid", &generation);
                world.mark(name).forget_restored_work(Some(&generation));
            }
            _ => {}
        }
    }

    /// The nodes that run become healthy, and people let go of the VMs.
    fn recover(&mut self) {
        self.log.push("recover".into());
        self.is_kubernetes_lost = false;
        let world = &mut self.world;
        Arc::make_mut(&mut world.observed.proxmox_state.ha_resources).clear();
        for name in NODES {
            let Some(mark) = mark(world, name).cloned() else {
                continue;
            };
            if mark.vmid.is_some() {
                world.vm(name).active.remove("lock");
                world.vm(name).active.remove("tags");
            }
            let Some(talos) = talos(world, name) else {
                continue;
            };
            talos.stage = Stage::Running;
            talos.restarts = Seen::Known(Restarts {
                is_kubelet_outdated: false,
                static_pods: [].into(),
            });
            let talos = talos.clone();
            if talos.etcd.known().is_some() {
                set_learner(world, &mark, false);
            }
            let config = talos.config.parsed;
            set_ready(world, name, self.has_cni);
            if let Some(kube) = kube(world, name) {
                kube.boot_id = talos.boot_id;
                kube.kubelet = config.component_version(KubeComponent::Kubelet);
            }
            for pod in &mut world.kubernetes().static_pods {
                if pod.node == name {
                    pod.version = config.component_version(pod.component);
                }
            }
        }
    }

    fn reboot(&mut self, name: &str) {
        let boot_id = format!("boot-{}", self.log.len());
        if let Some(talos) = talos(&mut self.world, name) {
            talos.boot_id = boot_id;
            talos.stage = Stage::Booting;
        }
    }

    /// Hides what the observer could not read, judges every step, and takes them.
    fn pass(&mut self) -> Result<(), String> {
        let minutes = self.pick(&[1, 1, 6, 20]);
        let world = &mut self.world;
        world.reread();
        let before = world.observed.clone();
        let members = world.etcd().members.clone();
        let is_member = |id| members.iter().any(|member| member.id == id);
        let mut voters = 0;
        for machine in world.observed.machines.values_mut() {
            if let Machine::Configured(talos) = machine
                && let Seen::Known(LocalEtcd::Healthy { id, learner, .. }) = talos.etcd
            {
                if is_member(id) {
                    voters += usize::from(!learner);
                } else {
                    talos.etcd = Seen::Known(LocalEtcd::Unhealthy("removed".into()));
                }
            }
        }
        let has_quorum = voters * 2 > members.iter().filter(|member| !member.learner).count();
        if !has_quorum {
            world.observed.etcd = Seen::Unknown(Problem::new("no leader"));
            for machine in world.observed.machines.values_mut() {
                if let Machine::Configured(talos) = machine
                    && let Seen::Known(etcd) = &mut talos.etcd
                {
                    *etcd = LocalEtcd::Unhealthy("no leader".into());
                }
            }
        }
        if !has_quorum || self.is_kubernetes_lost {
            world.lose_kubernetes();
        }
        world.wait(MINUTE * minutes);
        let steps = permitted_steps(world)?;
        world.observed = before;
        for (step, node) in steps {
            self.log.push(format!("[{step} {node}]"));
            self.take(step, &node);
        }
        Ok(())
    }

    /// A step that is not listed here is lost on its way.
    fn take(&mut self, step: Step, node: &str) {
        let world = &mut self.world;
        match step {
            Step::Mark(MarkStep::Edit { edit, .. }) | Step::Node(NodeStep::Claim { edit, .. }) => {
                write(world, *edit);
            }
            Step::Mark(MarkStep::Record { edits, .. }) => {
                for edit in edits {
                    write(world, edit);
                }
            }
            Step::Node(NodeStep::Restart { edit, .. }) => {
                write(world, *edit);
                let version = world.desired.clusters[CLUSTER].talos.clone();
                if let Some(talos) = talos(world, node) {
                    talos.image.version = version;
                }
                self.reboot(node);
            }
            Step::Node(NodeStep::Reconfigure {
                record,
                node,
                config,
                ..
            }) => {
                if let Some(edit) = record {
                    write(world, *edit);
                }
                let is_it = |name: &&str| mark(world, name).is_some_and(|it| it.ip == Some(node));
                let name = NODES.into_iter().find(is_it).unwrap();
                talos(world, name).unwrap().config = LiveConfig {
                    digest: config.digest(),
                    parsed: config,
                };
            }
            Step::Node(NodeStep::Reset { .. }) => {
                let id = MachineId::Metal(node.into());
                world.observed.machines.insert(id, in_maintenance(node));
                set_ready(world, node, false);
            }
            Step::Kubernetes(KubernetesStep::Cordon { annotation, .. }) => {
                world.kube(node).cordoned = true;
                world.kube(node).cordon_annotation = Some(annotation);
            }
            Step::Kubernetes(KubernetesStep::Uncordon { .. }) => {
                world.kube(node).cordoned = false;
                world.kube(node).cordon_annotation = None;
            }
            Step::Kubernetes(KubernetesStep::Evict { pods, .. }) => {
                let left = world.kube(node).pods.get_or_insert_default();
                left.retain(|pod| !pods.contains(pod));
            }
            Step::Kubernetes(KubernetesStep::DeleteNode(at)) => {
                world.kubernetes().nodes.retain(|kube| kube.name != at.name);
            }
            Step::Etcd(EtcdStep::LeaveEtcd(_) | EtcdStep::RemoveEtcdMember { .. }) => {
                world.etcd().members.retain(|member| member.name != node);
            }
            Step::Proxmox(ProxmoxStep::StopVm(_)) => {
                world.stop_vm(node);
                set_ready(world, node, false);
            }
            Step::Proxmox(ProxmoxStep::DestroyVm(_)) => world.delete_vm(node),
            _ => {}
        }
    }
}
