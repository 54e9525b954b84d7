//! The bootstrap manifests that a control plane renders from its config. It only ever creates those
//! that are missing.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::config::{Config, items};
use crate::kubernetes::fields::Manager;
use crate::kubernetes::store::Store;
use kedge_base::Minor;
use kedge_base::Time;
use kedge_base::yaml::{self, Flavor, Node};

const INVENTORY: &str = "talos-bootstrap-manifests-inventory";

/// Flannel's and CoreDNS's versions from Talos 1.9 on.
const VERSIONS: [(&str, &str); 7] = [
    ("v0.26.5", "v1.12.0"),
    ("v0.26.7", "v1.12.1"),
    ("v0.27.4", "v1.12.4"),
    ("v0.27.4", "v1.14.2"),
    ("0.28.8", "v1.14.6"),
    ("0.28.9", "v1.14.7"),
    ("0.28.9", "v1.14.7"),
];

pub struct Manifest {
    pub id: String,
    objects: Vec<Value>,
    pub yaml: String,
}

/// `talos` is the version that read `config`.
pub fn of(config: &Config, talos: Minor) -> &Arc<[Manifest]> {
    config.manifests.get_or_init(|| {
        let mut manifests = render(config, talos);
        manifests.sort_by(|a, b| a.0.cmp(&b.0));
        let encode = |(id, objects): (String, Vec<Value>)| {
            let yaml = yaml::to_text(&[Node::from(Value::from(objects.clone()))]).to_string();
            Manifest { id, objects, yaml }
        };
        manifests.into_iter().map(encode).collect()
    })
}

fn render(config: &Config, talos: Minor) -> Vec<(String, Vec<Value>)> {
    let documents = &config.documents;
    let (flannel, core_dns) =
        VERSIONS[(talos.minor.saturating_sub(9) as usize).min(VERSIONS.len() - 1)];
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "system-bootstrap-node-bootstrapper"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:node-bootstrapper"},
        "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": "system:bootstrappers:nodes"}],
    });
    let mut manifests = vec![("01-csr-node-bootstrap".to_owned(), vec![binding])];
    let legacy_flannel = match documents.field("/cluster/network") {
        Some(network) => network["cni"]["name"]
            .as_str()
            .is_none_or(|name| name == "flannel"),
        None => talos < Minor::v1(14),
    };
    if legacy_flannel || documents.of_kind("KubeFlannelCNIConfig").next().is_some() {
        let image = format!("ghcr.io/siderolabs/flannel:{flannel}");
        manifests.push((
            "05-flannel".to_owned(),
            workload("DaemonSet", "kube-flannel", &image),
        ));
    }
    if let Some(proxy) = documents.component(
        "KubeProxyConfig",
        "/cluster/proxy",
        "registry.k8s.io/kube-proxy",
        talos,
    ) {
        manifests.push((
            "10-kube-proxy".to_owned(),
            workload("DaemonSet", "kube-proxy", &proxy.image),
        ));
    }
    let dns = documents.setting("KubeCoreDNSConfig", "", "/cluster/coreDNS");
    if dns["disabled"] != true && dns["enabled"] != false {
        let default = format!("registry.k8s.io/coredns/coredns:{core_dns}");
        let image = dns["image"].as_str().unwrap_or(&default);
        manifests.push((
            "11-core-dns".to_owned(),
            workload("Deployment", "coredns", image),
        ));
    }
    // A node only logs a manifest that it cannot read, or download; and here every download fails.
    for extra in extra(config) {
        if let (Some(name), Some(Ok(objects))) = (
            extra["name"].as_str(),
            extra["inlineManifest"]
                .as_str()
                .map(|text| yaml::documents_with(text, Flavor::Rendered)),
        ) {
            manifests.push((
                format!("99-{name}"),
                objects.iter().map(Node::expose_json).collect(),
            ));
        }
    }
    manifests
}

/// Those that the config itself names.
pub fn extra(config: &Config) -> Vec<Value> {
    let documents = &config.documents;
    let cluster = &config.documents.legacy["cluster"];
    let lists = [
        ("05", &cluster["network"]["cni"]["urls"]),
        ("99", &cluster["extraManifests"]),
    ];
    let urls = lists
        .into_iter()
        .flat_map(|(priority, urls)| items(urls).map(move |url| (priority, url, url)));
    let urls = urls.chain(
        documents
            .of_kind("KubeExternalManifestConfig")
            .map(|it| ("99", &it["name"], &it["url"])),
    );
    let inline = items(&cluster["inlineManifests"]).map(|inline| (inline, "contents"));
    let inline = inline.chain(
        documents
            .of_kind("KubeInlineManifestConfig")
            .map(|inline| (inline, "manifest")),
    );
    let inline = inline
        .map(|(it, key)| json!({"name": it["name"], "priority": "99", "inlineManifest": it[key]}));
    urls.map(|(priority, name, url)| json!({"name": name, "priority": priority, "url": url}))
        .chain(inline)
        .collect()
}

fn workload(kind: &str, name: &str, image: &str) -> Vec<Value> {
    let metadata = json!({"name": name, "namespace": "kube-system", "labels": {"k8s-app": name}});
    let pod = json!({"serviceAccountName": name, "containers": [{"name": name, "image": image}]});
    let template = json!({"metadata": {"labels": {"k8s-app": name}}, "spec": pod});
    let mut spec = json!({"selector": {"matchLabels": {"k8s-app": name}}, "template": template});
    if kind == "Deployment" {
        spec["replicas"] = json!(2);
    } else {
        spec["template"]["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    }
    vec![
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}),
    ]
}

pub fn inventory(store: &Store) -> BTreeMap<String, String> {
    let data = store
        .get("configmaps", "kube-system", INVENTORY)
        .and_then(|map| map.json["data"].as_object());
    data.into_iter()
        .flatten()
        .map(|(key, _)| (key.clone(), String::new()))
        .collect()
}

/// From 1.13, whatever the inventory lists is skipped even if it is gone.
pub fn create_missing(store: &mut Store, config: &Config, talos: Minor, now: Time) {
    let keeps_inventory = talos >= Minor::v1(13);
    let manager = if keeps_inventory {
        Manager::applying("talos")
    } else {
        Manager::updating("machined")
    };
    let before = inventory(store);
    let mut listed = before.clone();
    let mut objects: Vec<_> = of(config, talos)
        .iter()
        .flat_map(|manifest| &manifest.objects)
        .collect();
    objects.sort_by_key(|object| {
        object["kind"] != "Namespace" && object["kind"] != "CustomResourceDefinition"
    });
    for object in objects {
        let Some(kind) = store.type_of(object).cloned() else {
            continue;
        };
        let (namespace, name) = kind.place_of(object);
        let key = format!(
            "{namespace}_{}_{}_{}",
            name.replace(':', "__"),
            kind.group,
            kind.kind
        );
        let was_listed = keeps_inventory && listed.insert(key, String::new()).is_some();
        if !was_listed && store.get(&kind.resource(), namespace, name).is_none() {
            let mut object = object.clone();
            if keeps_inventory {
                let mark = json!({"metadata": {"annotations": {"config.k8s.io/owning-inventory": INVENTORY}}});
                json_patch::merge(&mut object, &mark);
            }
            store.put_owned(
                &kind,
                object.clone(),
                BTreeMap::from([(manager.clone(), object)]),
                now,
            );
        }
    }
    if listed != before {
        let metadata = json!({"name": INVENTORY, "namespace": "kube-system"});
        store.put_builtin(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": listed}),
            now,
        );
    }
}
