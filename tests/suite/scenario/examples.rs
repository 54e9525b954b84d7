//! The repositories in `examples/`, on hosts that have nothing, with a token that has only the
//! documented role.

use std::collections::BTreeMap;
use std::path::Path;

use kedge_machineconfig::{Bundle, ServiceAccountKey};
use kedge_model::{FindingKind, RunOptions};
use kedge_sim::{Fault, Inspection, Pve, Settings, Simulator};
use kedge_sops::Keys;
use regex::Regex;
use secrecy::ExposeSecret;

use super::Lab;
use super::hosts::{assert_has, bare, named, templates};
use crate::support::secrets::sealed;

pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

const OTHER_SECRETS: &str = "s3: {id: GK1, key: 5ec2e7, rpc: 5ec2e7}
kubeadm: {token: abcdef.0123456789abcdef, caCertificate: \"a\\nb\", caKey: \"c\\nd\"}
";

pub fn documented_role(pve: Pve) -> Vec<&'static str> {
    let (_, command) = include_str!("../../../deploy/proxmox-role.sh")
        .split_once("pveum role add Kedge --privs \"")
        .unwrap();
    let privileges = command
        .split('"')
        .next()
        .unwrap()
        .split([' ', '\n', '\\'])
        .filter(|word| !word.is_empty());
    let agent = if pve == Pve::V8 {
        "VM.Monitor"
    } else {
        "VM.GuestAgent.Audit"
    };
    privileges
        .map(|name| if name == "$agent" { agent } else { name })
        .collect()
}

pub fn grant_only_the_role(sim: &Simulator) {
    let role = documented_role(sim.settings().pve);
    assert!(
        role.iter().all(|name| sim.privileges().contains(name)),
        "the role has a privilege that Proxmox lacks"
    );
    for privilege in sim
        .privileges()
        .into_iter()
        .filter(|name| !role.contains(name))
    {
        sim.inject(Fault::RevokePrivilege {
            privilege: privilege.into(),
        })
        .unwrap();
    }
}

/// An example with the simulator's addresses and fresh secrets, and without its components.
pub fn on_loopback(example: &str, sim: &Simulator, keys: &Keys) -> BTreeMap<String, String> {
    let (tree, network) = (
        kedge::source::working_tree(&Path::new(FOLDER).join(example)).unwrap(),
        sim.settings().network,
    );
    let (url, sum) = sim.cloud_image("debian-13-genericcloud-amd64.qcow2");
    let changes = [
        (r"192\.0\.2\.", format!("127.{network}.1.")),
        (r"198\.51\.100\.", format!("127.{network}.2.")),
        (r"203\.0\.113\.", format!("127.{network}.3.")),
        (
            r"endpoints: .*",
            format!(
                "endpoints: [{}]\n    ca: proxmox-ca.pem",
                sim.proxmox_urls().join(", ")
            ),
        ),
        (
            r"(?m)^proxmox:$",
            format!("imageFactory: {}\nproxmox:", sim.factory_url()),
        ),
        (r"url: https://images.*", format!("url: {url}")),
        (r"checksum: .*", format!("checksum: {sum}")),
        (
            r"endpoint: http://.*",
            format!("endpoint: {}", sim.factory_url()),
        ),
        (r"(?m)^components: .*", String::new()),
    ];
    let changes = changes.map(|(pattern, new)| (Regex::new(pattern).unwrap(), new));
    let file = |(path, bytes): (&String, &Result<_, _>)| {
        let text =
            String::from_utf8(Vec::from(AsRef::<[u8]>::as_ref(bytes.as_ref().unwrap()))).unwrap();
        let text = match path.strip_prefix("secrets/") {
            Some("secrets.sops.yaml") => sealed(
                &format!("proxmox:\n  token: {}\n{OTHER_SECRETS}", sim.token()),
                keys,
            ),
            Some(_) => {
                let bundle = Bundle::generate(
                    "2026-01-01T00:00:00Z".parse().unwrap(),
                    ServiceAccountKey::P256,
                );
                sealed(&kedge_base::yaml::to_text(&[bundle.to_node()]), keys)
            }
            None => changes.iter().fold(text, |text, (pattern, new)| {
                pattern.replace_all(&text, new).into_owned()
            }),
        };
        (path.clone(), text)
    };
    tree.files
        .iter()
        .map(file)
        .chain([("proxmox-ca.pem".into(), sim.proxmox_ca())])
        .collect()
}

fn unbuilt(example: &str, settings: Settings) -> Lab {
    let mut lab = Lab::with_nodes(settings, 1);
    lab.files = on_loopback(example, &lab.sim, &lab.keys);
    grant_only_the_role(&lab.sim);
    lab
}

