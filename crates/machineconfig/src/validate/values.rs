//! Rules that Talos has for single values, beyond their types.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use regex::Regex;

use crate::document::{self, text_at};
use kedge_base::yaml::{Node, Value};

pub struct Rule {
    /// Separated by spaces. A list on the way stands for each of its items.
    places: &'static str,
    holds: fn(&Node) -> bool,
    /// Completes "`PLACE` must …".
    pub requirement: &'static str,
}

const RULES: &[Rule] = &[
    Rule {
        places: "machine.network.interfaces",
        holds: |links| {
            items(links)
                .all(|link| link.get("interface").is_some() != link.get("deviceSelector").is_some())
        },
        requirement: "name each link by either `interface` or `deviceSelector`",
    },
    Rule {
        places: "machine.network.interfaces.addresses machine.network.interfaces.vlans.addresses",
        holds: |list| texts(list).all(is_address_or_subnet),
        requirement: "hold IP addresses, such as 192.0.2.5/24",
    },
    Rule {
        places: "machine.kubelet.nodeIP.validSubnets KubeNodeConfig.nodeIP.validSubnets \
                 cluster.etcd.advertisedSubnets cluster.etcd.listenSubnets",
        holds: |list| {
            texts(list).all(|text| is_address_or_subnet(text.strip_prefix('!').unwrap_or(text)))
        },
        requirement: "hold subnets, such as 192.0.2.0/24",
    },
    Rule {
        places: "machine.network.interfaces.vip.ip Layer2VIPConfig.name",
        holds: |node| texts(node).all(|text| text.parse::<IpAddr>().is_ok()),
        requirement: "be an IP address, without a prefix length",
    },
    Rule {
        places: "machine.network.interfaces.routes.gateway",
        holds: |node| texts(node).all(|text| text.is_empty() || text.parse::<IpAddr>().is_ok()),
        requirement: "be an IP address, without a prefix length",
    },
    Rule {
        places: "machine.network.interfaces.routes.network",
        holds: |node| texts(node).all(|text| text.is_empty() || text.parse::<IpNet>().is_ok()),
        requirement: "be a subnet, such as 0.0.0.0/0",
    },
    Rule {
        places: "machine.nodeLabels machine.nodeAnnotations machine.nodeTaints \
                 KubeNodeConfig.labels KubeNodeConfig.annotations KubeNodeConfig.taints",
        holds: |map| entries(map).all(|(key, _)| LABEL_KEY.is_match(key)),
        requirement: "have keys like `example.com/name`, of letters, digits, `-`, `_` and `.`",
    },
    Rule {
        places: "machine.nodeLabels KubeNodeConfig.labels",
        holds: |map| entries(map).all(|(_, value)| LABEL_VALUE.is_match(value)),
        requirement: "have values of at most 63 letters, digits, `-`, `_` and `.`",
    },
    Rule {
        places: "machine.nodeTaints KubeNodeConfig.taints",
        holds: |map| {
            entries(map).all(|(_, value)| {
                TAINT_EFFECTS.contains(&value.rsplit(':').next().unwrap_or(value))
            })
        },
        requirement: "have values that end in NoSchedule, PreferNoSchedule or NoExecute",
    },
    Rule {
        places: "machine.kubelet.extraConfig KubeletConfig.config",
        holds: |map| {
            entries(map)
                .all(|(key, _)| !KUBELET_RESERVED.split(' ').any(|reserved| reserved == key))
        },
        requirement: "leave alone the fields that Talos sets itself, such as `port` and `authentication`",
    },
    Rule {
        places: "KubeAPIServerConfig.extraArgs",
        holds: |flags| {
            has_no_key_from(flags, &["anonymous-auth", "authentication-config", "oidc-"])
        },
        requirement: "leave `oidc-*`, `anonymous-auth` and `authentication-config` to a `KubeAuthenticationConfig`",
    },
    Rule {
        places: "KubeAPIServerConfig.extraArgs",
        holds: |flags| {
            has_no_key_from(
                flags,
                &[
                    "authorization-config",
                    "authorization-mode",
                    "authorization-webhook-",
                ],
            )
        },
        requirement: "leave the `authorization-*` flags to `KubeAuthorizerConfig` documents",
    },
    Rule {
        places: "KubeInlineManifestConfig.name KubeExternalManifestConfig.name KubeStaticPodConfig.name",
        holds: |name| texts(name).all(|name| name.is_empty() || SUBDOMAIN.is_match(name)),
        requirement: "be lower-case letters, digits, `-` and `.`",
    },
    Rule {
        places: "ResolverConfig.hostDNS",
        holds: |dns| {
            let is_on = |key| text_at(dns, &[key]) == Some("true");
            is_on("enabled") || !(is_on("forwardKubeDNSToHost") || is_on("resolveMemberNames"))
        },
        requirement: "be enabled, or have `forwardKubeDNSToHost` and `resolveMemberNames` off too",
    },
    Rule {
        places: "ResolverConfig.nameservers",
        holds: |servers| {
            items(servers)
                .all(|it| it.get("protocol").is_some() == it.get("tlsServerName").is_some())
        },
        requirement: "have a `tlsServerName` for each DoT or DoH server, and for no other",
    },
    Rule {
        places: "cluster.network.cni",
        holds: |cni| match text_at(cni, &["name"]) {
            Some("flannel" | "none") => cni.get("urls").is_none(),
            name => name == Some("custom"),
        },
        requirement: "have a `name` of flannel, none or custom, and `urls` only for custom",
    },
    Rule {
        places: "cluster.inlineManifests",
        holds: |list| {
            items(list).all(|item| text_at(item, &["name"]).is_some()) && are_distinct(list, "name")
        },
        requirement: "give each manifest a name of its own",
    },
    Rule {
        places: "VolumeConfig.encryption UserVolumeConfig.encryption RawVolumeConfig.encryption SwapVolumeConfig.encryption",
        holds: |encryption| text_at(encryption, &["provider"]) == Some("luks2"),
        requirement: "have `provider: luks2`",
    },
    Rule {
        places: "VolumeConfig.encryption.keys UserVolumeConfig.encryption.keys RawVolumeConfig.encryption.keys \
                 SwapVolumeConfig.encryption.keys machine.systemDiskEncryption.state.keys \
                 machine.systemDiskEncryption.ephemeral.keys",
        holds: |keys| {
            let has_source = |key: &Node| {
                ["static", "nodeID", "kms", "tpm"]
                    .iter()
                    .any(|source| key.get(source).is_some())
            };
            items(keys).next().is_some()
                && items(keys).all(has_source)
                && are_distinct(keys, "slot")
        },
        requirement: "hold keys, each with a `slot` of its own and one of `static`, `nodeID`, `kms` and `tpm`",
    },
    Rule {
        places: "UserVolumeConfig.name RawVolumeConfig.name SwapVolumeConfig.name",
        holds: |name| {
            texts(name).all(|name| {
                name.len() <= 34 && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
            })
        },
        requirement: "be at most 34 letters, digits and hyphens",
    },
    Rule {
        places: "NetworkRuleConfig.portSelector.ports",
        holds: |ports| items(ports).next().is_some(),
        requirement: "name a port",
    },
    Rule {
        places: "ExtensionServiceConfig.configFiles",
        holds: |files| {
            items(files).all(|file| {
                text_at(file, &["content"])
                    .and(text_at(file, &["mountPath"]))
                    .is_some()
            })
        },
        requirement: "give each file a `content` and a `mountPath`",
    },
];

