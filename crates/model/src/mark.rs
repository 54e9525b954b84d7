//! What kedge writes on the objects it owns, so that ownership and progress outlive the bastion.
//!
//! A mark is one line, `kedge {JSON}`, in a VM's description or an HA entry's comment. This is a
//! stored format: add fields with defaults, and never change what one means.

use std::net::Ipv4Addr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{
    Chore, Cluster, Evacuation, Image, LiveVm, MachineId, Minor, NodeSpec, PAUSED_BY_CALL,
    RepairRecord, Role, SettingNames, TrialMark, Version, VmId,
};
use kedge_base::Time;

pub const MARK_FORMAT: u32 = 1;
/// The target of a claim, cordon or halt on a node that is no longer in Git.
pub const REMOVAL_TARGET: &str = "remove";
const PREFIX: &str = "kedge ";
const COMMENT: &str = "comment";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    pub format: u32,
    pub site: String,
    pub cluster: String,
    pub node: String,
    /// None on bare metal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vmid: Option<VmId>,
    pub role: Role,
    /// With `dhcp`, where it was last found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ip: Option<Ipv4Addr>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dhcp: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub secure_boot: bool,
    pub storage: String,
    /// The slots of the data disks that Git declares.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<String>,
    /// The VM's settings that Git has set. One that Git drops stays here until it is undone.
    #[serde(default, skip_serializing_if = "SettingNames::is_empty")]
    pub declared: SettingNames,
    pub endpoint: String,
    /// The secrets bundle's fingerprint.
    pub secrets: String,
    pub contract: Minor,
    /// The last version to which the whole cluster, its bootstrap manifests included, was brought.
    pub kubernetes: Version,
    /// The version of a Kubernetes upgrade that kedge began, from which a revert may return even
    /// across minors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrading_to: Option<Version>,
    /// The network settings of the guest's last cold start. Proxmox shows new ones as applied
    /// before they are.
    pub cloud_init: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<Bootstrap>,
    /// The node has been a working member. From then on it counts when it is down.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub joined: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unverified: Option<Unverified>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halt: Option<Halt>,
    /// The boot in which kedge grew a disk. Talos uses the room only after the next one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grown_in: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evacuation: Option<Evacuation>,
    /// Some of its disks may have left `storage`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub moving_disks: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repair: Option<RepairRecord>,
    /// Removal is past the point of return.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
    /// What it ran, and the installer that its config named, when it was adopted. That stays until
    /// the first upgrade.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted: Option<Adopted>,
    /// Bare metal's mark is kept in the journal and on its Node, and the higher serial is the
    /// newer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serial: Option<u64>,
}

impl Mark {
    /// For a node of which nothing is known but what Git says.
    pub fn new(cluster: &Cluster, node: &NodeSpec) -> Self {
        Self {
            format: MARK_FORMAT,
            site: cluster.site.clone(),
            cluster: cluster.name.clone(),
            node: node.name.clone(),
            vmid: node.vm.as_ref().map(|guest| guest.vmid),
            role: node.role,
            ip: node.ip,
            dhcp: node.ip.is_none(),
            secure_boot: node.build.has_secure_boot,
            storage: node
                .vm
                .as_ref()
                .map(|guest| guest.storage.clone())
                .unwrap_or_default(),
            disks: Vec::new(),
            declared: SettingNames::new(),
            endpoint: cluster.network.endpoint.clone(),
            secrets: cluster.bundle_fingerprint.clone(),
            contract: cluster.contract,
            kubernetes: cluster.kubernetes.clone(),
            upgrading_to: None,
            cloud_init: String::new(),
            bootstrap: None,
            joined: false,
            claim: None,
            unverified: None,
            halt: None,
            grown_in: None,
            evacuation: None,
            moving_disks: false,
            repair: None,
            leaving: false,
            adopted: None,
            serial: None,
        }
    }

    pub fn machine_id(&self) -> MachineId {
        MachineId::of(self.vmid, &self.node)
    }

    pub fn next_serial(&self) -> Option<u64> {
        self.vmid.is_none().then(|| self.serial.unwrap_or(0) + 1)
    }

    pub fn owner(&self) -> Owner {
        Owner::new(&self.site, Some(&self.cluster))
    }

    /// Drops the record of work under way that came back with a backup. A halt stays, since it only
    /// stops kedge. `generation` is the VM's `vmgenid`, which Proxmox renews at each restore and
    /// rollback.
    pub fn forget_restored_work(&mut self, generation: Option<&str>) {
        let claimed_in = self
            .claim
            .as_ref()
            .and_then(|claim| claim.generation.as_deref());
        if claimed_in.is_some() && claimed_in != generation {
            self.claim = None;
            self.leaving = false;
        }
        self.unverified
            .take_if(|it| it.generation.is_some() && it.generation.as_deref() != generation);
    }

    pub fn is_of(&self, cluster: &Cluster) -> bool {
        self.site == cluster.site && self.cluster == cluster.name
    }
}

impl LiveVm {
    /// Its `vmgenid`, unless that is turned off.
    pub fn generation(&self) -> Option<&str> {
        self.value("vmgenid").filter(|id| *id != "0")
    }

    /// The power cycle that kedge has begun on it, and not seen to its end.
    pub fn power_cycle(&self) -> Option<&ColdStart> {
        if let Some(mark) = &self.plain_mark {
            return Some(&mark.restart.as_ref()?.cold_start);
        }
        let attempt = self.mark.as_ref()?.claim.as_ref()?.attempt.as_ref()?;
        (attempt.kind == RestartKind::PowerCycle).then_some(&attempt.cold_start)
    }

