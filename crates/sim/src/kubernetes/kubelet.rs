//! What a node tells Kubernetes, and what Kubernetes concludes when it falls silent. Both lag
//! behind the truth.

use std::sync::Arc;

use serde_json::{Value, json};

use super::budget;
use super::object::{Controller, Object};
use super::store::{NODES, PODS, Store, timestamp};
use crate::guests::timeline::{Timeline, Wait};
use crate::talos::config::{COMPONENTS, Config, items};
use crate::talos::machine::{Boot, Machine, Process};
use kedge_base::Time;

pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const NO_NETWORK: &str = "NetworkUnavailable";
pub(super) const CORDONED: &str = "node.kubernetes.io/unschedulable";

/// A DaemonSet with one of these in its name gives its node a pod network.
const NETWORKS: [&str; 3] = ["flannel", "cilium", "calico"];

/// A healthy kubelet on the network.
pub struct Kubelet<'a> {
    machine: &'a Machine,
    boot: &'a Boot,
    process: &'a Process,
    config: &'a Arc<Config>,
}

#[derive(Clone)]
pub struct Report {
    process: u64,
    config: Arc<Config>,
}

impl<'a> Kubelet<'a> {
    pub fn of(machine: &'a Machine) -> Option<Self> {
        let boot = machine.online().filter(|boot| boot.kubelet_is_healthy())?;
        Some(Self {
            machine,
            boot,
            process: boot.kubelet.as_ref()?,
            config: boot.config.as_ref()?,
        })
    }

    pub fn name(&self) -> &str {
        &self.boot.node_name
    }

    pub(super) fn run(&self, store: &mut Store, pods: &[Arc<Object>], timeline: &mut Timeline) {
        self.report(store, pods, timeline);
        let Some(node) = store.node(self.name()).cloned() else {
            return;
        };
        self.mirror_static_pods(store, &node, timeline);
        self.drain_for_talos(store, &node, pods, timeline);
        for pod in pods {
            let idle =
                pod.parsed.started_in != Some(self.boot.serial) || pod.parsed.ready != Some(true);
            let startable =
                pod.parsed.controller == Controller::DaemonSet || node.parsed.ready == Some(true);
            if pod.parsed.terminating {
                if timeline.elapsed(pod.parsed.serial, Wait::PodStop) {
                    store.remove(PODS, &pod.namespace, &pod.name);
                }
            } else if idle
                && startable
                && !pod.parsed.finished
                && pod.parsed.controller != Controller::Node
                && timeline.elapsed(pod.parsed.serial, Wait::PodStart)
            {
                let status = self.pod_status(&pod.json["spec"], true, timeline.now());
                store.amend(PODS, &pod.namespace, &pod.name, &json!({"status": status}));
            } else if !idle
                && pod.parsed.controller == Controller::Job
                && timeline.elapsed(pod.parsed.serial, Wait::PodStop)
            {
                let mut status = self.pod_status(&pod.json["spec"], false, timeline.now());
                status["phase"] = json!("Succeeded");
                status["containerStatuses"][0]["state"] = json!({"terminated": {"exitCode": 0, "reason": "Completed", "finishedAt": timestamp(timeline.now())}});
                store.amend(PODS, &pod.namespace, &pod.name, &json!({"status": status}));
            }
        }
    }

    fn report(&self, store: &mut Store, pods: &[Arc<Object>], timeline: &mut Timeline) {
        let networked = pods.iter().any(|pod| {
            pod.parsed.controller == Controller::DaemonSet
                && pod.parsed.started_in == Some(self.boot.serial)
                && NETWORKS
                    .iter()
                    .any(|network| pod.parsed.controller_name.contains(network))
        });
        let node = store.node(self.name());
        let last = store.reports.get(self.name());
        // The CNI's files outlast its pod, so replacing that pod does not make the node unready.
        let same_process = last.filter(|last| last.process == self.process.serial);
        let ready = networked
            || same_process.is_some() && node.is_some_and(|node| node.parsed.ready == Some(true));
        // A kubelet registers only as it starts: a Node that is deleted stays away until then.
        let current = same_process.is_some_and(|last| {
            node.is_none_or(|node| {
                node.parsed.ready == Some(ready)
                    && last.config.fingerprint == self.config.fingerprint
            })
        });
        if current || !timeline.elapsed(self.boot.serial, Wait::NodeStatus) {
            return;
        }
        let mut object = node.map_or_else(|| self.registration(), |node| node.json.clone());
        for (config, wanted) in last
            .map(|last| (&last.config, false))
            .into_iter()
            .chain([(self.config, true)])
        {
            let [labels, annotations] = [&config.labels, &config.annotations].map(|map| {
                map.iter()
                    .map(|(key, value)| (key, json!(wanted.then_some(value))))
                    .collect::<Value>()
            });
            json_patch::merge(
                &mut object["metadata"],
                &json!({"labels": labels, "annotations": annotations}),
            );
        }
        let network = network_condition(&object)
            .or_else(|| ready.then(|| condition(NO_NETWORK, "False", "CniIsUp", timeline.now())));
        let since = items(&object["status"]["conditions"])
            .find(|it| it["type"] == "Ready")
            .filter(|_| node.is_some_and(|node| node.parsed.ready == Some(ready)))
            .map(|it| it["lastTransitionTime"].clone());
        object["status"] = self.node_status(ready, timeline.now());
        // A report of the same state is a heartbeat, and no transition.
        let conditions = object["status"]["conditions"].as_array_mut();
        let reported = conditions.and_then(|all| all.iter_mut().find(|it| it["type"] == "Ready"));
        if let Some((reported, since)) = reported.zip(since) {
            reported["lastTransitionTime"] = since;
        }
        if let Some(conditions) = object["status"]["conditions"].as_array_mut() {
            conditions.extend(network.clone());
        }
        store.put_builtin(object, timeline.now());
        store.reports.insert(
            self.name().to_owned(),
            Report {
                process: self.process.serial,
                config: self.config.clone(),
            },
        );
    }

