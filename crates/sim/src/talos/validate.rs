//! Why a node refuses a config. Keys are checked down to those of `machine` and `cluster`, and no
//! deeper.

use std::collections::BTreeSet;

use serde_json::Value;

use super::config::{COMPONENTS, Config, Documents};
use kedge_base::{Minor, Role};

/// The kinds that each minor added.
const KINDS: [(u64, &str); 6] = [
    (
        9,
        "EventSinkConfig ExtensionServiceConfig KmsgLogConfig KubeSpanEndpointsConfig NetworkDefaultActionConfig \
        NetworkRuleConfig SideroLinkConfig TrustedRootsConfig VolumeConfig WatchdogTimerConfig",
    ),
    (10, "EthernetConfig PCIDriverRebindConfig UserVolumeConfig"),
    (
        11,
        "ExistingVolumeConfig RawVolumeConfig SwapVolumeConfig ZswapConfig",
    ),
    (
        12,
        "BondConfig BridgeConfig DHCPv4Config DHCPv6Config DummyLinkConfig HCloudVIPConfig HostnameConfig \
        Layer2VIPConfig LinkAliasConfig LinkConfig OOMConfig RegistryAuthConfig RegistryMirrorConfig \
        RegistryTLSConfig ResolverConfig StaticHostConfig TimeSyncConfig VLANConfig WireguardConfig",
    ),
    (
        13,
        "BlackholeRouteConfig EnvironmentConfig ExternalVolumeConfig ImageVerificationConfig KubeSpanConfig \
        RoutingRuleConfig TCPProbeConfig VRFConfig",
    ),
    (
        14,
        "BGPInstanceConfig CRIBaseRuntimeSpecConfig CRICustomizationConfig ContainerConfig DiscoveryIdentityConfig \
        DiscoveryServiceConfig EtcFileConfig FilesystemScrubConfig FilesystemTrimConfig HTTPProbeConfig \
        ImageCacheConfig KernelModuleConfig KubeAPIServerCAConfig KubeAPIServerConfig KubeAdmissionControlConfig \
        KubeAggregatorCAConfig KubeAuditPolicyConfig KubeAuthenticationConfig KubeAuthorizerConfig KubeClusterConfig \
        KubeControllerManagerConfig KubeCoreDNSConfig KubeCredentialProviderConfig KubeEtcdEncryptionConfig \
        KubeExternalManifestConfig KubeFlannelCNIConfig KubeInlineManifestConfig KubeNetworkConfig KubeNodeConfig \
        KubePrismConfig KubeProxyConfig KubeSchedulerConfig KubeServiceAccountConfig KubeStaticPodConfig \
        KubeTalosAPIAccessConfig KubeletConfig LVMLogicalVolumeConfig LVMVolumeGroupConfig RAIDArrayConfig \
        SecurityProfileConfig SysctlConfig SysfsConfig UdevRulesConfig UnattendedInstallConfig VethConfig",
    ),
];

const CONTROL_PLANE_KINDS: &str = "KubeAPIServerConfig KubeAdmissionControlConfig KubeAggregatorCAConfig \
    KubeAuditPolicyConfig KubeAuthenticationConfig KubeAuthorizerConfig KubeControllerManagerConfig KubeCoreDNSConfig \
    KubeEtcdEncryptionConfig KubeFlannelCNIConfig KubeProxyConfig KubeSchedulerConfig KubeServiceAccountConfig \
    KubeTalosAPIAccessConfig";

const LEGACY_KEYS: [(&str, &str); 3] = [
    ("", "version debug persist machine cluster"),
    (
        "/machine",
        "type token ca acceptedCAs certSANs controlPlane kubelet pods network disks install files env time sysctls \
        sysfs registries systemDiskEncryption features udev logging kernel seccompProfiles baseRuntimeSpecOverrides \
        nodeLabels nodeAnnotations nodeTaints",
    ),
    (
        "/cluster",
        "id secret controlPlane clusterName network token aescbcEncryptionSecret secretboxEncryptionSecret ca \
        acceptedCAs aggregatorCA serviceAccount apiServer controllerManager proxy scheduler discovery etcd coreDNS \
        externalCloudProvider extraManifests extraManifestHeaders inlineManifests adminKubeconfig \
        allowSchedulingOnMasters allowSchedulingOnControlPlanes",
    ),
];

