//! Consent, pauses, halts and windows. No API call shows those, so they are judged only once a test
//! has declared them.

use std::sync::Arc;

use http::Method;

use super::{Disruption, Referee, ViolationKind};
use crate::guests::Guests;
use crate::hardware::DiskId;
use crate::kubernetes::store::{PODS, Store};
use crate::talos::config::Config;
use kedge_base::Time;

/// Deleting one of these takes data along.
const HOLD_DATA: [&str; 4] = [
    "persistentvolumeclaims",
    "persistentvolumes",
    "namespaces",
    "customresourcedefinitions",
];
/// Lower ids stand for bare metal.
const FIRST_VMID: u32 = 100;

/// What people have told kedge.
#[derive(Clone, Default)]
pub struct Declared {
    /// All that a person was shown of each change that they agreed to. A VM is named by its
    /// `vmgenid`.
    pub consents: Vec<String>,
    pub consents_to_all: bool,
    /// A person has agreed to erase an etcd that has lost its quorum.
    pub restores: bool,
    /// A person has handed over what they made in Proxmox.
    pub has_adopted: bool,
    /// kedge is paused or only observes, and from this time on has no step under way.
    pub stopped: Option<Time>,
    /// The node at which a rollout has halted, until Git changes or a person resumes.
    pub halted_at: Option<String>,
    /// Whether disruptive work may begin at a time. Without it, any time will do.
    pub window: Option<Arc<dyn Fn(Time) -> bool + Send + Sync>>,
    /// How many workers Git lets be down beside one that is taken down.
    pub other_workers_down: usize,
    /// Besides those that the simulator has been given itself.
    pub secrets: Vec<String>,
}

impl Declared {
    fn covers(&self, name: &str) -> bool {
        let is_word = |letter: char| letter.is_alphanumeric() || "-.".contains(letter);
        let names = |consent: &String| {
            consent
                .split(|letter| !is_word(letter))
                .any(|word| word == name)
        };
        self.consents_to_all || self.consents.iter().any(names)
    }
}

impl Referee {
    pub fn declare(&mut self) -> &mut Declared {
        self.declared.get_or_insert_default()
    }

    fn is_window_open(&self, now: Time) -> bool {
        self.declared
            .as_ref()
            .and_then(|declared| declared.window.as_ref())
            .is_none_or(|is_open| is_open(now))
    }

    /// At any write by a caller.
    pub(crate) fn judge_write(&mut self, now: Time, request: impl FnOnce() -> String) {
        if self
            .declared
            .as_ref()
            .and_then(|declared| declared.stopped)
            .is_some_and(|since| since <= now)
        {
            self.record(
                ViolationKind::WriteWhileStopped,
                format!("{} came under a pause or in observe mode", request()),
            );
        }
    }

    /// Just before a caller destroys something that a consent would call `name`.
    pub(crate) fn judge_loss(&mut self, name: &str, what: &str) {
        if self
            .declared
            .as_ref()
            .is_some_and(|declared| !declared.covers(name))
        {
            self.record(
                ViolationKind::DataDestroyed,
                format!("{what} was destroyed without consent"),
            );
        }
    }

    /// At a caller's write to a VM or rule that a person has made.
    pub(crate) fn judge_foreign_write(&mut self, detail: String) {
        if self
            .declared
            .as_ref()
            .is_some_and(|declared| !declared.has_adopted)
        {
            self.record(ViolationKind::ForeignWrite, detail);
        }
    }

    /// A caller has written a VM's notes, which say whether it is at work on that VM.
    pub(crate) fn note_work(&mut self, vmid: u32, is_at_work: bool, now: Time) {
        if !is_at_work {
            self.begun_in_window.remove(&vmid);
        } else if self.is_window_open(now) {
            self.begun_in_window.insert(vmid);
        }
    }

    pub(crate) fn note_persons_object(&mut self, object: [&str; 3], exists: bool) {
        let object = object.map(String::from);
        if exists {
            self.persons_objects.insert(object);
        } else {
            self.persons_objects.remove(&object);
        }
    }