    fn registration(&self) -> Value {
        let labels = json!({"kubernetes.io/hostname": self.name(), "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
        let mut node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.name(), "labels": labels}, "spec": {}});
        if self.boot.is_control_plane() {
            node["metadata"]["labels"][CONTROL_PLANE] = json!("");
        }
        if self.config.has_control_plane_taint {
            node["spec"]["taints"] = json!([{"key": CONTROL_PLANE, "effect": "NoSchedule"}]);
        }
        node
    }

    fn node_status(&self, ready: bool, now: Time) -> Value {
        let hardware = &self.machine.hardware;
        let capacity = json!({"cpu": hardware.cores.to_string(), "memory": format!("{}Ki", hardware.memory_mib * 1024), "pods": "110"});
        let ready = if ready {
            condition("Ready", "True", "KubeletReady", now)
        } else {
            let mut condition = condition("Ready", "False", "KubeletNotReady", now);
            condition["message"] =
                json!("container runtime network not ready: cni plugin not initialized");
            condition
        };
        json!({
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [
                condition("MemoryPressure", "False", "KubeletHasSufficientMemory", now),
                condition("DiskPressure", "False", "KubeletHasNoDiskPressure", now),
                ready,
            ],
            "addresses": [{"type": "InternalIP", "address": hardware.sorted_addresses().first()}, {"type": "Hostname", "address": self.name()}],
            "nodeInfo": {
                "machineID": format!("{:032x}", hardware.disk.0),
                "systemUUID": hardware.uuid,
                "bootID": self.boot.id,
                "kernelVersion": "6.18.0-talos",
                "osImage": format!("Talos ({})", self.boot.image.version),
                "containerRuntimeVersion": "containerd://2.1.5",
                "kubeletVersion": self.process.component.version.as_ref().map(ToString::to_string).unwrap_or_default(),
                "kubeProxyVersion": "",
                "operatingSystem": "linux",
                "architecture": "amd64",
            },
        })
    }

    fn pod_status(&self, spec: &Value, ready: bool, now: Time) -> Value {
        let container = &spec["containers"][0];
        json!({
            "phase": "Running",
            "hostIP": self.machine.hardware.address,
            "conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }}],
            "containerStatuses": [{
                "name": container["name"].as_str().unwrap_or_default(),
                "image": container["image"].as_str().unwrap_or_default(),
                "imageID": "",
                "containerID": format!("containerd://{:064x}", self.boot.serial),
                "ready": ready,
                "restartCount": 0,
                "state": {"running": {"startedAt": timestamp(now)}},
            }],
        })
    }

    fn mirror_static_pods(&self, store: &mut Store, node: &Object, timeline: &mut Timeline) {
        if !self.boot.is_control_plane() {
            return;
        }
        for ((index, component), pod) in (0..).zip(COMPONENTS).zip(&self.boot.static_pods) {
            let name = format!("{component}-{}", self.name());
            let mirror = store
                .get(PODS, "kube-system", &name)
                .map(|mirror| &mirror.parsed);
            let shown = mirror.map(|parsed| {
                (
                    &*parsed.image,
                    parsed.config_version,
                    parsed.ready,
                    parsed.started_in,
                )
            });
            let truth = (pod.running.as_ref()).map(|pod| {
                (
                    &*pod.component.image,
                    Some(pod.config_version),
                    Some(pod.ready),
                    Some(self.boot.serial),
                )
            });
            if shown == truth || !timeline.elapsed(self.boot.serial, Wait::MirrorPod(index)) {
                continue;
            }
            let Some(process) = &pod.running else {
                store.remove(PODS, "kube-system", &name);
                continue;
            };
            let spec = json!({"nodeName": self.name(), "containers": [{"name": component, "image": *process.component.image}]});
            let status = self.pod_status(&spec, process.ready, timeline.now());
            // A kubelet replaces a mirror pod only when its manifest has changed.
            if mirror.is_some_and(|mirror| {
                mirror.image == *process.component.image
                    && mirror.config_version == Some(process.config_version)
            }) {
                store.amend(PODS, "kube-system", &name, &json!({"status": status}));
                continue;
            }
            store.remove(PODS, "kube-system", &name);
            let uid = &node.json["metadata"]["uid"];
            let metadata = json!({
                "name": name,
                "namespace": "kube-system",
                "labels": {"component": component, "k8s-app": component, "tier": "control-plane"},
                "annotations": {
                    "kubernetes.io/config.mirror": format!("{:032x}", process.serial),
                    "talos.dev/config-version": process.config_version.to_string(),
                },
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": uid, "controller": true}],
            });
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status});
            store.put_builtin(pod, timeline.now());
        }
    }

    /// Talos drains its node in some sequences, and afterwards lifts only a cordon that it set
    /// itself.
    fn drain_for_talos(
        &self,
        store: &mut Store,
        node: &Object,
        pods: &[Arc<Object>],
        timeline: &mut Timeline,
    ) {
        let (draining, back) = self
            .boot
            .sequence
            .as_ref()
            .map_or((false, true), |sequence| (sequence.is_draining(), false));
        if draining && !node.parsed.unschedulable
            || back && node.parsed.unschedulable && node.parsed.cordoned_by_talos
        {
            if timeline.elapsed(self.process.serial, Wait::Controller) {
                let metadata =
                    json!({"annotations": {"talos.dev/cordoned": draining.then_some("true")}});
                let patch = json!({"metadata": metadata, "spec": {"unschedulable": draining.then_some(true)}});
                store.amend(NODES, "", self.name(), &patch);
            }
        } else if draining {
            for pod in pods
                .iter()
                .filter(|pod| pod.is_drained_away() && !pod.parsed.terminating)
            {
                if budget::allows_eviction(store, pod).is_ok()
                    && timeline.elapsed(pod.parsed.serial, Wait::Controller)
                {
                    store.terminate(pod, timeline.now());
                }
            }
        }
    }
}