/// A kind, the key that it must have for the conflict to arise, and the legacy fields that then may
/// not be set.
const CONFLICTS: [(&str, &str, &str); 28] = [
    (
        "HostnameConfig",
        "kind",
        "/machine/network/hostname /machine/features/stableHostname",
    ),
    (
        "ResolverConfig",
        "kind",
        "/machine/network/nameservers /machine/network/searchDomains",
    ),
    ("ResolverConfig", "hostDNS", "/machine/features/hostDNS"),
    (
        "TimeSyncConfig",
        "kind",
        "/machine/time/servers /machine/time/disabled /machine/time/bootTimeout",
    ),
    ("KubeSpanConfig", "kind", "/machine/network/kubespan"),
    ("UnattendedInstallConfig", "kind", "/machine/install"),
    ("ImageCacheConfig", "kind", "/machine/features/imageCache"),
    (
        "CRIBaseRuntimeSpecConfig",
        "kind",
        "/machine/baseRuntimeSpecOverrides",
    ),
    ("DiscoveryServiceConfig", "kind", "/cluster/discovery"),
    (
        "DiscoveryIdentityConfig",
        "kind",
        "/cluster/id /cluster/secret",
    ),
    ("KubeletConfig", "kind", "/machine/kubelet"),
    ("KubeCredentialProviderConfig", "kind", "/machine/kubelet"),
    (
        "KubeNodeConfig",
        "kind",
        "/machine/nodeLabels /machine/nodeAnnotations /machine/nodeTaints",
    ),
    (
        "KubeNodeConfig",
        "kind",
        "/cluster/allowSchedulingOnControlPlanes /cluster/allowSchedulingOnMasters",
    ),
    ("KubeNetworkConfig", "kind", "/cluster/network"),
    ("KubeFlannelCNIConfig", "kind", "/cluster/network"),
    ("KubeProxyConfig", "kind", "/cluster/proxy"),
    (
        "KubeAPIServerConfig",
        "kind",
        "/cluster/apiServer /cluster/controlPlane/localAPIServerPort",
    ),
    (
        "KubeControllerManagerConfig",
        "kind",
        "/cluster/controllerManager /machine/controlPlane/controllerManager",
    ),
    (
        "KubeSchedulerConfig",
        "kind",
        "/cluster/scheduler /machine/controlPlane/scheduler",
    ),
    ("KubeCoreDNSConfig", "kind", "/cluster/coreDNS"),
    (
        "KubeClusterConfig",
        "kind",
        "/cluster/clusterName /cluster/controlPlane/endpoint",
    ),
    ("KubeAPIServerCAConfig", "kind", "/cluster/ca"),
    ("KubeAggregatorCAConfig", "kind", "/cluster/aggregatorCA"),
    (
        "KubeServiceAccountConfig",
        "kind",
        "/cluster/serviceAccount",
    ),
    (
        "KubeEtcdEncryptionConfig",
        "kind",
        "/cluster/secretboxEncryptionSecret /cluster/aescbcEncryptionSecret",
    ),
    ("KubePrismConfig", "kind", "/machine/features/kubePrism"),
    (
        "KubeTalosAPIAccessConfig",
        "kind",
        "/machine/features/kubernetesTalosAPIAccess",
    ),
];

/// Plain booleans in Go, for which `false` is the same as not set.
const UNSET_WHEN_FALSE: [&str; 2] = ["/machine/features/stableHostname", "/machine/time/disabled"];

fn lists(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed == word)
}

/// What fails while the config is decoded.
pub fn known_keys(documents: &Documents, talos: Minor) -> Result<(), String> {
    let mut seen = BTreeSet::new();
    for document in &documents.others {
        let [version, kind, name] =
            ["apiVersion", "kind", "name"].map(|key| document[key].as_str().unwrap_or_default());
        if version != "v1alpha1"
            || !KINDS
                .iter()
                .any(|(since, kinds)| *since <= talos.minor && lists(kinds, kind))
        {
            return Err(format!("{kind:?} {version:?}: not registered"));
        }
        if !seen.insert((kind, name)) {
            return Err(format!(
                "duplicate document {version}/{kind}/{name} is not allowed"
            ));
        }
    }
    for (pointer, known) in LEGACY_KEYS {
        let map = documents.field(pointer).and_then(Value::as_object);
        let mut keys = map
            .ok_or("machine and cluster instructions are required")?
            .keys();
        if let Some(key) = keys.find(|key| !lists(known, key)) {
            return Err(format!(
                "unknown keys found during decoding:\n{}.{key}",
                pointer.replace('/', ".")
            ));
        }
    }
    Ok(())
}

