//! One cluster: the way to its nodes, and the mistakes that most first builds of Talos on Proxmox
//! run into.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Arc;

use chrono::TimeDelta;
use futures::StreamExt;

use super::proxmox::View;
use super::{Checks, Verdict};
use crate::onboard::Talosconfig;
use kedge_base::problem::Problem;
use kedge_io::clients::talos::{self, TalosClient};
use kedge_io::clients::{ClusterClients, Connector, Fault};
use kedge_model::{AGENT_EXTENSION, Cluster, LiveVm, NodeSpec, Role, VmSource, VmSpec, family};
use kedge_sys::clock::Clock;

const NODES_AT_ONCE: usize = 32;
const SOON: TimeDelta = TimeDelta::days(90);
const USE_NOCLOUD: &str = "use the nocloud image; or set `vm.platform: metal`, and give the address in a patch or by DHCP";

pub async fn check(
    checks: &mut Checks,
    cluster: &Cluster,
    view: Option<&View>,
    connector: &Arc<dyn Connector>,
    clock: Clock,
) {
    let subject = format!("cluster {}", cluster.name);
    let before = checks.0.len();
    for (authority, expiry) in cluster
        .expiries
        .iter()
        .filter(|(_, expiry)| *expiry < clock.now() + SOON)
    {
        let verdict = if *expiry < clock.now() {
            Verdict::Error
        } else {
            Verdict::Warning
        };
        checks.add(
            &subject,
            verdict,
            Problem::new(format!("its {authority} ends on {}", expiry.date_naive())),
        );
    }
    for (node, guest) in cluster
        .nodes
        .iter()
        .filter_map(|node| Some((node, node.vm.as_ref()?)))
    {
        let template = if let VmSource::Template(template) = guest.source {
            Some(template)
        } else {
            None
        };
        let vm_or_template =
            view.and_then(|view| view.get(&guest.vmid).or_else(|| view.get(&template?)));
        if let Some((verdict, problem)) =
            vm_or_template.and_then(|vm| check_ownership(cluster, node, guest, vm))
        {
            checks.add(&subject, verdict, problem);
        }
        let errors = [
            metal_image(guest, vm_or_template),
            install_disk(node, vm_or_template),
        ];
        for problem in errors.into_iter().flatten() {
            checks.add(&subject, Verdict::Error, problem);
        }
        if let Some(problem) = missing_agent(node, guest) {
            checks.add(&subject, Verdict::Warning, problem);
        }
    }
    if checks.0.len() == before {
        checks.pass(
            &subject,
            "has none of the usual mistakes in its images, disks and CAs",
        );
    }

    let clients = ClusterClients::new(connector, clock, &cluster.bundle);
    let subject = format!("route to {}", cluster.name);
    let clients = &clients;
    let reads = cluster.nodes.iter().map(|node| async move {
        reach(clients, node, node.ip?, expected(node, view))
            .await
            .transpose()
    });
    let reads = futures::stream::iter(Vec::from_iter(reads)).buffered(NODES_AT_ONCE);
    let answers: Vec<_> = reads
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .flatten()
        .collect();
    let if_none = match answers.len() {
        0 => "exists, and no node runs yet to try it on".to_owned(),
        count => format!("works: {count} of {} nodes answer", cluster.nodes.len()),
    };
    checks.add_all(
        &subject,
        answers.into_iter().filter_map(Result::err).collect(),
        if_none,
    );
}

/// Of a node's address, by the state of its VM.
enum Expected {
    Answer,
    Silence,
    Unknown,
}

fn expected(node: &NodeSpec, view: Option<&View>) -> Expected {
    let Some(guest) = &node.vm else {
        return Expected::Answer;
    };
    let Some(view) = view else {
        return Expected::Unknown;
    };
    match view.get(&guest.vmid) {
        Some(vm) if vm.running => Expected::Answer,
        _ => Expected::Silence,
    }
}

/// None if there is a route, and nothing at its end yet.
async fn reach(
    clients: &ClusterClients,
    node: &NodeSpec,
    address: Ipv4Addr,
    expected: Expected,
) -> Result<Option<()>, Problem> {
    // This asks the routing table, and sends nothing.
    UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))
        .and_then(|socket| socket.connect((address, talos::PORT)))
        .map_err(|error| {
            Problem::new(format!("this machine has no route to {address}: {error}"))
                .hint("kedge needs ports 50000 and 6443 of each node")
        })?;
    let ask = async || clients.talos.node(address).platform().await;
    match expected {
        Expected::Silence
            if matches!(
                ask().await,
                Err(talos::Error::Transport(
                    Fault::Untrusted(_) | Fault::InvalidCertificate(_)
                ))
            ) =>
        {
            let problem = Problem::new(format!(
                "another machine answers at {address}, the address of {}",
                node.name
            ));
            return Err(problem.hint("choose a free one"));
        }
        Expected::Silence | Expected::Unknown => return Ok(None),
        Expected::Answer => {}
    }
    let needs_nocloud = node
        .vm
        .as_ref()
        .is_some_and(|guest| guest.settings.contains_key("ipconfig0"));
    let silent = |error: talos::Error| {
        let problem = Problem::new(format!(
            "{} does not answer at {address}: {error}",
            node.name
        ));
        let image = if needs_nocloud {
            "; a metal image ignores the address from cloud-init"
        } else {
            ""
        };
        problem.hint(format!(
            "open port 50000 to this machine, and look at the node's console{image}"
        ))
    };
    match ask().await {
        Ok(platform) if platform == "metal" && node.vm.is_some() && !node.build.is_metal => {
            Err(Problem::new(format!(
                "{} runs the metal image, where Git has nocloud",
                node.name
            ))
            .hint(USE_NOCLOUD))
        }
        Ok(_) if node.role == Role::Worker => Ok(Some(())),
        Ok(_) => match clients.kubernetes.at(address).nodes().await {
            Ok(_) => Ok(Some(())),
            Err(error) => Err(Problem::new(format!(
                "{} at {address}",
                Problem::from(error).message
            ))
            .hint("open port 6443 to this machine, unless the cluster is still being built")),
        },
        Err(talos::Error::Transport(Fault::Untrusted(_))) => {
            unconfigured(&clients.talos, node, address).await.map(Some)
        }
        Err(talos::Error::Transport(Fault::InvalidCertificate(why))) => Err(Problem::new(format!(
            "{} cannot be trusted at {address}: {why}",
            node.name
        ))),
        Err(error) => Err(silent(error)),
    }
}

