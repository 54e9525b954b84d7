//! What a merge would move or stop, as far as Git alone tells.

use std::collections::BTreeSet;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cluster, Desired, Field, FindingKind, Impact, Object, ProxmoxSpec, VmSpec, family,
};

use super::{Preview, changed};

impl Preview {
    /// Lists the moves, and gives the old VM as it is after them.
    pub(super) fn disk_moves(&mut self, old: &VmSpec, new: &VmSpec) -> VmSpec {
        let mut fields = changed("storage", &old.storage, &new.storage);
        let mut moved = old.clone();
        moved.storage.clone_from(&new.storage);
        for (slot, disk) in &mut moved.disks {
            if let Some(wanted) = new.disks.get(slot).filter(|_| !disk.retain) {
                fields.extend(changed(slot, &disk.storage, &wanted.storage));
                disk.storage.clone_from(&wanted.storage);
            }
        }
        self.change(new.object(), Action::Move, Impact::Disruptive, fields);
        moved
    }

    /// For a cluster's VMs, or without one for the plain VMs. Each is taken to be on its `host`.
    pub(super) fn maintenance(
        &mut self,
        head: &Desired,
        old: Option<&ProxmoxSpec>,
        new: &ProxmoxSpec,
        cluster: Option<&Cluster>,
    ) {
        let Some(old) = old.filter(|old| old.maintenance != new.maintenance) else {
            return;
        };
        let named = head
            .guests_on(new)
            .flat_map(|(guest, _)| guest.host.iter().chain(&guest.allowed_hosts));
        let hosts: BTreeSet<_> = named.collect();
        if cluster.is_none() {
            self.warn_of_unnamed_hosts(old, new, &hosts);
        }
        let guests: Vec<_> = match cluster {
            Some(cluster) => cluster.guests().collect(),
            None => new.vms.iter().collect(),
        };
        for guest in guests {
            let Some(host) = &guest.host else { continue };
            let obstacle = obstacle(guest, new, cluster, &hosts);
            let object = guest.object();
            match (
                old.maintenance.contains(host),
                new.maintenance.contains(host),
                obstacle,
            ) {
                (false, true, None) => {
                    let target = "another, if its volumes are shared and one has room";
                    self.change(
                        object,
                        Action::Migrate,
                        Impact::Safe,
                        vec![Field::new("host", Some(host), target)],
                    );
                }
                (false, true, Some(why)) => {
                    let object = cluster.map_or(object, |_| Object::Node(guest.name.clone()));
                    let fields = vec![
                        Field::new("status", Some("running"), "stopped"),
                        Field::added("cannot move", why),
                    ];
                    self.change(object, Action::Stop, Impact::Disruptive, fields);
                }
                (true, false, None) => {
                    self.change(
                        object,
                        Action::Migrate,
                        Impact::Safe,
                        vec![Field::new("host", Some("another"), host)],
                    );
                }
                (true, false, Some(_)) => {
                    self.change(
                        object,
                        Action::Start,
                        Impact::Safe,
                        vec![Field::new("status", Some("stopped"), "running")],
                    );
                }
                _ => {}
            }
        }
    }

    fn warn_of_unnamed_hosts(
        &mut self,
        old: &ProxmoxSpec,
        new: &ProxmoxSpec,
        hosts: &BTreeSet<&String>,
    ) {
        for host in new.maintenance.difference(&old.maintenance) {
            let problem = if hosts.contains(host) {
                Problem::new(format!(
                    "{host} is to be emptied, also of any VM that Git does not place there"
                ))
            } else {
                Problem::new(format!(
                    "{host} is to be emptied, and no VM in Git names such a host"
                ))
            };
            let problem = problem.hint("`kedge plan` knows what runs there");
            let others = hosts
                .iter()
                .map(|it| it.as_str())
                .filter(|_| !hosts.contains(host));
            self.0.find(
                FindingKind::Notice,
                Object::Proxmox(new.name.clone()),
                problem.suggest(host, others),
            );
        }
    }
}

/// Why Git alone shows that a VM cannot move. `hosts` are those that Git names.
fn obstacle(
    guest: &VmSpec,
    settings: &ProxmoxSpec,
    cluster: Option<&Cluster>,
    hosts: &BTreeSet<&String>,
) -> Option<&'static str> {
    if guest
        .settings
        .keys()
        .any(|key| matches!(family(key), "hostpci" | "usb"))
    {
        return Some("it has a device of its host");
    }
    // The installer's own storages.
    if guest
        .storages()
        .any(|it| ["local", "local-lvm", "local-zfs", "local-btrfs"].contains(&it))
    {
        return Some("it has a local volume");
    }
    let control_planes: Vec<_> = cluster
        .iter()
        .flat_map(|it| it.control_planes())
        .filter_map(|it| it.vm.as_ref())
        .collect();
    let is_kept_apart = control_planes.iter().any(|it| it.vmid == guest.vmid)
        && control_planes.len() <= hosts.len();
    let rules = cluster.map_or(&settings.rules, |cluster| &cluster.rules);
    let is_open = |host: &&String| {
        let is_taken = is_kept_apart
            && control_planes
                .iter()
                .any(|it| it.host.as_ref() == Some(host));
        let mut own = rules
            .iter()
            .filter(|rule| rule.members.contains(&guest.vmid));
        guest.host.as_ref() != Some(host)
            && !settings.maintenance.contains(*host)
            && !is_taken
            && own.all(|rule| rule.affinity.admits(host))
    };
    (!hosts.iter().any(is_open)).then_some("no other host that Git names is free for it")
}