pub fn rules(config: &Config, talos: Minor) -> Result<(), String> {
    let errors = [
        conflicts(&config.documents),
        role(config),
        images(config, talos),
    ]
    .concat();
    let plural = if errors.len() == 1 { "" } else { "s" };
    match errors.len() {
        0 => Ok(()),
        count => Err(format!(
            "{count} error{plural} occurred:\n\t* {}\n\n",
            errors.join("\n\t* ")
        )),
    }
}

fn conflicts(documents: &Documents) -> Vec<String> {
    let is_set = |pointer: &&str| {
        documents.field(pointer).is_some_and(|value| {
            !(value.as_array().is_some_and(Vec::is_empty)
                || *value == false && UNSET_WHEN_FALSE.contains(pointer))
        })
    };
    let mut errors = Vec::new();
    for (kind, key, fields) in CONFLICTS {
        if documents
            .of_kind(kind)
            .any(|document| document.get(key).is_some())
        {
            let set = fields
                .split(' ')
                .filter(is_set)
                .map(|pointer| pointer.replace('/', "."));
            errors.extend(
                set.map(|field| format!("{kind}: {field} is already set in v1alpha1 config")),
            );
        }
    }
    let automatic = |document: &Value| document["auto"].as_str().is_some_and(|auto| auto != "off");
    if documents
        .of_kind("HostnameConfig")
        .any(|document| automatic(document) && document["hostname"].is_string())
    {
        errors.push(
            "HostnameConfig: 'auto' and 'hostname' cannot be set at the same time".to_owned(),
        );
    }
    errors
}

fn role(config: &Config) -> Vec<String> {
    let documents = &config.documents;
    let worker = config.role == Role::Worker;
    let api_access = documents.field("/machine/features/kubernetesTalosAPIAccess/enabled")
        == Some(&Value::Bool(true));
    let checks = [
        (config.endpoint.is_empty(), "cluster endpoint is required"),
        (
            !worker && !config.os_ca.can_sign(),
            "issuing CA key is required for controlplane nodes (.machine.ca.key)",
        ),
        (
            worker && config.os_ca.can_sign(),
            "issuing Talos API CA key is not allowed on non-controlplane nodes",
        ),
        (
            worker && config.kubernetes_ca.can_sign(),
            "Kubernetes API CA key is not allowed on non-controlplane nodes",
        ),
        (
            worker && documents.interface_vips().next().is_some(),
            "virtual (shared) IP is not allowed on non-controlplane nodes",
        ),
        (
            worker && api_access,
            "feature Kubernetes Talos API Access can only be enabled on control plane machines",
        ),
    ];
    let mut errors: Vec<_> = checks
        .into_iter()
        .filter(|(wrong, _)| *wrong)
        .map(|(_, why)| why.to_owned())
        .collect();
    let misplaced = CONTROL_PLANE_KINDS
        .split_whitespace()
        .filter(|kind| documents.of_kind(kind).next().is_some());
    let misplaced = misplaced.collect::<Vec<_>>().join(" ");
    if worker && !misplaced.is_empty() {
        errors.push(format!(
            "the following document kinds are only allowed on control plane machines: [{misplaced}]"
        ));
    }
    errors
}

fn images(config: &Config, talos: Minor) -> Vec<String> {
    if talos < Minor::v1(11) {
        return Vec::new();
    }
    let static_pods = COMPONENTS.into_iter().zip(&config.control_plane);
    let components = static_pods.filter_map(|(name, pod)| Some((name, pod.as_ref()?)));
    let check = |(name, component): (&str, &super::config::Component)| {
        let why = match &component.version {
            None => format!("invalid image reference: {:?}", component.image),
            Some(version) if version.minor() < Minor::v1(talos.minor + 18) => {
                format!("version of Kubernetes {version} is too old to be used with Talos {talos}")
            }
            Some(version) if version.minor() > Minor::v1(talos.minor + 23) => {
                format!("version of Kubernetes {version} is too new to be used with Talos {talos}")
            }
            Some(_) => return None,
        };
        Some(format!("{name} image is not valid: {why}"))
    };
    components
        .chain([("kubelet", &config.kubelet)])
        .filter_map(check)
        .collect()
}

/// Whether a refusal comes from reading the config, and not from judging it.
pub fn is_about_decoding(why: &str) -> bool {
    ["decode error", "duplicate document", "unknown keys"]
        .iter()
        .any(|start| why.starts_with(start))
        || why.ends_with("not registered")
}
