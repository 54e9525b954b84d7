//! One Proxmox: its endpoints, the token, and what the site's VMs are made from.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::{Checks, Verdict, privileges};
use kedge_base::problem::Problem;
use kedge_io::clients::Connector;
use kedge_io::clients::proxmox::ProxmoxClient;
use kedge_model::{ApiAccess, Desired, Inventory, LiveVm, ProxmoxState, VmId, VmSource, VmSpec};

/// The declared VMs that exist, and the templates that Git names.
pub type View = BTreeMap<VmId, LiveVm>;

pub async fn check(
    checks: &mut Checks,
    desired: &Desired,
    settings: &kedge_model::ProxmoxSpec,
    connector: &dyn Connector,
) -> Option<View> {
    let (client, hosts) = endpoints(checks, &settings.access, connector).await?;
    let guests: Vec<_> = desired
        .guests_on(settings)
        .map(|(guest, _)| guest)
        .collect();
    let subject = |what: &str| format!("{what} on {}", settings.name);

    // The list of rules takes a privilege, and Proxmox VE 8 has none to refuse.
    let has_rules = !matches!(client.ha_rules().await, Ok(None));
    let zones = client.zones_of_vnets().await.unwrap_or_default();
    let zone = |bridge: &str| {
        settings
            .sdn
            .zone_of(bridge)
            .or(zones.get(bridge).map(String::as_str))
            .unwrap_or("localnetwork")
            .into()
    };
    let bridges = guests
        .iter()
        .flat_map(|guest| guest.bridges())
        .map(|(_, bridge)| (bridge, zone(bridge)))
        .collect();
    let missing = privileges::missing(&client, (desired, settings), &bridges, has_rules).await;
    let missing = checks.ok_or_report(&subject("token"), missing)?;
    checks.add_all(
        &subject("token"),
        missing,
        "has every privilege that the site needs",
    );

    let on_mappings = client.privileges("/mapping/usb").await;
    if on_mappings.is_ok_and(|held| !held.contains("Mapping.Modify")) {
        let problem = crate::lease::command::lacking_privilege(&settings.name);
        checks.add(subject("lease"), Verdict::Warning, problem);
    }

    let reads = futures::try_join!(client.guests(), client.capacities());
    let (listed, (capacities, storages)) = checks.ok_or_report(&subject("hosts"), reads)?;
    let inventory = Inventory {
        capacities,
        storages,
        ..Inventory::default()
    };
    let proxmox_state = ProxmoxState {
        hosts,
        listed: listed.into(),
        inventory,
        ..ProxmoxState::default()
    };
    let unknown = guests
        .iter()
        .flat_map(|guest| guest.host.iter().chain(&guest.allowed_hosts));
    let unknown = unknown
        .filter_map(|host| proxmox_state.check_host(host).err())
        .collect();
    checks.add_all(
        &subject("hosts"),
        unknown,
        format!(
            "{} of {} are online",
            proxmox_state.online_hosts().count(),
            proxmox_state.hosts.len()
        ),
    );
    let lacking = guests
        .iter()
        .flat_map(|guest| storages_of(guest, settings, &proxmox_state))
        .collect();
    checks.add_all(
        &subject("storages"),
        lacking,
        "are there, and take what they are to hold",
    );
    let unshared = guests
        .iter()
        .filter(|guest| guest.ha)
        .flat_map(|guest| guest.storages());
    for storage in
        unshared.filter(|storage| proxmox_state.is_local(storage) && proxmox_state.hosts.len() > 1)
    {
        let problem = Problem::new(format!(
            "{storage} is not shared, so HA cannot start its VMs on another host"
        ));
        checks.add(
            subject("storages"),
            Verdict::Warning,
            problem.hint("share or replicate it, or set `ha: false`"),
        );
    }
    if let Some(lacking) = checks.ok_or_report(
        &subject("bridges"),
        missing_bridges(&client, &guests, settings, &proxmox_state).await,
    ) {
        checks.add_all(
            &subject("bridges"),
            lacking,
            "are there, or are made by kedge",
        );
    }

    let template = |guest: &&VmSpec| {
        if let VmSource::Template(vmid) = guest.source {
            Some(vmid)
        } else {
            None
        }
    };
    let wanted: BTreeSet<_> = guests
        .iter()
        .filter_map(template)
        .chain(guests.iter().map(|guest| guest.vmid))
        .collect();
    let listed = proxmox_state.listed.iter().filter(|(vmid, it)| {
        wanted.contains(vmid) && !it.container && proxmox_state.is_online(&it.host)
    });
    let reads = listed.map(async |(vmid, it)| {
        client.vm(&it.host, *vmid).await.map(|vm| {
            vm.map(|vm| LiveVm {
                running: it.running,
                ..vm
            })
        })
    });
    let vms = join_all(reads)
        .await
        .into_iter()
        .filter_map(|vm| checks.ok_or_report(&subject("VMs"), vm)?);
    let view = View::from_iter(vms.map(|vm| (vm.vmid, vm)));
    let unmade = guests
        .iter()
        .filter(|guest| !proxmox_state.listed.contains_key(&guest.vmid));
    let faults = unmade
        .filter_map(template)
        .filter_map(|vmid| template_fault(vmid, view.get(&vmid)))
        .collect();
    checks.add_all(
        &subject("templates"),
        faults,
        "are there, or are built by kedge",
    );
    Some(view)
}

