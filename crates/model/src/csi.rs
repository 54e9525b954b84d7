//! What kedge knows of pods' volumes, and of the Proxmox CSI driver.

use crate::{LiveVm, Properties, VmId, family};

/// The id that owns the driver's volumes, unless it is told another. No VM need have it.
pub const USUAL_VOLUME_OWNER: VmId = 9999;
/// The driver gives each disk a WWN that spells `PVC-ID` and its slot.
const WWN_PREFIX: &str = "0x5056432d4944";

/// A volume that Kubernetes has attached to a node, or has yet to detach.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AttachedVolume {
    /// The PersistentVolume's.
    pub name: String,
    /// Its claim, as `namespace/name`.
    pub claim: Option<String>,
}

/// A Node's `topology.kubernetes.io` labels.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Topology {
    pub region: Option<String>,
    pub zone: Option<String>,
}

impl Topology {
    pub const REGION: &str = "topology.kubernetes.io/region";
    pub const ZONE: &str = "topology.kubernetes.io/zone";
}

impl Properties {
    /// Whether this disk is one that the driver has attached for a pod.
    pub fn is_pod_volume(&self) -> bool {
        self.get("").is_some_and(|volume| volume.contains("-pvc-"))
            || self
                .get("wwn")
                .is_some_and(|wwn| wwn.starts_with(WWN_PREFIX))
    }
}

impl LiveVm {
    /// The disks that the driver takes away again once their pods have left, by slot.
    pub fn pod_volumes(&self) -> impl Iterator<Item = (&str, &Properties)> {
        self.disks()
            .filter(|(slot, disk)| family(slot) != "unused" && disk.is_pod_volume())
    }
}