const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
const KUBELET_RESERVED: &str = "apiVersion authentication authorization cgroupRoot kind kubeletCgroups port \
                                protectKernelDefaults resolvConf rotateCertificates seccompDefault staticPodPath systemCgroups";

const WORD: &str = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";
static LABEL_KEY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!("^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?{WORD}$")).expect("a constant pattern")
});
static SUBDOMAIN: LazyLock<Regex> = LazyLock::new(|| {
    let label = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
    Regex::new(&format!(r"^{label}(\.{label})*$")).expect("a constant pattern")
});
static LABEL_VALUE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("^({WORD})?$")).expect("a constant pattern"));

/// A kind, the keys below it, both as the rule writes them, and the rule.
type Place = (&'static str, Vec<&'static str>, &'static str, &'static Rule);

static PLACES: LazyLock<Vec<Place>> = LazyLock::new(|| {
    let places = RULES.iter().flat_map(|rule| {
        rule.places
            .split(' ')
            .map(move |place| (document::split(place), place, rule))
    });
    places
        .map(|((kind, path), place, rule)| (kind, path, place, rule))
        .collect()
});

/// Each place of an encoded document that breaks a rule.
pub fn broken(document: &Node) -> impl Iterator<Item = (&'static str, &'static Rule)> {
    let own = PLACES
        .iter()
        .filter(|(kind, ..)| *kind == document::kind_of(document));
    own.filter(|(_, path, _, rule)| !all_at(document, path, rule.holds))
        .map(|(.., place, rule)| (*place, *rule))
}

fn all_at(node: &Node, path: &[&str], holds: fn(&Node) -> bool) -> bool {
    match (path.split_first(), &node.value) {
        (None, _) => holds(node),
        (Some(_), Value::List(items)) => items.iter().all(|item| all_at(item, path, holds)),
        (Some((key, rest)), _) => node.get(key).is_none_or(|child| all_at(child, rest, holds)),
    }
}

fn items(list: &Node) -> impl Iterator<Item = &Node> {
    list.as_list().into_iter().flatten()
}

/// A text, or those of a list.
fn texts(node: &Node) -> impl Iterator<Item = &str> {
    items(node).chain([node]).filter_map(Node::as_text)
}

fn entries(map: &Node) -> impl Iterator<Item = (&str, &str)> {
    map.as_map()
        .into_iter()
        .flatten()
        .map(|(key, node)| (key.as_str(), node.as_text().unwrap_or_default()))
}

fn has_no_key_from(map: &Node, prefixes: &[&str]) -> bool {
    entries(map).all(|(key, _)| !prefixes.iter().any(|prefix| key.starts_with(prefix)))
}

fn are_distinct(list: &Node, key: &str) -> bool {
    let mut seen = BTreeSet::new();
    items(list).all(|item| seen.insert(text_at(item, &[key])))
}

fn is_address_or_subnet(text: &str) -> bool {
    text.parse::<IpNet>().is_ok() || text.parse::<IpAddr>().is_ok()
}
