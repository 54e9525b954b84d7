//! A plain VM's whole cloud-init data, and the seed that brings it: an ISO that cloud-init's NoCloud
//! source reads.

use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::{LiveVm, ProxmoxState, VmId, VmSpec};

const PREFIX: &str = ":iso/kedge-seed.";

#[derive(Debug, Clone)]
pub struct UserData {
    /// As cloud-init gets it.
    pub text: SecretString,
    pub user: Option<String>,
    pub ssh_keys: Vec<String>,
    /// A digest of what only a first boot runs, the user and the keys included.
    pub once: String,
    /// A digest of its `bootcmd`.
    pub each_boot: Option<String>,
    pub has_secret: bool,
    /// Git lets its seed stay even so.
    pub may_stay: bool,
}

/// A plain VM that must run before another VM is made.
#[derive(Debug, Clone)]
pub struct NeededVm {
    pub name: String,
    pub vmid: VmId,
}

/// In a plain VM's mark. It is empty until a seed has been attached.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeedRecord {
    pub slot: String,
    /// `UserData::once`, as of the VM's first boot.
    pub once: String,
    /// A digest of what a restart applies, as the last seed had it.
    pub boot: String,
    /// The last seed held a secret.
    pub secret: bool,
}

/// One that is to be uploaded.
#[derive(Debug, Clone)]
pub struct Seed {
    pub volume: String,
    /// By name.
    pub files: Vec<(&'static str, SecretString)>,
    /// It will have to be deleted again.
    pub is_passing: bool,
}

impl Seed {
    pub fn volume(storage: &str, site: &str, vmid: VmId, digest: &str) -> String {
        format!("{storage}{PREFIX}{site}.{vmid}.{digest}.iso")
    }

    /// The VM that a volume was made for, if it is a seed of this site's.
    pub fn owner(volume: &str, site: &str) -> Option<VmId> {
        match volume.split_once(PREFIX)?.1.split('.').collect::<Vec<_>>()[..] {
            [own, vmid, _, "iso"] if own == site => vmid.parse().ok(),
            _ => None,
        }
    }
}

impl LiveVm {
    pub fn seed_record(&self) -> Option<&SeedRecord> {
        self.plain_mark.as_ref()?.seed.as_ref()
    }

    /// The seed that is in its drive.
    pub fn attached_seed(&self) -> Option<&str> {
        let volume = self.device(&self.seed_record()?.slot)?.get("")?;
        volume.contains(PREFIX).then_some(volume)
    }
}

impl VmSpec {
    pub fn expects_agent(&self) -> bool {
        let agent = self.settings.get("agent");
        agent.is_some_and(|it| it.get("").or(it.get("enabled")) == Some("1"))
    }

    /// Whether a seed must go once the guest has read it. Anyone on the host can read one, and
    /// Proxmox moves no VM that has a local one in its drive.
    pub fn must_lose_seed(&self, has_secret: bool, storage: &str, live: &ProxmoxState) -> bool {
        let may_stay = self.user_data.as_ref().is_some_and(|data| data.may_stay);
        (has_secret && !may_stay) || (self.ha && !live.is_shared(storage))
    }

    /// The same for the seed that a running VM has.
    pub fn awaits_agent(&self, vm: &LiveVm, live: &ProxmoxState) -> bool {
        let attached = vm.attached_seed().zip(vm.seed_record());
        attached.is_some_and(|(volume, record)| {
            let storage = volume.split(':').next().unwrap_or_default();
            vm.running && self.must_lose_seed(record.secret, storage, live)
        })
    }
}