/// The node controller. A silent node stays Ready for a while, which is longer than a reboot takes.
pub(super) fn watch_nodes(store: &mut Store, kubelets: &[Kubelet], timeline: &mut Timeline) {
    for node in store.all(NODES).cloned().collect::<Vec<_>>() {
        let parsed = &node.parsed;
        let now = timeline.now();
        let silent = !kubelets.iter().any(|kubelet| kubelet.name() == node.name);
        if silent && parsed.ready.is_some() && timeline.elapsed(parsed.serial, Wait::NodeLost) {
            let mut lost = condition("Ready", "Unknown", "NodeStatusUnknown", now);
            lost["message"] = json!("Kubelet stopped posting node status.");
            store.amend(NODES, "", &node.name, &json!({"status": {"conditions": Value::from_iter([lost].into_iter().chain(network_condition(&node.json)))}}));
            let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
            for pod in store.pods_by_node().remove(&node.name).unwrap_or_default() {
                store.amend(PODS, &pod.namespace, &pod.name, &unready);
            }
        }
        let tainted = parsed.taints.iter().any(|key| key == CORDONED);
        if tainted != parsed.unschedulable && timeline.elapsed(parsed.serial, Wait::Controller) {
            let mut taints = node.json["spec"]["taints"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            taints.retain(|taint| taint["key"] != CORDONED);
            if parsed.unschedulable {
                taints.push(json!({"key": CORDONED, "effect": "NoSchedule"}));
            }
            store.amend(
                NODES,
                "",
                &node.name,
                &json!({"spec": {"taints": (!taints.is_empty()).then_some(taints)}}),
            );
        }
    }
}

/// A CNI sets it as it starts, and nothing takes it away.
fn network_condition(node: &Value) -> Option<Value> {
    items(&node["status"]["conditions"])
        .find(|condition| condition["type"] == NO_NETWORK)
        .cloned()
}

fn condition(kind: &str, status: &str, reason: &str, now: Time) -> Value {
    let now = timestamp(now);
    json!({"type": kind, "status": status, "reason": reason, "lastHeartbeatTime": now, "lastTransitionTime": now})
}
