//! kedge's entries in the config: a regex manager for each version, and the rules that go with
//! them.

use serde_json::{Value, json};

use super::Versions;
use kedge_model::{Pin, Upstream};

pub const KEYS: [&str; 2] = ["customManagers", "packageRules"];
/// An entry whose description starts like this is kedge's to replace.
const SIGNATURE: &str = "kedge: ";
const TALOS: &str = "siderolabs/talos";
const KUBERNETES: &str = "kubernetes/kubernetes";
/// Talos runs only a Kubernetes that has this image, which appears some time after the release.
const KUBELET: &str = "siderolabs/kubelet";
/// Unlike GitHub's list of releases, it answers without a token.
const TALOS_REGISTRY: &str = "https://ghcr.io";
const VERSION: &str = r"(?<currentValue>v?\d+\.\d+\.\d+[\w.+-]*)";

pub fn is_own(entry: &Value) -> bool {
    entry["description"]
        .as_str()
        .is_some_and(|description| description.starts_with(SIGNATURE))
}

/// In the order of `KEYS`.
pub fn all(Versions { pins, folder }: Versions) -> [Vec<Value>; 2] {
    let minors = json!({
        "description": format!("{SIGNATURE}Talos and Kubernetes go a minor at a time"),
        "matchManagers": [super::MANAGER],
        "matchDepNames": [TALOS, KUBERNETES],
        "allowedVersions": "<{{major}}.{{add minor 2}}.0",
        "separateMinorPatch": true,
        "separateMultipleMinor": true,
        "pinDigests": false,
        "commitMessageTopic": "{{depName}}",
        "sourceUrl": "https://github.com/{{depName}}",
    });
    let mut rules = vec![minors];
    for pin in pins {
        let mut rule = json!({"description": format!("{SIGNATURE}{folder}{}", pin.path), "matchFileNames": [format!("{folder}{}", pin.path)]});
        if let Some(cluster) = &pin.only_for {
            rule["additionalBranchPrefix"] = format!("{cluster}-").into();
            rule["commitMessageSuffix"] = format!("on {cluster}").into();
        }
        if matches!(pin.upstream, Upstream::Registry { .. }) {
            rule["pinDigests"] = false.into();
        }
        if pin.only_for.is_some() || rule.get("pinDigests").is_some() {
            rules.push(rule);
        }
    }
    [pins.iter().map(|pin| manager(pin, folder)).collect(), rules]
}

pub fn manager(pin: &Pin, folder: &str) -> Value {
    let (datasource, name, registry) = match &pin.upstream {
        Upstream::Talos => ("docker", TALOS, Some(TALOS_REGISTRY.into())),
        Upstream::Kubernetes => ("docker", KUBERNETES, Some(TALOS_REGISTRY.into())),
        Upstream::Repository { url, chart } => ("helm", &**chart, Some(url.clone())),
        Upstream::Registry {
            reference,
            plain_http: false,
        } => ("docker", &**reference, None),
        Upstream::Registry {
            reference,
            plain_http: true,
        } => {
            let (host, path) = reference.split_once('/').unwrap_or_default();
            ("docker", path, Some(format!("http://{host}")))
        }
    };
    // Both skip comments, quotes and a byte order mark.
    let expression = match pin.key {
        None => format!(r"(?:^|\n)[^\w#\n]*V?{VERSION}"),
        Some(key) => {
            format!(r#"(?:^[^\w#]?|\n){key}:(?:[^#]|#[^\n]*\n)*?\bversion:\s*["']?V?{VERSION}"#)
        }
    };
    let path = format!("{folder}{}", pin.path);
    let mut escaped = String::new();
    for character in path.chars() {
        if r"\.+*?()|[]{}^$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    let mut manager = json!({
        "description": format!("{SIGNATURE}{name} in {path}"),
        "customType": "regex",
        "managerFilePatterns": [format!("/^{escaped}$/")],
        "matchStrings": [expression],
        "depNameTemplate": name,
        "datasourceTemplate": datasource,
        "versioningTemplate": "semver",
    });
    if let Some(registry) = registry {
        manager["registryUrlTemplate"] = registry.into();
    }
    if pin.upstream == Upstream::Kubernetes {
        manager["packageNameTemplate"] = KUBELET.into();
    }
    manager
}

/// Whether one of kedge's managers is for this version still. A chart may have moved since.
pub fn is_for(manager: &Value, pin: &Pin, folder: &str) -> bool {
    let own = self::manager(pin, folder);
    let is_same = |key| manager[key] == own[key];
    match pin.upstream {
        Upstream::Talos | Upstream::Kubernetes => is_same("depNameTemplate"),
        Upstream::Repository { .. } | Upstream::Registry { .. } => {
            is_same("depNameTemplate") && is_same("registryUrlTemplate")
        }
    }
}
