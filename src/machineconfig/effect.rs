//! What it takes for a changed field to hold on a running node.

use serde::{Deserialize, Serialize};

use crate::terms::Minor;

/// In rising order of care.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Immediate,
    /// Holds at once, but could cut the node off: apply it in try mode.
    Network,
    Reboot,
}

/// From here Talos applies anything without a reboot, and no longer says what needs one.
const SILENT_SINCE: Minor = Minor::v1(14);

/// Up to 1.13, Talos demands a reboot for everything under `machine` but these.
const LIVE_UNTIL_1_13: &str = "
    machine.ca machine.acceptedCAs machine.certSANs machine.time machine.install machine.network machine.sysfs
    machine.sysctls machine.logging machine.controlPlane machine.kubelet machine.kernel machine.registries
    machine.pods machine.seccompProfiles machine.nodeLabels machine.nodeAnnotations machine.nodeTaints
    machine.features.kubernetesTalosAPIAccess machine.features.kubePrism machine.features.hostDNS
    machine.features.imageCache machine.features.nodeAddressSortAlgorithm";

/// Read only while a node boots, although it may take them at any time.
const READ_AT_BOOT: &str = "
    cluster.etcd machine.type machine.env machine.files machine.disks machine.systemDiskEncryption
    machine.features.diskQuotaSupport EnvironmentConfig SecurityProfileConfig VolumeConfig.encryption
    UserVolumeConfig.encryption RawVolumeConfig.encryption SwapVolumeConfig.encryption";

/// A 1.14 node loads a new module at once, but never unloads or reloads one.
const KEPT_UNTIL_BOOT: &str = "machine.kernel KernelModuleConfig";

const CAN_CUT_OFF: &str = "
    machine.network.interfaces machine.network.kubespan machine.sysctls.net machine.ca machine.acceptedCAs
    SysctlConfig.params.net BGPInstanceConfig BlackholeRouteConfig BondConfig BridgeConfig DHCPv4Config DHCPv6Config
    DummyLinkConfig EthernetConfig HCloudVIPConfig KubeSpanConfig Layer2VIPConfig LinkAliasConfig LinkConfig
    NetworkDefaultActionConfig NetworkRuleConfig RoutingRuleConfig VethConfig VLANConfig VRFConfig WireguardConfig";

/// `place` is a dotted path without list positions, after the kind unless it is in the v1alpha1 document.
pub(super) fn effect(place: &str, is_new: bool, running: Minor) -> Effect {
    let is_under =
        |prefix: &str| place.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']));
    let is_in = |list: &str| list.split_whitespace().any(is_under);
    let needs_reboot = if running < SILENT_SINCE {
        is_under("persist") || is_under("version") || (is_under("machine") && !is_in(LIVE_UNTIL_1_13))
    } else {
        is_in(KEPT_UNTIL_BOOT) && !is_new
    };
    match (needs_reboot || is_in(READ_AT_BOOT), is_in(CAN_CUT_OFF)) {
        (true, _) => Effect::Reboot,
        (_, true) => Effect::Network,
        _ => Effect::Immediate,
    }
}