/// Asks each on its own, and gives a client for the first that answers.
async fn endpoints(
    checks: &mut Checks,
    access: &ApiAccess,
    connector: &dyn Connector,
) -> Option<(ProxmoxClient, BTreeMap<String, bool>)> {
    let ask = async |endpoint: &url::Url| {
        let client = ProxmoxClient::new(
            connector,
            &ApiAccess {
                endpoints: vec![endpoint.clone()],
                ..access.clone()
            },
        );
        // Unlike the cluster's status, this takes no privilege.
        let answer = client.privileges("/").await.map_err(Problem::from);
        (client, answer)
    };
    let mut answering = None;
    for (endpoint, (client, answer)) in access
        .endpoints
        .iter()
        .zip(join_all(access.endpoints.iter().map(ask)).await)
    {
        if checks.ok_or_report(endpoint.as_str(), answer).is_none() {
            continue;
        }
        match client.hosts().await {
            Ok(None) => checks.add(
                endpoint.as_str(),
                Verdict::Error,
                Problem::new("its cluster has no quorum"),
            ),
            hosts => {
                checks.pass(
                    endpoint.as_str(),
                    "answers with a trusted certificate, and takes the token",
                );
                answering.get_or_insert((client, hosts.ok().flatten().unwrap_or_default()));
            }
        }
    }
    answering
}

/// Where it is, or may be made.
fn hosts_of<'a>(guest: &'a VmSpec, proxmox_state: &'a ProxmoxState) -> Vec<&'a String> {
    let own = proxmox_state
        .listed
        .get(&guest.vmid)
        .map(|listed| &listed.host)
        .filter(|host| proxmox_state.is_online(host));
    own.map_or_else(
        || proxmox_state.hosts_for(guest).collect(),
        |host| vec![host],
    )
}

fn storages_of(
    guest: &VmSpec,
    settings: &kedge_model::ProxmoxSpec,
    proxmox_state: &ProxmoxState,
) -> Vec<Problem> {
    let download = if !proxmox_state.listed.contains_key(&guest.vmid) {
        guest.source.download()
    } else {
        None
    };
    let disks = guest
        .storages()
        .filter(|it| !settings.ceph_pools.contains_key(*it))
        .map(|it| (it, "images"));
    let needs: Vec<_> = disks
        .chain(download.map(|it| (settings.image_storage.as_str(), it.content())))
        .collect();
    let on_host =
        |host: &String| {
            Vec::from_iter(needs.iter().filter_map(|(name, content)| {
                proxmox_state.check_storage(name, host, content).err()
            }))
        };
    hosts_of(guest, proxmox_state)
        .into_iter()
        .flat_map(on_host)
        .collect()
}

async fn missing_bridges(
    client: &ProxmoxClient,
    guests: &[&VmSpec],
    settings: &kedge_model::ProxmoxSpec,
    proxmox_state: &ProxmoxState,
) -> Result<Vec<Problem>, Problem> {
    let mut needed = BTreeMap::<_, BTreeSet<_>>::new();
    for (guest, host) in guests.iter().flat_map(|guest| {
        hosts_of(guest, proxmox_state)
            .into_iter()
            .map(move |host| (guest, host))
    }) {
        let bridges = guest
            .bridges()
            .map(|(_, bridge)| bridge)
            .filter(|bridge| settings.sdn.zone_of(bridge).is_none());
        needed.entry(host).or_default().extend(bridges);
    }
    let mut problems = Vec::new();
    for (host, needed) in needed {
        let present = client.bridges(host).await?;
        let choices = format!(
            "the token may use: {}",
            Vec::from_iter(present.keys().map(String::as_str)).join(", ")
        );
        let lacks =
            |bridge| Problem::new(format!("{host} has no bridge or VNet {bridge}")).hint(&choices);
        problems.extend(
            needed
                .into_iter()
                .filter(|bridge| !present.contains_key(*bridge))
                .map(lacks),
        );
    }
    Ok(problems)
}

fn template_fault(vmid: VmId, template: Option<&LiveVm>) -> Option<Problem> {
    let message = match template {
        None => {
            format!("there is no template {vmid} on an online host, or the token cannot see it")
        }
        Some(vm) if vm.boot_disk().is_none() => {
            format!("the template {vmid} has no disk to boot from or install to")
        }
        Some(_) => return None,
    };
    Some(Problem::new(message).hint("correct `template`, or leave it out and have kedge build one"))
}
