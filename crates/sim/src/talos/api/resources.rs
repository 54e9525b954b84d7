//! The resources that a node shows. Only machine configs and definitions have a `proto_spec`; all
//! have a `yaml_spec`.

use std::collections::BTreeMap;

use prost::Message;
use serde_json::{Value, json};

use super::inspect::service_states;
use crate::guests::Guests;
use crate::talos::config::{COMPONENTS, Config};
use crate::talos::machine::{Boot, Machine, Phase};
use crate::talos::manifests;
use kedge_base::Time;
use kedge_base::yaml::{self, Node};
use kedge_sys::wire::config::MachineConfigSpec;
use kedge_sys::wire::cosi::{ResourceDefinitionSpec, Spec};

type Items = fn(&Guests, &Machine, &Boot) -> Vec<Item>;

pub struct Type {
    pub namespace: &'static str,
    pub name: &'static str,
    /// The first minor that has it.
    pub since: u64,
    pub sensitive: bool,
    aliases: &'static str,
    pub items: Items,
}

pub struct Item {
    pub id: String,
    pub version: u64,
    /// Unless it dates from the boot.
    pub updated: Option<Time>,
    pub annotations: BTreeMap<String, String>,
    pub spec: Spec,
}

const fn open(
    namespace: &'static str,
    name: &'static str,
    aliases: &'static str,
    items: Items,
) -> Type {
    Type {
        namespace,
        name,
        since: 0,
        sensitive: false,
        aliases,
        items,
    }
}

const fn sensitive(
    namespace: &'static str,
    name: &'static str,
    aliases: &'static str,
    items: Items,
) -> Type {
    Type {
        sensitive: true,
        ..open(namespace, name, aliases, items)
    }
}

pub static TYPES: [Type; 20] = [
    open(
        "meta",
        "ResourceDefinitions.meta.cosi.dev",
        "resourcedefinition rd",
        definitions,
    ),
    sensitive(
        "config",
        "MachineConfigs.config.talos.dev",
        "machineconfig mc",
        machine_configs,
    ),
    open(
        "runtime",
        "MachineStatuses.runtime.talos.dev",
        "machinestatus ms",
        machine_status,
    ),
    open(
        "runtime",
        "ExtensionStatuses.runtime.talos.dev",
        "extensionstatus extensions",
        extensions,
    ),
    open(
        "runtime",
        "Services.v1alpha1.talos.dev",
        "service svc",
        services,
    ),
    Type {
        since: 10,
        ..open("runtime", "Versions.runtime.talos.dev", "version", version)
    },
    Type {
        since: 14,
        ..open("runtime", "BootIDs.runtime.talos.dev", "bootid", boot_id)
    },
    Type {
        since: 14,
        ..open(
            "runtime",
            "ImageFactorySchematics.runtime.talos.dev",
            "imagefactoryschematic",
            schematic,
        )
    },
    open(
        "hardware",
        "SystemInformations.hardware.talos.dev",
        "systeminformation",
        system_information,
    ),
    open(
        "runtime",
        "SecurityStates.talos.dev",
        "securitystate",
        security_state,
    ),
    open(
        "network",
        "LinkStatuses.net.talos.dev",
        "linkstatus link links",
        links,
    ),
    open(
        "etcd",
        "EtcdMembers.etcd.talos.dev",
        "etcdmember",
        etcd_member,
    ),
    open(
        "k8s",
        "Nodenames.kubernetes.talos.dev",
        "nodename",
        node_name,
    ),
    sensitive(
        "k8s",
        "KubeletSpecs.kubernetes.talos.dev",
        "kubeletspec",
        kubelet_spec,
    ),
    open(
        "k8s",
        "StaticPods.kubernetes.talos.dev",
        "staticpod",
        static_pods,
    ),
    open(
        "controlplane",
        "Manifests.kubernetes.talos.dev",
        "manifest",
        bootstrap_manifests,
    ),
    open(
        "controlplane",
        "ExtraManifestsConfigs.kubernetes.talos.dev",
        "extramanifestsconfig",
        extra_manifests,
    ),
    sensitive(
        "controlplane",
        "APIServerConfigs.kubernetes.talos.dev",
        "apiserverconfig",
        static_pod::<0>,
    ),
    open(
        "controlplane",
        "ControllerManagerConfigs.kubernetes.talos.dev",
        "controllermanagerconfig",
        static_pod::<1>,
    ),
    open(
        "controlplane",
        "SchedulerConfigs.kubernetes.talos.dev",
        "schedulerconfig",
        static_pod::<2>,
    ),
];

impl Item {
    fn new(id: &str, spec: Value) -> Self {
        Self::encoded(id, to_yaml(spec))
    }

    fn encoded(id: &str, yaml_spec: String) -> Self {
        Self {
            id: id.to_owned(),
            version: 1,
            updated: None,
            annotations: BTreeMap::new(),
            spec: Spec {
                proto_spec: Vec::new(),
                yaml_spec,
            },
        }
    }
}

