//! A site for a simulator, with fresh keys.

use std::collections::BTreeMap;

use secrecy::SecretString;

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_machineconfig::{Bundle, Feature, ServiceAccountKey, compatibility};
use kedge_model::{Minor, Pin, Role, Upstream};
use kedge_sim::charts::HELLO_VERSIONS;
use kedge_sim::{BRIDGE, Kube, SHARED_STORAGE, Settings, Simulator, TEMPLATE};
use kedge_spec::renovate;

/// Three control planes, and workers from .21 to .254.
pub const MAX_NODES: u8 = 237;

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub clusters: u8,
    pub nodes: u8,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            clusters: 1,
            nodes: 5,
        }
    }
}

pub struct Sample {
    /// By path from the site's root.
    pub files: BTreeMap<String, String>,
    /// The text of an age key file.
    pub key: SecretString,
}

impl Sample {
    pub fn new(simulator: &Simulator, shape: Shape, now: Time) -> Result<Self, Problem> {
        let settings = simulator.settings();
        let (key, recipient) = kedge_sops::generate_key();
        let encrypt = |documents: &[yaml::Node]| {
            kedge_sops::encrypt_yaml(documents, std::slice::from_ref(&recipient), now)
        };
        let token = yaml::documents(&format!("proxmox:\n  token: {}\n", simulator.token()))?;
        let mut files = BTreeMap::from(
            [
                ("kedge.yaml", site_file(simulator)),
                ("proxmox-ca.pem", simulator.proxmox_ca()),
                (
                    ".sops.yaml",
                    format!("creation_rules:\n  - age: {recipient}\n"),
                ),
                ("secrets/secrets.sops.yaml", encrypt(&token)?),
                ("talos/version", format!("{}\n", settings.talos)),
                ("talos/schematic.yaml", "customization: {}\n".into()),
                ("talos/resolver.yaml", resolver(settings)),
                (
                    "talos/gpu.yaml",
                    "machine:\n  sysctls:\n    net.core.bpf_jit_harden: \"1\"\n".into(),
                ),
            ]
            .map(|(path, text)| (path.to_owned(), text)),
        );
        for number in 1..=shape.clusters {
            let name = cluster_name(number);
            let bundle = Bundle::generate(now, ServiceAccountKey::P256);
            files.insert(
                format!("secrets/{name}.sops.yaml"),
                encrypt(&[bundle.to_node()])?,
            );
            files.insert(
                format!("clusters/{name}.yaml"),
                cluster_file(settings, number, shape.nodes),
            );
        }
        if settings.kube == Kube::Real {
            files.extend(hello(simulator).map(|(name, text)| (format!("k8s/hello/{name}"), text)));
        }
        files.insert(renovate::FILES[0].into(), renovate_config(simulator, shape));
        Ok(Self { files, key })
    }
}