    /// kedge pauses a node that does not answer, before it cuts its power.
    pub fn is_paused_for_stop(&self) -> bool {
        let mark = self.mark.as_ref().filter(|mark| mark.halt.is_none());
        self.paused.as_deref() == Some(PAUSED_BY_CALL)
            && mark
                .and_then(|mark| mark.claim.as_ref())
                .is_some_and(Claim::cuts_power)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adopted {
    pub image: Image,
    pub installer: String,
}

/// The mark of a VM that is no Talos node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlainMark {
    pub format: u32,
    pub site: String,
    pub kind: PlainKind,
    /// A disk holder has that of the VM whose disks it owns.
    pub name: String,
    pub vmid: VmId,
    pub storage: String,
    /// The slots of its data disks. For a disk holder, those that have been made inert.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<String>,
    /// As in a node's mark.
    #[serde(default, skip_serializing_if = "SettingNames::is_empty")]
    pub declared: SettingNames,
    /// As in a node's mark.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cloud_init: String,
    /// It has been seen to run, so someone may have stopped it on purpose.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_run: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evacuation: Option<Evacuation>,
    /// Some of its disks may have left `storage`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub moving_disks: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<PowerCycleAttempt>,
    /// The VM's own `hotplug`, while kedge has taken NICs out of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hotplug: Option<String>,
    /// Only if it was made with user data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<crate::SeedRecord>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PlainKind {
    Vm,
    Template,
    #[serde(rename = "keeper")]
    DiskHolder,
}

/// Written just before a plain VM is power-cycled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PowerCycleAttempt {
    pub target: String,
    pub count: u32,
    pub at: Time,
    pub cloud_init: String,
    #[serde(default, skip_serializing_if = "ColdStart::is_empty")]
    pub cold_start: ColdStart,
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
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl PlainMark {
    pub fn new(site: &str, kind: PlainKind, name: &str, vmid: VmId, storage: &str) -> Self {
        Self {
            format: MARK_FORMAT,
            site: site.to_owned(),
            kind,
            name: name.to_owned(),
            vmid,
            storage: storage.to_owned(),
            disks: Vec::new(),
            declared: SettingNames::new(),
            cloud_init: String::new(),
            has_run: false,
            seed: None,
            evacuation: None,
            moving_disks: false,
            restart: None,
            hotplug: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum AnyMark {
    Node(Box<Mark>),
    Plain(Box<PlainMark>),
}

impl From<Mark> for AnyMark {
    fn from(mark: Mark) -> Self {
        Self::Node(Box::new(mark))
    }
}

impl From<PlainMark> for AnyMark {
    fn from(mark: PlainMark) -> Self {
        Self::Plain(Box::new(mark))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "state")]
pub enum Bootstrap {
    /// Only `node` may be asked. `asked` is written on that node's own mark just before each call.
    Bootstrapping {
        node: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        asked: Option<Time>,
        /// The boot in which it was asked.
        #[serde(default, rename = "bootId", skip_serializing_if = "Option::is_none")]
        boot_id: Option<String>,
    },
    /// A person is recovering etcd on `node` from a snapshot.
    Restoring {
        node: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        asked: Option<Time>,
        /// The boot in which it was asked.
        #[serde(default, rename = "bootId", skip_serializing_if = "Option::is_none")]
        boot_id: Option<String>,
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

    fn cuts_power(&self) -> bool {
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

/// The mark of an HA resource or rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub format: u32,
    pub site: String,
    /// None for plain VMs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
}

impl Owner {
    pub fn new(site: &str, cluster: Option<&str>) -> Self {
        Self {
            format: MARK_FORMAT,
            site: site.to_owned(),
            cluster: cluster.map(String::from),
        }
    }
}

/// A description or comment: a mark, if it has one, beside whatever people wrote.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Notes(pub String);

impl Notes {
    /// A mark that is damaged, doubled or of a later format is no mark: its object is then left
    /// alone.
    pub fn mark<T: DeserializeOwned>(&self) -> Option<T> {
        let mut lines = self.0.lines().filter_map(mark_text);
        let json: serde_json::Value = serde_json::from_str(lines.next()?).ok()?;
        (lines.next().is_none() && json["format"] == MARK_FORMAT)
            .then(|| serde_json::from_value(json).ok())?
    }

    pub fn with_mark(&self, mark: &impl Serialize) -> Self {
        let mark = serde_json::to_string(mark).expect("a mark has a JSON form");
        match self.without_mark().0.as_str() {
            "" => Self(format!("{PREFIX}{mark}")),
            words => Self(format!("{words}\n\n{PREFIX}{mark}")),
        }
    }

    pub fn without_mark(&self) -> Self {
        Self(
            self.0
                .lines()
                .filter(|line| mark_text(line).is_none())
                .collect::<Vec<_>>()
                .join("\n")
                .trim_end()
                .into(),
        )
    }

    /// Also one that is damaged, or another's.
    pub fn has_any_mark(&self) -> bool {
        self.0.lines().any(|line| mark_text(line).is_some())
    }

    /// An HA entry's comment is one line, so a person's words go inside the mark.
    pub fn inside(&self, owner: &Owner) -> Self {
        let mut mark = serde_json::json!(owner);
        if !self.0.trim().is_empty() {
            mark[COMMENT] = self.0.trim().into();
        }
        Self::default().with_mark(&mark)
    }

    /// Undoes `inside`.
    pub fn words_inside(&self) -> Self {
        let words = self
            .mark::<serde_json::Value>()
            .and_then(|mark| Some(Self(mark[COMMENT].as_str()?.to_owned())));
        words.unwrap_or_else(|| self.without_mark())
    }
}

fn mark_text(line: &str) -> Option<&str> {
    line.trim()
        .strip_prefix(PREFIX)
        .filter(|json| json.starts_with('{'))
}