fn to_yaml(value: Value) -> String {
    yaml::to_text(&[Node::from(value)]).to_string()
}

fn definitions(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    let define = |kind: &Type| {
        let plural = kind.name.split('.').next().unwrap_or_default();
        let aliases: Vec<_> = kind.aliases.split(' ').map(str::to_owned).collect();
        let spec = ResourceDefinitionSpec {
            resource_type: kind.name.to_owned(),
            display_type: plural
                .strip_suffix("uses")
                .map_or(plural.trim_end_matches('s').into(), |stem| {
                    format!("{stem}us")
                }),
            default_namespace: kind.namespace.to_owned(),
            all_aliases: [vec![plural.to_lowercase()], aliases.clone()].concat(),
            aliases,
            sensitivity: kind.sensitive.into(),
        };
        let shown =
            json!({"type": kind.name, "defaultNamespace": kind.namespace, "aliases": spec.aliases});
        let mut item = Item::new(&kind.name.to_lowercase(), shown);
        item.spec.proto_spec = spec.encode_to_vec();
        item
    };
    TYPES
        .iter()
        .filter(|kind| boot.since(kind.since))
        .map(define)
        .collect()
}

fn machine_configs(_: &Guests, machine: &Machine, boot: &Boot) -> Vec<Item> {
    let describe = |id, config: &Config| {
        let quoted = || {
            config
                .quoted
                .get_or_init(|| to_yaml(json!(*config.text)))
                .clone()
        };
        let mut item = Item::encoded(
            id,
            if boot.since(12) {
                quoted()
            } else {
                config.text.to_string()
            },
        );
        if boot.since(12) {
            item.annotations
                .insert("talos.dev/yaml-spec".to_owned(), "1".to_owned());
        }
        item.spec.proto_spec = MachineConfigSpec {
            yaml_marshalled: config.text.as_bytes().to_vec(),
        }
        .encode_to_vec();
        Item {
            version: boot.config_version,
            updated: Some(boot.configured),
            ..item
        }
    };
    let mut items = Vec::new();
    if let Some(config) = machine.disk.config.as_ref()
        && boot.since(10)
    {
        items.push(describe("persistent", config));
    }
    if let Some(config) = boot.config.as_ref() {
        items.push(describe("v1alpha1", config));
    }
    items
}

/// Only a node that boots or runs has conditions, so any other is "ready".
fn machine_status(guests: &Guests, machine: &Machine, boot: &Boot) -> Vec<Item> {
    let stage = boot
        .sequence
        .as_ref()
        .and_then(|sequence| sequence.stage())
        .unwrap_or(match boot.phase {
            Phase::Maintenance => "maintenance",
            Phase::Running if !boot.lacks_agent_port => "running",
            _ => "booting",
        });
    let mut unmet = Vec::new();
    if matches!(stage, "booting" | "running") {
        let states = service_states(boot);
        let needed = ["kubelet"]
            .into_iter()
            .chain(boot.is_control_plane().then_some("etcd"));
        let services = needed.filter_map(|name| {
            match states
                .iter()
                .find(|state| state.0 == name)
                .and_then(|state| state.2)
            {
                None => Some(format!("{name} not running")),
                Some(healthy) => (!healthy).then(|| format!("{name} not healthy")),
            }
        });
        let name = &*boot.node_name;
        let pods = COMPONENTS.iter().zip(&boot.static_pods);
        let pods = pods.filter(|(_, pod)| pod.running.as_ref().is_some_and(|pod| !pod.ready));
        let pods = pods.map(|(component, _)| format!("kube-system/{component}-{name} not ready"));
        let node = guests
            .cluster_of(machine)
            .and_then(|cluster| cluster.etcd_cluster()?.store.node(name));
        let node = match node {
            Some(node) if boot.runs_services() => {
                (node.parsed.ready != Some(true)).then(|| format!("node {name:?} is not ready"))
            }
            _ => Some(format!("node {name:?} status is not available yet")),
        };
        let checks = [
            ("services", services.collect()),
            ("staticPods", pods.collect()),
            ("nodeReady", Vec::from_iter(node)),
        ];
        let failed = checks
            .into_iter()
            .filter(|(_, problems)| !problems.is_empty());
        unmet.extend(
            failed.map(|(name, problems)| json!({"name": name, "reason": problems.join(", ")})),
        );
    }
    vec![Item::new(
        "machine",
        json!({"stage": stage, "status": {"ready": unmet.is_empty(), "unmetConditions": unmet}}),
    )]
}

fn extensions(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    let describe = |id: &String| {
        let metadata = json!({
            "name": "schematic",
            "version": id,
            "author": "Image Factory",
            "description": "The schematic that this image was built from.",
            "compatibility": {"talos": {"version": ">= 1.0.0"}},
        });
        Item::new("0", json!({"image": "0.sqsh", "metadata": metadata}))
    };
    boot.image.schematic.iter().map(describe).collect()
}

