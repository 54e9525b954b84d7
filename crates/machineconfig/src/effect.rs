//! What it takes for a changed field to hold on a running node.

use serde::{Deserialize, Serialize};

use super::Config;
use super::document::{Id, LEGACY};
use crate::Feature;
use kedge_base::Minor;
use kedge_base::yaml::{Map, Node, Value};

/// In rising order of care.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Immediate,
    /// Holds at once, but could cut the node off: apply it in try mode.
    Network,
    Reboot,
}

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

/// A change here restarts the kubelet or a control-plane pod, or drives pods off the node. So does
/// one in any other document whose kind starts with `Kube`.
const RESTARTS: &str = "
    cluster machine.kubelet machine.controlPlane machine.pods machine.nodeTaints machine.network.hostname
    machine.features.kubePrism machine.features.hostDNS HostnameConfig ResolverConfig.hostDNS";

/// The exceptions, most of which only alter the bootstrap manifests.
const RESTARTS_NOTHING: &str = "
    cluster.inlineManifests cluster.extraManifests cluster.extraManifestHeaders cluster.coreDNS cluster.proxy
    cluster.network.cni cluster.discovery cluster.adminKubeconfig KubeInlineManifestConfig KubeExternalManifestConfig
    KubeCoreDNSConfig KubeProxyConfig KubeFlannelCNIConfig KubeNodeConfig.labels KubeNodeConfig.annotations";

fn is_in(list: &str, place: &str) -> bool {
    let is_under = |prefix| {
        place
            .strip_prefix(prefix)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']))
    };
    list.split_whitespace().any(is_under)
}

/// `place` is a dotted path without list positions, after the kind unless it is in the v1alpha1
/// document.
pub(super) fn effect(place: &str, is_new: bool, running: Minor) -> Effect {
    let needs_reboot = if !Feature::ApplyWithoutReboot.is_in(running) {
        is_in("persist version", place)
            || (is_in("machine", place) && !is_in(LIVE_UNTIL_1_13, place))
    } else {
        is_in(KEPT_UNTIL_BOOT, place) && !is_new
    };
    if needs_reboot || is_in(READ_AT_BOOT, place) {
        Effect::Reboot
    } else if is_in(CAN_CUT_OFF, place) {
        Effect::Network
    } else {
        Effect::Immediate
    }
}

/// Whether a change interrupts anything that runs on the node, or may.
pub(super) fn is_disruptive(place: &str, effect: Effect) -> bool {
    let restarts = is_in(RESTARTS, place) || place.starts_with("Kube");
    effect != Effect::Immediate || (restarts && !is_in(RESTARTS_NOTHING, place))
}

impl Config {
    /// This config, with whatever takes a reboot left as `live` has it.
    pub fn without_reboot(&self, live: &Config, running: Minor) -> Config {
        let mut pairs = indexmap::IndexMap::<Id, [Option<Node>; 2]>::new();
        for (side, config) in [self, live].into_iter().enumerate() {
            for document in config.documents() {
                pairs.entry(Id::of(document)).or_default()[side]
                    .get_or_insert_with(|| document.clone());
            }
        }
        let document = |(id, [wanted, live]): (Id, [Option<Node>; 2])| {
            let place = if id.kind() == LEGACY { "" } else { id.kind() };
            match (live, wanted) {
                (Some(live), Some(wanted)) => live_part(place, Some(&live), Some(&wanted), running),
                // Half of a document would not be valid.
                (live, wanted) => {
                    let keys = live
                        .iter()
                        .chain(&wanted)
                        .filter_map(Node::as_map)
                        .flat_map(|map| map.keys());
                    let mut effects =
                        keys.map(|key| effect(&format!("{place}.{key}"), live.is_none(), running));
                    if effects.any(|effect| effect == Effect::Reboot) {
                        live
                    } else {
                        wanted
                    }
                }
            }
        };
        let documents: Vec<_> = pairs.into_iter().filter_map(document).collect();
        Config::from_documents(documents)
    }
}

/// The value at a place once all that needs no reboot has been applied.
fn live_part(
    place: &str,
    live: Option<&Node>,
    wanted: Option<&Node>,
    running: Minor,
) -> Option<Node> {
    if live == wanted {
        return wanted.cloned();
    }
    let sides = || wanted.into_iter().chain(live);
    if sides().any(|side| side.as_map().is_none()) {
        return if effect(place, false, running) == Effect::Reboot {
            live.cloned()
        } else {
            wanted.cloned()
        };
    }
    let mut merged = Map::new();
    for key in sides().filter_map(Node::as_map).flat_map(|map| map.keys()) {
        let inner = if place.is_empty() {
            key.clone()
        } else {
            format!("{place}.{key}")
        };
        let [live, wanted] = [live, wanted].map(|side| side?.get(key));
        if let Some(value) = live_part(&inner, live, wanted, running) {
            merged.insert(key.clone(), value);
        }
    }
    if merged.is_empty() {
        let side = if effect(place, false, running) == Effect::Reboot {
            live
        } else {
            wanted
        };
        return side
            .filter(|side| side.as_map().is_some_and(|map| map.is_empty()))
            .cloned();
    }
    Some(Node {
        value: Value::Map(merged),
        line: 0,
    })
}