async fn unconfigured(
    talos: &TalosClient,
    node: &NodeSpec,
    address: Ipv4Addr,
) -> Result<(), Problem> {
    let foreign = |_| {
        Problem::new(format!(
            "{address}, the address of {}, is another cluster's node",
            node.name
        ))
    };
    talos
        .in_maintenance(address)?
        .status()
        .await
        .map(drop)
        .map_err(foreign)
}

/// One without a mark may be waiting to be adopted.
fn check_ownership(
    cluster: &Cluster,
    node: &NodeSpec,
    guest: &VmSpec,
    vm: &LiveVm,
) -> Option<(Verdict, Problem)> {
    let is_own = vm
        .mark
        .as_ref()
        .is_some_and(|mark| mark.site == cluster.site && mark.cluster == cluster.name);
    let (verdict, state, hint) = if is_own || vm.vmid != guest.vmid || vm.is_half_made() {
        return None;
    } else if vm.notes.has_any_mark() {
        (Verdict::Error, "has another's mark", "choose a free `vmid`")
    } else {
        (
            Verdict::Warning,
            "lacks kedge's mark",
            "run `kedge apply --adopt`, or choose a free `vmid`",
        )
    };
    Some((
        verdict,
        Problem::new(format!(
            "VM {}, at the id of {}, {state}",
            vm.vmid, node.name
        ))
        .hint(hint),
    ))
}

/// Before a node has booted, only the image's name tells.
fn metal_image(guest: &VmSpec, vm_or_template: Option<&LiveVm>) -> Option<Problem> {
    let drives = vm_or_template
        .iter()
        .flat_map(|vm| vm.active.values())
        .filter(|it| it.get("media") == Some("cdrom"));
    let template = vm_or_template
        .filter(|vm| vm.vmid != guest.vmid)
        .and_then(|vm| vm.value("name"));
    let iso = if let VmSource::Volume(volume) = &guest.source {
        Some(volume.as_str())
    } else {
        None
    };
    let mut names = drives
        .filter_map(|drive| drive.get(""))
        .chain(template)
        .chain(iso);
    let name = names.find(|name| {
        name.split(|c: char| !c.is_alphanumeric())
            .any(|word| word == "metal")
    })?;
    let problem = Problem::new(format!(
        "{name} is named as a metal image, which ignores the address from cloud-init"
    ));
    guest
        .settings
        .contains_key("ipconfig0")
        .then(|| problem.hint(USE_NOCLOUD))
}

fn install_disk(node: &NodeSpec, vm_or_template: Option<&LiveVm>) -> Option<Problem> {
    let slot = match vm_or_template.map(LiveVm::boot_disk) {
        None => "scsi0",
        Some(Some((slot, _))) => slot,
        Some(None) => {
            return Some(Problem::new(format!(
                "VM {} has no disk to install Talos to",
                vm_or_template?.vmid
            )));
        }
    };
    let disk = node.config.install_disk()?;
    let prefix = if family(slot) == "virtio" {
        "/dev/vd"
    } else {
        "/dev/sd"
    };
    let problem = Problem::new(format!(
        "there is no install disk {disk}, since the boot disk is on {slot}"
    ));
    let is_elsewhere = !disk.starts_with(prefix) && !disk.starts_with("/dev/disk/");
    is_elsewhere.then(|| problem.hint(format!("set `talos.installDisk: {prefix}a`")))
}

fn missing_agent(node: &NodeSpec, guest: &VmSpec) -> Option<Problem> {
    let schematic = node.schematic.as_ref().or(guest
        .source
        .download()
        .and_then(|image| image.schematic.as_ref()));
    let problem = Problem::new(
        "its image has no guest agent, so Proxmox shows no addresses, and with `agent` on cannot shut it down",
    );
    (!schematic?.has_agent()?)
        .then(|| problem.hint(format!("add {AGENT_EXTENSION} to the schematic")))
}

pub fn check_talosconfig(checks: &mut Checks, cluster: &Cluster, talosconfig: &Talosconfig) {
    for (vip, context) in cluster
        .network
        .vip
        .iter()
        .flat_map(|vip| talosconfig.contexts_through(*vip).map(move |it| (vip, it)))
    {
        let problem = Problem::new(format!(
            "the context {context} has the VIP {vip} as an endpoint, which is gone whenever etcd is"
        ));
        let hint = format!(
            "list the control planes instead, as `kedge talosconfig {}` does",
            cluster.name
        );
        checks.add("talosconfig", Verdict::Warning, problem.hint(hint));
    }
}