fn services(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    let describe = |(id, _, healthy): (_, _, Option<bool>)| {
        Some(Item::new(
            id,
            json!({"running": true, "healthy": healthy?, "unknown": false}),
        ))
    };
    service_states(boot)
        .into_iter()
        .filter_map(describe)
        .collect()
}

fn version(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    let mut spec = json!({"version": boot.image.version});
    if boot.since(13) {
        spec["name"] = json!("Talos");
    }
    vec![Item::new("version", spec)]
}

fn boot_id(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    vec![Item::new("boot-id", json!({"bootID": boot.id}))]
}

fn schematic(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    let spec = |id| json!({"schematicId": id, "flavor": "Image Factory", "apiUrl": "https://factory.talos.dev/"});
    boot.image
        .schematic
        .iter()
        .map(|id| Item::new("image-factory-schematic", spec(id)))
        .collect()
}

fn system_information(_: &Guests, machine: &Machine, _: &Boot) -> Vec<Item> {
    let product = "Standard PC (Q35 + ICH9, 2009)";
    let spec =
        json!({"manufacturer": "QEMU", "productName": product, "uuid": machine.hardware.uuid});
    vec![Item::new("systeminformation", spec)]
}

fn security_state(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    vec![Item::new(
        "securitystate",
        json!({"secureBoot": boot.image.has_secure_boot}),
    )]
}

fn links(_: &Guests, machine: &Machine, _: &Boot) -> Vec<Item> {
    let link = |name, kind, mac: &str| Item::new(name, json!({"type": kind, "hardwareAddr": mac}));
    let first = machine
        .hardware
        .mac
        .iter()
        .map(|mac| link("eth0", "ether", mac));
    first
        .chain([link("lo", "loopback", "00:00:00:00:00:00")])
        .collect()
}

fn etcd_member(_: &Guests, machine: &Machine, boot: &Boot) -> Vec<Item> {
    let id = if boot.etcd_is_healthy() {
        machine.member_id()
    } else {
        None
    };
    id.into_iter()
        .map(|id| Item::new("local", json!({"memberID": format!("{id:016x}")})))
        .collect()
}

fn node_name(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    let spec =
        json!({"nodename": *boot.node_name, "hostnameVersion": "1", "skipNodeRegistration": false});
    Vec::from_iter(boot.config.is_some().then(|| Item::new("nodename", spec)))
}

fn kubelet_spec(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    let spec = |config: &Config| json!({"image": *config.kubelet.image, "expectedNodename": *boot.node_name, "config": {}});
    boot.config
        .iter()
        .map(|config| Item {
            updated: Some(boot.kubelet_configured),
            ..Item::new("kubelet", spec(config))
        })
        .collect()
}

/// What the kubelet finds at its next poll. Talos renders none while etcd is unhealthy.
fn static_pods(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    if !boot.etcd_is_healthy() {
        return Vec::new();
    }
    let components = boot.config.iter().flat_map(|config| &config.control_plane);
    let pods = components
        .zip(COMPONENTS)
        .zip(&boot.static_pods)
        .filter_map(|((component, name), pod)| {
            let annotations = json!({"talos.dev/config-version": pod.config_version.to_string()});
            let metadata =
                json!({"name": name, "namespace": "kube-system", "annotations": annotations});
            let spec = json!({"containers": [{"name": name, "image": *component.as_ref()?.image}]});
            Some(Item::new(
                name,
                json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
            ))
        });
    pods.collect()
}

fn bootstrap_manifests(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    if !boot.is_control_plane() || !boot.runs_services() {
        return Vec::new();
    }
    let manifests = boot
        .config
        .iter()
        .flat_map(|config| manifests::of(config, boot.minor()).iter());
    manifests
        .map(|manifest| Item::encoded(&manifest.id, manifest.yaml.clone()))
        .collect()
}

fn extra_manifests(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    if !boot.is_control_plane() {
        return Vec::new();
    }
    boot.config
        .iter()
        .map(|config| {
            Item::new(
                "extra-manifests",
                json!({"extraManifests": manifests::extra(config)}),
            )
        })
        .collect()
}

/// Its version is what the pod's `talos.dev/config-version` annotation comes to show.
fn static_pod<const INDEX: usize>(_: &Guests, _: &Machine, boot: &Boot) -> Vec<Item> {
    let component = boot
        .config
        .iter()
        .filter_map(|config| config.control_plane[INDEX].as_ref());
    let items =
        component.map(|component| Item::new(COMPONENTS[INDEX], json!({"image": *component.image})));
    items
        .map(|item| Item {
            version: boot.static_pods[INDEX].config_version,
            ..item
        })
        .collect()
}