fn hello(simulator: &Simulator) -> [(&'static str, String); 3] {
    [
        (
            "component.yaml",
            format!(
                "chart: hello\nrepository: {}\nnamespace: hello\n",
                simulator.charts_url()
            ),
        ),
        ("version", format!("{}\n", HELLO_VERSIONS[0])),
        ("values.yaml", "message: Hello from Git\n".into()),
    ]
}

fn renovate_config(simulator: &Simulator, shape: Shape) -> String {
    let pin = |path: &str, key, upstream| Pin {
        path: path.into(),
        key,
        version: String::new(),
        upstream,
        only_for: None,
    };
    let cluster = |number| Pin {
        only_for: (shape.clusters > 1).then(|| cluster_name(number)),
        ..pin(
            &format!("clusters/{}.yaml", cluster_name(number)),
            Some("kubernetes"),
            Upstream::Kubernetes,
        )
    };
    let mut pins: Vec<_> = (1..=shape.clusters)
        .map(cluster)
        .chain([pin("talos/version", None, Upstream::Talos)])
        .collect();
    if simulator.settings().kube == Kube::Real {
        pins.push(pin(
            "k8s/hello/version",
            None,
            Upstream::Repository {
                url: simulator.charts_url(),
                chart: "hello".into(),
            },
        ));
    }
    pins.sort();
    renovate::text(&renovate::updated(
        None,
        renovate::Versions {
            pins: &pins,
            folder: "",
        },
    ))
}

fn cluster_name(number: u8) -> String {
    if number == 1 {
        "demo".into()
    } else {
        format!("demo{number}")
    }
}

fn contract(settings: &Settings) -> Minor {
    settings
        .talos
        .minor()
        .clamp(compatibility::OLDEST_KNOWN, compatibility::NEWEST_KNOWN)
}

fn site_file(simulator: &Simulator) -> String {
    format!(
        "format: 1
site: home
imageFactory: {}
proxmox:
  lab:
    endpoints: [{}]
    token: {{secret: proxmox.token}}
    ca: proxmox-ca.pem
{}",
        simulator.factory_url(),
        simulator.proxmox_urls().join(", "),
        if simulator.settings().bare {
            sdn(simulator.settings())
        } else {
            String::new()
        },
    )
}

fn sdn(settings: &Settings) -> String {
    let peers = settings
        .host_addresses()
        .map(|(_, api)| api.ip().to_string())
        .collect::<Vec<_>>()
        .join(", ");
    format!(
        "    sdn:
      zones:
        k8s: {{type: vxlan, peers: [{peers}], mtu: 1450}}
      vnets:
        {BRIDGE}: {{zone: k8s, tag: 5001}}
"
    )
}

fn resolver(settings: &Settings) -> String {
    let server = format!("127.{}.0.253", settings.network);
    if Feature::NetworkDocuments.is_in(contract(settings)) {
        format!("apiVersion: v1alpha1\nkind: ResolverConfig\nnameservers:\n  - address: {server}\n")
    } else {
        format!("machine:\n  network:\n    nameservers: [{server}]\n")
    }
}

fn cluster_file(settings: &Settings, number: u8, nodes: u8) -> String {
    let name = cluster_name(number);
    let contract = contract(settings);
    let subnet = format!("127.{}.{number}", settings.network);
    let supported =
        compatibility::kubernetes_range(contract).expect("a known contract has a range");
    let kubernetes = format!("{}.5", Minor::v1(36).min(*supported.end()));
    let control_planes = if nodes >= 3 { 3 } else { 1 };
    let roles = [
        (Role::ControlPlane, control_planes),
        (Role::Worker, nodes - control_planes),
    ];
    let nodes = roles.into_iter().flat_map(|(role, count)| {
        (1..=count).map(move |index| node_line(settings, number, role, index))
    });
    format!(
        "proxmox: lab
talos:
  version: {{file: talos/version}}
  contract: {contract}
  secrets: secrets/{name}.sops.yaml
  schematic: talos/schematic.yaml
  patches:
    all: [talos/resolver.yaml]
kubernetes:
  version: {kubernetes}
network: {{bridge: {BRIDGE}, subnet: {subnet}.0/24, gateway: {subnet}.1, vip: {subnet}.10}}
vm:
{template}  storage: {SHARED_STORAGE}
  cpu: x86-64-v3
  cores: 2
  memory: 4096
  disk: 20
ha: true
{components}policy:
  mode: enforce
  settle: 1s
nodes:
{nodes}",
        kubernetes = kubernetes.trim_start_matches('v'),
        template = if settings.bare {
            String::new()
        } else {
            format!("  template: {TEMPLATE}\n")
        },
        components = if settings.kube == Kube::Real {
            "components: [hello]\n"
        } else {
            ""
        },
        nodes = nodes.collect::<String>(),
    )
}

/// The line that declares the `index`th node of a role, from 1. `nodes` comes last in its file, so
/// this can be appended.
pub fn node_line(settings: &Settings, cluster: u8, role: Role, index: u8) -> String {
    let (kind, octet, place) = match role {
        Role::ControlPlane => ("cp", 10 + index, usize::from(index) - 1),
        Role::Worker => ("w", 20 + index, usize::from(index) + 2),
    };
    let own = match (role, index) {
        (Role::Worker, 1) => ", vm: {memory: 8192}",
        (Role::Worker, 2) => ", patches: [talos/gpu.yaml]",
        _ => "",
    };
    format!(
        "  {}-{kind}{index}: {{role: {role}, host: pve{}, ip: 127.{}.{cluster}.{octet}, vmid: {}{own}}}\n",
        cluster_name(cluster),
        place % settings.hosts + 1,
        settings.network,
        5_000_000 + u32::from(cluster) * 1000 + u32::from(octet),
    )
}
