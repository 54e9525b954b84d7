//! One stored object, with what the controllers ask about it worked out once.

use std::sync::OnceLock;

use serde_json::Value;

use super::fields::{self, Owners};
use super::kubelet::CORDONED;
use crate::guests::timeline::fingerprint;
use crate::talos::config::items;

pub struct Object {
    pub namespace: String,
    pub name: String,
    pub json: Value,
    pub parsed: ParsedFields,
    pub owners: Owners,
    text: OnceLock<String>,
}

pub struct ParsedFields {
    /// The fingerprint of its uid, which names its waits.
    pub serial: u64,
    /// Its Ready condition; nothing if that is missing or Unknown.
    pub ready: Option<bool>,
    /// Of the first container, in a pod or a template.
    pub image: String,
    pub terminating: bool,
    pub unschedulable: bool,
    pub taints: Vec<String>,
    pub cordoned_by_talos: bool,
    pub node: String,
    pub controller: Controller,
    pub controller_name: String,
    pub finished: bool,
    /// The boot of its node in which a pod's containers were started.
    pub started_in: Option<u64>,
    pub config_version: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Controller {
    None,
    /// The pod mirrors a static one.
    Node,
    DaemonSet,
    ReplicaSet,
    Job,
    Other,
}

impl Object {
    pub fn new(json: Value, owners: Owners) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let metadata = &json["metadata"];
        let spec = &json["spec"];
        let status = &json["status"];
        let ready = items(&status["conditions"]).find(|condition| condition["type"] == "Ready");
        let pod = spec.pointer("/template/spec").unwrap_or(spec);
        let owner = &metadata["ownerReferences"][0];
        let container = status["containerStatuses"][0]["containerID"]
            .as_str()
            .and_then(|id| id.rsplit('/').next());
        let parsed = ParsedFields {
            serial: fingerprint(text(&metadata["uid"]).as_bytes()),
            ready: ready
                .filter(|ready| ready["status"] != "Unknown")
                .map(|ready| ready["status"] == "True"),
            image: text(&pod["containers"][0]["image"]),
            terminating: !metadata["deletionTimestamp"].is_null(),
            unschedulable: spec["unschedulable"] == true,
            taints: items(&spec["taints"])
                .map(|taint| text(&taint["key"]))
                .collect(),
            cordoned_by_talos: !metadata["annotations"]["talos.dev/cordoned"].is_null(),
            node: text(&spec["nodeName"]),
            controller: match owner["kind"].as_str() {
                None => Controller::None,
                Some("Node") => Controller::Node,
                Some("DaemonSet") => Controller::DaemonSet,
                Some("ReplicaSet") => Controller::ReplicaSet,
                Some("Job") => Controller::Job,
                Some(_) => Controller::Other,
            },
            controller_name: text(&owner["name"]),
            finished: status["phase"] == "Succeeded" || status["phase"] == "Failed",
            started_in: container.and_then(|id| u64::from_str_radix(id, 16).ok()),
            config_version: metadata["annotations"]["talos.dev/config-version"]
                .as_str()
                .and_then(|v| v.parse().ok()),
        };
        let namespace = text(&metadata["namespace"]);
        let name = text(&metadata["name"]);
        Self {
            namespace,
            name,
            parsed,
            owners,
            text: OnceLock::new(),
            json,
        }
    }

    /// As JSON.
    pub fn text(&self) -> &str {
        self.text.get_or_init(|| {
            if self.owners.is_empty() {
                return self.json.to_string();
            }
            let mut json = self.json.clone();
            json["metadata"]["managedFields"] =
                fields::managed(&self.owners, &self.json["apiVersion"]);
            json.to_string()
        })
    }

    /// Whether this is a pod that a drain must remove. Talos's own drain, too, leaves one that has
    /// no controller.
    pub fn is_drained_away(&self) -> bool {
        !self.parsed.finished
            && matches!(
                self.parsed.controller,
                Controller::ReplicaSet | Controller::Job | Controller::Other
            )
    }

    /// Whether the scheduler may put this pod on a cordoned node.
    pub fn tolerates_cordon(&self) -> bool {
        items(&self.json["spec"]["tolerations"]).any(|toleration| {
            let field = |name: &str| toleration[name].as_str().unwrap_or_default();
            ["", "NoSchedule"].contains(&field("effect"))
                && ["", CORDONED].contains(&field("key"))
                && (field("operator") == "Exists" || field("value").is_empty())
        })
    }

    /// Whether this is a running pod that nothing would make again.
    pub fn is_bare(&self) -> bool {
        !self.parsed.finished
            && !self.parsed.terminating
            && self.parsed.controller == Controller::None
    }
}
