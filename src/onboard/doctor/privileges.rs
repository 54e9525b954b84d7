//! What the site needs the token to be allowed, and how to grant what it lacks.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;

use kedge_base::problem::Problem;
use kedge_io::clients::proxmox::{Error, ProxmoxClient};
use kedge_model::{Desired, VmSpec};

const OF_A_VM: &str = "VM.Allocate VM.Audit VM.Config.CDROM VM.Config.CPU VM.Config.Cloudinit VM.Config.Disk \
    VM.Config.HWType VM.Config.Memory VM.Config.Network VM.Config.Options VM.PowerMgmt";

/// Privileges by path.
#[derive(Default)]
struct Needs(BTreeMap<String, BTreeSet<&'static str>>);

impl Needs {
    fn add(&mut self, is_needed: bool, path: impl Into<String>, privileges: &'static str) {
        if is_needed {
            self.0
                .entry(path.into())
                .or_default()
                .extend(privileges.split(' '));
        }
    }

    fn of_site(desired: &Desired, settings: &kedge_model::ProxmoxSpec, has_rules: bool) -> Self {
        let mut needs = Self::default();
        needs.add(true, "/", "Sys.Audit");
        needs.add(
            !settings.sdn.0.is_empty(),
            "/sdn",
            "SDN.Allocate SDN.Audit SDN.Use",
        );
        needs.add(!settings.ceph_pools.is_empty(), "/", "Sys.Modify");
        needs.add(
            settings.ceph_pools.values().any(|pool| pool.is_storage),
            "/storage",
            "Datastore.Allocate",
        );
        for (guest, _) in desired.guests_on(settings) {
            needs.add_guest(guest, settings, has_rules);
        }
        for node in desired
            .clusters_on(&settings.name)
            .flat_map(|cluster| &cluster.nodes)
        {
            let agent = if has_rules {
                "VM.GuestAgent.Audit"
            } else {
                "VM.Monitor"
            };
            if let Some(guest) = &node.vm {
                needs.add(node.ip.is_none(), format!("/vms/{}", guest.vmid), agent);
            }
        }
        needs
    }

    fn add_guest(&mut self, guest: &VmSpec, settings: &kedge_model::ProxmoxSpec, has_rules: bool) {
        let own = format!("/vms/{}", guest.vmid);
        let has_image = guest.source.download().is_some();
        self.add(true, &own, OF_A_VM);
        let may_migrate = (guest.ha && !has_rules) || !settings.maintenance.is_empty();
        self.add(may_migrate, &own, "VM.Migrate");
        self.add(guest.ha, "/", "Sys.Console");
        self.add(guest.settings.contains_key("startup"), "/", "Sys.Modify");
        match guest.source {
            kedge_model::VmSource::Template(template) => {
                self.add(true, format!("/vms/{template}"), "VM.Audit VM.Clone")
            }
            _ => self.add(
                matches!(guest.source, kedge_model::VmSource::Image(_)),
                "/vms",
                "VM.Allocate VM.Audit VM.Clone",
            ),
        }
        self.add(
            has_image,
            format!("/storage/{}", settings.image_storage),
            "Datastore.AllocateTemplate Datastore.Audit",
        );
        self.add(has_image, "/nodes", "Sys.AccessNetwork");
        for it in guest.storages() {
            self.add(
                true,
                format!("/storage/{it}"),
                "Datastore.AllocateSpace Datastore.Audit",
            );
        }
        if let Some(pool) = &guest.pool {
            self.add(true, format!("/pool/{pool}"), "Pool.Allocate Pool.Audit");
        }
        for mapping in guest
            .settings
            .iter()
            .filter(|(key, _)| key.starts_with("hostpci"))
            .filter_map(|(_, it)| it.get("mapping"))
        {
            self.add(true, format!("/mapping/pci/{mapping}"), "Mapping.Use");
        }
    }
}

/// `bridges` gives each one's zone. `has_rules` tells Proxmox VE 9 from 8.
pub async fn missing(
    client: &ProxmoxClient,
    (desired, settings): (&Desired, &kedge_model::ProxmoxSpec),
    bridges: &BTreeMap<&str, String>,
    has_rules: bool,
) -> Result<Vec<Problem>, Error> {
    let mut needs = Needs::of_site(desired, settings, has_rules);
    for (bridge, zone) in bridges.iter() {
        needs.add(true, format!("/sdn/zones/{zone}/{bridge}"), "SDN.Use");
    }
    let held = try_join_all(needs.0.keys().map(|path| client.privileges(path))).await?;
    let mut lacking = BTreeMap::<_, Vec<_>>::new();
    for ((path, needed), held) in needs.0.iter().zip(held) {
        for it in needed.iter().filter(|it| !held.contains(**it)) {
            lacking.entry(*it).or_default().push(path);
        }
    }
    Ok(lacking
        .into_iter()
        .map(|(privilege, paths)| grant(privilege, &paths))
        .collect())
}

/// The hint widens a role, because a new grant would replace all that is inherited on its path.
fn grant(privilege: &str, paths: &[&String]) -> Problem {
    let top = |path: &str| format!("/{}", path.split('/').nth(1).unwrap_or_default());
    let path = match paths {
        [only] => only.to_string(),
        _ if paths.iter().all(|path| top(path) == top(paths[0])) => top(paths[0]),
        _ => "/".into(),
    };
    Problem::new(format!("the token lacks {privilege} on {path}")).hint(format!(
        "run `pveum role modify Kedge --append 1 --privs {privilege}`; if `pveum acl list` shows another role for the token or its user on that path or above, add it to that one"
    ))
}