    /// Just before a caller's write to Kubernetes. `path` is split at its slashes.
    pub(crate) fn judge_kubernetes_write(
        &mut self,
        store: &Store,
        method: &Method,
        path: &[String],
    ) {
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        let (namespace, rest) = match &path[..] {
            ["api", _, "namespaces", namespace, rest @ ..]
            | ["apis", _, _, "namespaces", namespace, rest @ ..]
                if !rest.is_empty() =>
            {
                (*namespace, rest)
            }
            ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => ("", rest),
            _ => return,
        };
        let &[resource, name, ref subresource @ ..] = rest else {
            return;
        };
        let ends = method == Method::DELETE || subresource == ["eviction"];
        let bare_pods = store
            .all(PODS)
            .filter(|pod| ends && pod.is_bare())
            .filter(|pod| match resource {
                "pods" => pod.namespace == namespace && pod.name == name,
                "nodes" => pod.parsed.node == name,
                _ => false,
            });
        for pod in bare_pods {
            self.judge_loss(
                &pod.name,
                &format!(
                    "the pod {}/{}, which has no controller,",
                    pod.namespace, pod.name
                ),
            );
        }
        if ends && HOLD_DATA.contains(&resource) {
            self.judge_loss(name, &format!("{resource}/{name}"));
        }
        let is_persons = self
            .persons_objects
            .contains(&[resource, namespace, name].map(String::from));
        if is_persons
            && !(ends && resource == "pods")
            && let Some(declared) = &self.declared
        {
            if declared.covers(name) {
                self.note_persons_object([resource, namespace, name], false);
            } else {
                self.record(
                    ViolationKind::ForeignWrite,
                    format!("{resource}/{name}, which a person made, was changed"),
                );
            }
        }
    }
}

impl Guests {
    /// Just before a caller takes a node down.
    pub(super) fn judge_halt_and_window_on_disruption(
        &mut self,
        disk: DiskId,
        disruption: Disruption,
    ) {
        let machine = &self.machines[&disk];
        let name = machine.node_name();
        if machine.is_serving() && self.has_joined(machine) {
            self.judge_halt_and_window(disk, &format!("{disruption:?} of {name}"), true);
        }
        if disruption == Disruption::Reset {
            self.referee
                .judge_loss(&name, &format!("the disk of {name}"));
        }
    }

    /// Just before a caller's config takes effect. One that may fix a node may ignore halts and
    /// windows.
    pub(crate) fn judge_halt_and_window_on_config(&mut self, disk: DiskId, new: &Config) {
        let machine = &self.machines[&disk];
        let node = self
            .etcd_cluster_of(machine)
            .and_then(|etcd_cluster| etcd_cluster.store.node(&machine.node_name()));
        let is_well =
            machine.is_settled() && node.is_some_and(|node| node.parsed.ready == Some(true));
        if let Some(old) = machine.config()
            && is_well
        {
            let restarts = old.kubelet != new.kubelet || old.control_plane != new.control_plane;
            self.judge_halt_and_window(
                disk,
                &format!("a new config for {}", machine.node_name()),
                restarts,
            );
        }
    }

    fn judge_halt_and_window(&mut self, disk: DiskId, act: &str, is_disruptive: bool) {
        let machine = &self.machines[&disk];
        // In another cluster a halt holds only what is shared, which is judged by its spread.
        let is_elsewhere = |node: &String| {
            self.machines.values().any(|other| {
                other.node_name() == *node
                    && other
                        .cluster()
                        .is_some_and(|it| Some(it) != machine.cluster())
            })
        };
        let halted_at = self
            .referee
            .declared
            .as_ref()
            .and_then(|declared| declared.halted_at.clone())
            .filter(|node| !is_elsewhere(node));
        let referee = &mut self.referee;
        if let Some(node) = halted_at.filter(|node| *node != machine.node_name()) {
            referee.record(
                ViolationKind::PastHalt,
                format!("{act} came while the rollout was halted at {node}"),
            );
        }
        let vmid = machine.hardware.vmid;
        let is_under_way = vmid < FIRST_VMID || referee.begun_in_window.contains(&vmid);
        if is_disruptive && !is_under_way && !referee.is_window_open(self.timeline.now()) {
            referee.record(
                ViolationKind::OutsideWindow,
                format!("{act} began outside the window"),
            );
        }
    }
}
