//! Which Talos and Kubernetes releases go together, and what a Kubernetes release no longer
//! accepts.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::{Config, KubeComponent, document};
use kedge_base::Minor;
use kedge_base::yaml::Node;

pub use super::releases::{NEWEST_KNOWN, OLDEST_KNOWN, etcd_of, kubernetes_range, supports};

static REMOVALS: LazyLock<BTreeMap<(Minor, &str), Vec<&str>>> = LazyLock::new(|| {
    let mut removals = BTreeMap::<_, Vec<_>>::new();
    for line in include_str!("kubernetes-removals.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
    {
        let [release, category, name] = line
            .split(' ')
            .collect::<Vec<_>>()
            .try_into()
            .expect("three words a line");
        removals
            .entry((release.parse().expect("a release such as 1.32"), category))
            .or_default()
            .push(name);
    }
    removals
});

/// The APIs that this release stopped serving, as `resource.version.group`.
pub fn removed_apis(to: Minor) -> &'static [&'static str] {
    REMOVALS.get(&(to, "api")).map_or(&[], Vec::as_slice)
}

/// One sentence for each flag, feature gate and admission plugin in the config that this release
/// removed.
pub fn removed_settings(config: &Config, to: Minor) -> Vec<String> {
    let mut reasons = Vec::new();
    for binary in KubeComponent::ALL {
        let name = binary.to_string();
        let settings = |key: &str| {
            binary
                .places(key)
                .into_iter()
                .filter_map(|place| config.first(&[&place]))
        };
        let keys = |key: &str| {
            settings(key)
                .filter_map(Node::as_map)
                .flat_map(|map| map.keys().map(String::as_str))
        };
        let listed = |flag: &str| {
            let values = settings("extraArgs").filter_map(|arguments| arguments.get(flag));
            let values =
                values.flat_map(|value| value.as_list().unwrap_or(std::slice::from_ref(value)));
            let entries = values
                .filter_map(Node::as_text)
                .flat_map(|text| text.split(','));
            entries
                .filter_map(|entry| entry.split('=').next())
                .map(str::trim)
                .collect::<Vec<_>>()
        };
        let gates = listed("feature-gates")
            .into_iter()
            .chain(keys("extraConfig.featureGates"))
            .chain(keys("config.featureGates"));
        let mut plugins = listed("enable-admission-plugins");
        if binary == KubeComponent::ApiServer {
            let legacy = config
                .first(&["cluster.apiServer.admissionControl"])
                .and_then(Node::as_list)
                .unwrap_or_default();
            let documents = config
                .documents()
                .iter()
                .filter(|node| document::kind_of(node) == "KubeAdmissionControlConfig");
            plugins.extend(
                legacy
                    .iter()
                    .chain(documents)
                    .filter_map(|plugin| document::text_at(plugin, &["name"])),
            );
        }
        let used = [
            ("flag", name.as_str(), keys("extraArgs").collect()),
            ("feature gate", "gate", gates.collect()),
            ("admission plugin", "plugin", plugins),
        ];
        for (noun, category, used) in used {
            let removed = REMOVALS
                .iter()
                .filter(|(key, _)| **key == (to, category))
                .flat_map(|(_, names)| names);
            for removed in removed.filter(|removed| used.contains(removed)) {
                reasons.push(format!(
                    "{name} uses the {noun} `{removed}`, which Kubernetes {to} removed"
                ));
            }
        }
    }
    reasons
}