/// With each ISO that was on a host meanwhile.
pub async fn converged_with_isos(example: &str) -> (Lab, BTreeMap<String, bytes::Bytes>) {
    let mut lab = unbuilt(example, bare(Pve::V9));
    let isos = lab.collect_isos();
    lab.converge().await;
    (lab, isos.lock().unwrap().clone())
}

#[tokio::test(start_paused = true)]
async fn the_kubeadm_cluster_s_vms_each_get_an_iso_and_keep_none() {
    let (lab, isos) = converged_with_isos("kubeadm").await;
    assert!(
        ["control", "worker-1", "worker-2"]
            .iter()
            .all(|it| lab.named(it).1.running)
    );
    assert_eq!(
        (isos.len(), lab.seeds(), lab.load().unwrap().warnings),
        (3, vec![], vec![])
    );
}

async fn converged(example: &str, settings: Settings) -> Lab {
    let mut lab = unbuilt(example, settings);
    lab.converge().await;
    assert_eq!(lab.alerts(FindingKind::Refused), [""; 0]);
    assert!(
        !lab.transcript().contains("cannot "),
        "{}",
        lab.transcript()
    );
    lab
}

pub fn assert_is_the_platform(world: &Inspection) {
    let members = |name: &str| world.guests.clusters[name].members.len();
    assert_eq!(
        (members("apps"), members("mgmt"), world.guests.nodes.len()),
        (3, 3, 8)
    );
    assert_eq!(
        Vec::from_iter(world.sdn.applied.keys().filter(|id| !id.contains('-'))),
        ["apps", "k8s", "mgmt"]
    );
    assert!(!world.sdn.is_locked && !world.sdn.has_staged);
    assert_eq!(
        (
            world.ceph_pools["k8s"],
            templates(world).len(),
            world.pools["kubernetes"].len()
        ),
        ((3, 2), 3, 8)
    );
    assert_eq!((world.ha_resources.len(), world.ha_rules.len()), (9, 3));
    let (_, router) = named(world, "router");
    assert!(router.running && router.config["scsi0"].starts_with("k8s:"));
    assert_has(&router, "net2", "bridge=apps,mtu=8950");
    assert_has(&router, "scsi30", "media=cdrom");
    assert!(named(world, "backup").1.running);
    assert!(
        world
            .files
            .keys()
            .all(|(_, volume)| !volume.contains("kedge-seed"))
    );
}

#[tokio::test(start_paused = true)]
async fn the_platform_converges_on_both_versions() {
    for pve in [Pve::V9, Pve::V8] {
        let lab = converged("platform", bare(pve)).await;
        match pve {
            Pve::V9 => assert_is_the_platform(&lab.world()),
            Pve::V8 => assert_eq!(
                (
                    lab.world().ha_resources.len(),
                    lab.world().guests.nodes.len()
                ),
                (9, 8)
            ),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_pair_converges_on_a_lone_host_of_version_8() {
    let lab = converged(
        "pair",
        Settings {
            hosts: 1,
            ..bare(Pve::V8)
        },
    )
    .await;
    let (world, (disk_holder, _), (_, worker)) = (
        lab.world(),
        lab.named("pair-w1-disks"),
        lab.named("pair-w1"),
    );
    assert_has(&worker, "bios", "ovmf");
    assert_has(&worker, "efidisk0", "efitype=4m,pre-enrolled-keys=0");
    assert_has(&worker, "tpmstate0", "version=v2.0");
    assert_has(
        &worker,
        "scsi1",
        &format!("local-lvm:vm-{disk_holder}-disk-0,size=64G"),
    );
    assert!(world.guests.nodes.values().all(|node| node.healthy) && world.ha_resources.is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_pools_converge() {
    let lab = converged(
        "pools",
        Settings {
            hosts: 3,
            ..bare(Pve::V9)
        },
    )
    .await;
    let hosts = ["control-1", "control-2", "control-3"]
        .map(|name| lab.named(&format!("lab-{name}")).1.host);
    assert_eq!(std::collections::BTreeSet::from(hosts).len(), 3);
    assert_eq!(lab.world().guests.clusters["lab"].nodes.len(), 5);
}

#[tokio::test(start_paused = true)]
async fn the_single_node_converges_at_its_leased_address() {
    let mut lab = converged(
        "single",
        Settings {
            hosts: 1,
            ..bare(Pve::V9)
        },
    )
    .await;
    let (node, input) = (lab.node("solo"), lab.input(RunOptions::default()));
    let config = node.active_config.unwrap().to_string();
    assert!(
        config.contains(&format!("https://{}:6443", node.hardware.address.unwrap()))
            && !config.contains(".invalid")
    );
    assert!(
        !input
            .desired
            .nodes()
            .next()
            .unwrap()
            .config
            .text()
            .expose_secret()
            .contains("NoSchedule")
    );
    assert_eq!(
        lab.plan().await.clusters[0].nodes[0].address,
        node.hardware.address
    );
}
