//! Drafts the files of a running cluster, by reading it.

mod hardware;
mod rules;
mod survey;
mod vms;

use std::sync::Arc;

use secrecy::ExposeSecret;
use serde_json::json;
use survey::{Seat, Sighting};

use super::portrait::{Keys, Member, Portrait, bundle_path, keys, label};
use super::{Scaffold, Talosconfig};
use kedge_base::problem::{Problem, Problems};
use kedge_io::clients::Connector;
use kedge_machineconfig::{Bundle, KubeComponent};
use kedge_model::{Desired, Role, Tree};
use kedge_spec::Label;
use kedge_sys::clock::Clock;

pub struct Request<'a> {
    pub cluster: &'a str,
    pub talosconfig: &'a Talosconfig,
    pub context: Option<&'a str>,
    /// The cluster's is among these. Without any, it is recovered from a control plane.
    pub bundles: Vec<Bundle>,
}

pub async fn draft(
    request: Request<'_>,
    (tree, age_keys): (&Tree, &kedge_sops::Keys),
    connector: Arc<dyn Connector>,
    clock: Clock,
) -> Result<Scaffold, Problems> {
    let (name, site) = (request.cluster, kedge_spec::load(tree, age_keys)?);
    Label::try_from(name.to_owned()).map_err(|rule| Problem::new(format!("`{name}`: {rule}")))?;
    if site.clusters.contains_key(name) {
        let problem = Problem::new(format!("the site has a cluster `{name}` already"));
        return Err(problem.hint("to mark it as kedge's, run `kedge apply --adopt`").into());
    }
    let mut scaffold = Scaffold::default();
    let paths = [bundle_path(name), bundle_path(name).replace(".yaml", ".yml")];
    let stored = paths.iter().find_map(|path| Some((path, tree.files.get(path)?.as_ref().ok()?)));
    let stored = stored.map(|(path, bytes)| stored_bundle(path, bytes, age_keys)).transpose()?;
    let offered = [Vec::from_iter(stored.clone()), request.bundles].concat();
    let context = request.talosconfig.context(request.context, name)?;
    let (bundle, sightings) = survey::cluster(context, offered, &connector, clock).await?;
    if let Some(same) = site.clusters.values().find(|cluster| cluster.bundle == bundle) {
        let problem = Problem::new(format!("this is the site's cluster `{}`", same.name));
        return Err(problem.hint("to draft it under another name, delete its files first").into());
    }
    if stored.as_ref() != Some(&bundle) {
        scaffold.add_secret(bundle_path(name), vec![bundle.to_node()]);
    }
    let ground = survey::ground(&site, &sightings, &*connector).await?;
    let seats = ground.as_ref().map_or_else(|| vec![None; sightings.len()], |ground| ground.seats(&sightings));
    let members = sightings
        .iter()
        .zip(&seats)
        .map(|(sighting, machine_id)| member(sighting, *machine_id, &site, &mut scaffold.notes));
    let members = members.collect::<Result<Vec<_>, _>>()?;
    seats.iter().flatten().try_for_each(|vm| vms::check_unmarked(vm, &site.site, name))?;

    let versions =
        |sighting: &Sighting| KubeComponent::ALL.map(|component| sighting.config.component_version(component));
    let kubernetes =
        sightings.iter().flat_map(versions).flatten().chain(sightings.iter().filter_map(|it| it.kubelet.clone()));
    let kubernetes = newest("Kubernetes", kubernetes.collect(), &mut scaffold.notes)?;
    let talos = newest("Talos", sightings.iter().map(|it| it.image.version.clone()).collect(), &mut scaffold.notes)?;
    let mut portrait =
        Portrait { name: name.into(), bundle, talos, kubernetes, members, keys: Keys::new(), secrets: Vec::new() };
    if let Some(ground) = &ground {
        vms::describe(&mut portrait, ground, &sightings, &seats, &mut scaffold.notes)?;
        portrait.keys.extend((site.proxmox.len() > 1).then(|| ("proxmox".into(), json!(ground.name))));
    }
    scaffold.notes.extend(unanchored(&portrait));
    portrait.draft(tree, &mut scaffold)?;
    Ok(scaffold)
}

fn stored_bundle(path: &str, bytes: &[u8], keys: &kedge_sops::Keys) -> Result<Bundle, Problem> {
    let document = kedge_base::yaml::single_document(kedge_sops::documents(path, bytes, keys)?);
    document.and_then(|document| Bundle::parse(&document)).map_err(|problem| problem.in_file(path))
}

/// An older one would ask for a downgrade.
fn newest<T: Ord + std::fmt::Display>(
    what: &str,
    mut versions: Vec<T>,
    notes: &mut Vec<Problem>,
) -> Result<T, Problem> {
    versions.sort();
    versions.dedup();
    let newest = versions.pop().ok_or_else(|| Problem::new(format!("no node tells its {what} version")))?;
    let behind =
        |oldest| format!("some nodes still run {what} {oldest}; once it enforces, kedge upgrades them to {newest}");
    notes.extend(versions.first().map(behind).map(Problem::new));
    Ok(newest)
}

fn member(sighting: &Sighting, machine_id: Seat, site: &Desired, notes: &mut Vec<Problem>) -> Result<Member, Problem> {
    let Sighting { config, image, platform, .. } = sighting;
    let installer = config.installer_image().unwrap_or_default();
    let is_stock = installer.is_empty() || installer.starts_with("ghcr.io/siderolabs/installer");
    let odd_image = match (platform.as_str(), machine_id) {
        _ if image.schematic.is_none() && !is_stock && !installer.contains("factory") => {
            Some("its installer is none of an Image Factory's".into())
        }
        ("metal", None) if sighting.has_secure_boot => Some("it is bare metal with Secure Boot".into()),
        ("metal", _) | ("nocloud", Some(_)) => None,
        (platform, _) => Some(format!("kedge would replace its {platform} image with another platform's")),
    };
    if machine_id.is_none() && !site.proxmox.is_empty() {
        let note =
            Problem::new(format!("{} runs in no VM that the token sees, and is drafted as bare metal", sighting.name));
        notes.push(note.hint("if it has a VM, grant VM.Audit on that, delete the draft and adopt again"));
    }
    Ok(Member {
        name: label(&sighting.name)?,
        role: if config.identity()["role"] == "worker" { Role::Worker } else { Role::ControlPlane },
        address: sighting.address,
        config: config.clone(),
        talos: image.version.clone(),
        schematic: image.schematic.clone().map(Into::into),
        is_metal: machine_id.is_none(),
        is_nocloud: machine_id.is_some() && platform == "nocloud",
        odd_image,
        keys: keys(
            json!({"uuid": Some(&sighting.hardware_ids.uuid).filter(|uuid| machine_id.is_none() && !uuid.is_empty())}),
        ),
    })
}

/// The nodes whose address neither cloud-init nor their config gives.
fn unanchored(portrait: &Portrait) -> Option<Problem> {
    let is_leased = |member: &&Member| {
        let own = member.keys.get("vm").and_then(|vm| vm.get("cloudInit"));
        let has_cloud_init =
            member.is_nocloud && own.or(portrait.keys.get("vm").and_then(|vm| vm.get("cloudInit"))).is_none();
        !has_cloud_init && !member.config.text().expose_secret().contains(&format!("{}/", member.address))
    };
    let names: Vec<_> = portrait.members.iter().filter(is_leased).map(|member| member.name.as_str()).collect();
    let note = Problem::new(format!("DHCP seems to give the addresses of {}, which the draft fixes", names.join(", ")));
    (!names.is_empty()).then(|| note.hint("reserve them in the DHCP server"))
}
