//! What kedge writes on the objects it owns, so that ownership and progress outlive the bastion.
//!
//! A mark is one line, `kedge {JSON}`, in a VM's description or an HA entry's comment. This is a stored format:
//! add fields with defaults, and never change what one means.

use std::net::Ipv4Addr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Image, Minor, Role, Version, VmId};
use crate::clock::Time;

pub const MARK_FORMAT: u32 = 1;
const PREFIX: &str = "kedge ";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    pub format: u32,
    pub site: String,
    pub cluster: String,
    pub node: String,
    pub vmid: VmId,
    pub role: Role,
    pub ip: Ipv4Addr,
    pub storage: String,
    pub endpoint: String,
    /// The secrets bundle's fingerprint.
    pub secrets: String,
    pub contract: Minor,
    /// The last version to which the whole cluster, its bootstrap manifests included, was brought.
    pub kubernetes: Version,
    /// The version of a Kubernetes upgrade that kedge began, from which a revert may return even across minors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrading_to: Option<Version>,
    /// The network settings of the guest's last cold start. Proxmox shows new ones as applied before they are.
    pub cloud_init: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<Bootstrap>,
    /// The node has been a working member. From then on it counts when it is down.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub joined: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halt: Option<Halt>,
    /// Removal is past the point of return.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "state")]
pub enum Bootstrap {
    /// Only `node` may be asked. `asked` is written on that node's own mark just before each call.
    Bootstrapping {
        node: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        asked: Option<Time>,
    },
    /// A person is recovering etcd on `node` from a snapshot.
    Restoring {
        node: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        asked: Option<Time>,
    },
    Bootstrapped,
}

/// This node is the one that the cluster may have down.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    /// A digest of what Git wanted of the node.
    pub target: String,
    /// The version it ran when claimed, to which a revert may always return it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Version>,
    /// It was out of service when claimed, so it is taken down without a drain or healthy peers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mending: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installed: Option<Installed>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempt: Option<Attempt>,
}

/// What the node will boot next, once an install has been tried.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Installed {
    Uncertain,
    Image(Image),
}

/// Written just before the call it describes, so that a restart neither repeats it too soon nor for ever.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub act: Act,
    pub count: u32,
    pub at: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<String>,
    /// What the node must run afterwards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// The cloud-init settings that a power cycle brings in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloud_init: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Act {
    /// Talos 1.13 and later: write the image, and leave the reboot to the caller.
    Install,
    /// Earlier Talos: write the image and reboot.
    Upgrade,
    Reboot,
    PowerCycle,
}

/// Stops the cluster's rollouts until Git wants something else of this node, or a person resumes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Halt {
    pub target: String,
    pub reason: String,
    pub at: Time,
}

/// The mark of an HA resource or rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub format: u32,
    pub site: String,
    pub cluster: String,
}

/// A description or comment: a mark, if it has one, beside whatever people wrote.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Notes(pub String);

impl Notes {
    /// A mark that is damaged, doubled or of a later format is no mark: its object is then left alone.
    pub fn mark<T: DeserializeOwned>(&self) -> Option<T> {
        let mut lines = self.0.lines().filter_map(mark_text);
        let json: serde_json::Value = serde_json::from_str(lines.next()?).ok()?;
        (lines.next().is_none() && json["format"] == MARK_FORMAT).then(|| serde_json::from_value(json).ok())?
    }

    pub fn with_mark(&self, mark: &impl Serialize) -> Self {
        let mark = serde_json::to_string(mark).expect("a mark has a JSON form");
        let own_words = self.0.lines().filter(|line| mark_text(line).is_none()).collect::<Vec<_>>().join("\n");
        match own_words.trim_end() {
            "" => Self(format!("{PREFIX}{mark}")),
            words => Self(format!("{words}\n\n{PREFIX}{mark}")),
        }
    }
}

fn mark_text(line: &str) -> Option<&str> {
    line.trim().strip_prefix(PREFIX).filter(|json| json.starts_with('{'))
}
