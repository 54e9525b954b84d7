//! The parts of a mark that record work under way.

use kedge_base::Time;
use serde::{Deserialize, Serialize};

use crate::{Chore, Image, TrialMark, Version};

/// The target of a claim, cordon or halt on a node that is no longer in Git.
pub const REMOVAL_TARGET: &str = "remove";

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
    #[serde(
        rename = "mending",
        default,
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub repairing: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installed: Option<Installed>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempt: Option<Attempt>,
    /// The VM's `vmgenid` when it was claimed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<String>,
    /// The pods without a controller that a removal's consent named.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    #[serde(default, skip_serializing_if = "TrialMark::is_empty")]
    pub trial: TrialMark,
    /// What it is for, if not for a change in Git.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chore: Option<Chore>,
}

impl Claim {
    pub fn is_for_removal(&self) -> bool {
        self.target == REMOVAL_TARGET
    }

    /// A chore meant to stop a node that did not answer, and nothing shows that it has.
    pub fn is_stop_unseen(&self) -> bool {
        self.chore.is_some() && self.cuts_power()
    }

    pub(super) fn cuts_power(&self) -> bool {
        let is_blind = |it: &Attempt| it.kind == RestartKind::PowerCycle && it.boot_id.is_none();
        (self.attempt.as_ref()).is_some_and(|it| is_blind(it) && !it.was_off)
    }
}

/// Written before a node is given a config without a reboot, and removed once it has been seen
/// healthy on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unverified {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// Its cluster had a CNI, so it has to be Ready afterwards.
    pub needs_ready: bool,
    /// It was unhealthy already, so its staying so says nothing against the config.
    pub was_unhealthy: bool,
    #[serde(default, skip_serializing_if = "TrialMark::is_empty")]
    pub trial: TrialMark,
    /// As in a claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<String>,
}

/// The part of a mark that a config rollout writes. The journal holds it for a VM that kedge may
/// only observe.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigRollout {
    pub unverified: Option<Unverified>,
    pub halt: Option<Halt>,
}

/// What the node will boot next, once an install has been tried.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Installed {
    Uncertain,
    Image(Image),
}

/// Written just before the call it describes, so that a restart neither repeats it too soon nor for
/// ever.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    #[serde(rename = "act")]
    pub kind: RestartKind,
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
    /// A chore has seen the VM stopped. No boot id tells that of a node that does not answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_off: bool,
    #[serde(default, skip_serializing_if = "ColdStart::is_empty")]
    pub cold_start: ColdStart,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RestartKind {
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
    /// Also what a resume knows it by.
    pub at: Time,
}

/// What it takes to get a VM running again if it does not start with its new hardware.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ColdStart {
    /// A digest of the hardware that Git declared.
    pub hardware: String,
    /// kedge is taking the VM out of HA's error state, so `disabled` is no person's hold.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resets_ha: bool,
}

impl ColdStart {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
