//! What Proxmox must have, and what else is going on there.

use std::collections::BTreeMap;
use std::sync::Arc;

use kedge_model::{
    Capacity, Disarmed, HaRule, HaState, Inventory, Notes, Owner, Role, SdnId, SdnObject,
};
use serde_json::json;

use super::Guard::{Permits, Refuses};
use super::{Row, run};
use crate::world::{CLUSTER, World};

#[test]
fn rows() {
    run(ROWS);
}

const PROXMOX_REFUSES: &str = "Proxmox refuses it, and nothing is lost";
const HALTS: &str = "a VM that does not start is one node down, and halts the rollout";

fn declare_vnet(world: &mut World) {
    world.commit_proxmox(
        json!({"sdn": {"zones": {"lan": {"type": "simple"}}, "vnets": {"pods": {"zone": "lan"}}}}),
    );
}

/// The VNet is declared, applied and up on pve1.
fn with_vnet(world: &mut World) {
    declare_vnet(world);
    for (id, fields) in &world.desired.proxmox["lab"].sdn.0 {
        let object = SdnObject {
            applied: Some(fields.clone()),
            staged: None,
            is_pending: false,
        };
        world.sdn.objects.insert(id.clone(), object);
    }
    world
        .observed
        .proxmox_state
        .inventory
        .vnets
        .insert("pve1".into(), [("pods".into(), None)].into());
}

fn with_ha(world: &mut World) {
    world.commit(json!({"ha": true}));
    for name in ["cp1", "cp2", "cp3", "w1", "w2"] {
        world.put_under_ha(name, HaState::Started);
    }
}

/// cp3 shares a host with cp1, on a Proxmox without HA rules.
fn colocated(world: &mut World) {
    with_ha(world);
    world.vm("cp3").host = "pve1".into();
    world.reread();
    world.observed.proxmox_state.inventory.capacities = capacities();
}

fn capacities() -> BTreeMap<String, Capacity> {
    let has = Capacity {
        memory_mib: 65_536,
        cpus: 16,
    };
    ["pve1", "pve2", "pve3"]
        .map(|host| (host.into(), has))
        .into()
}

fn inventory(world: &mut World) -> &mut Inventory {
    &mut world.observed.proxmox_state.inventory
}

fn with_ceph_pool(world: &mut World) {
    world.commit_proxmox(json!({"cephPools": {"ceph": {}}}));
    let storage = kedge_model::Storage {
        is_shared: true,
        content: ["images".into()].into(),
        hosts: ["pve3".into()].into(),
        ..Default::default()
    };
    world
        .observed
        .proxmox_state
        .inventory
        .storages
        .insert("ceph".into(), storage);
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "provisioner::storage",
        given: |world| {
            with_ceph_pool(world);
            world.add_node("w3", Role::Worker, 23);
        },
        change: "create vm w3 (123)",
        trouble: |world| world.observed.proxmox_state.inventory.storages.clear(),
        says: "pve3 has no storage ceph",
        guard: Permits(PROXMOX_REFUSES),
    },
    Row {
        checks: "provisioner::kept_disks_are_free",
        given: |world| {
            world.add_node("w3", Role::Worker, 23);
            world.commit(
                json!({"nodes": {"w3": {"vm": {"disks": {"scsi1": {"size": 8, "keep": true}}}}}}),
            );
        },
        change: "create vm w3 (123)",
        trouble: |world| {
            let holder = world
                .desired
                .nodes()
                .last()
                .unwrap()
                .vm
                .as_ref()
                .unwrap()
                .disk_holder;
            world.set("w2", "scsi1", &format!("ceph:vm-{holder}-disk-0,size=8G"));
            world.remove_node("w2");
        },
        says: "VM 122 has its kept disks",
        guard: Permits("the new VM is made without them"),
    },
    Row {
        checks: "restart::no_other_vm_restarts",
        given: |world| {
            world.commit_proxmox(
                json!({"vms": {"dns1": {"memory": 2048}, "dns2": {"memory": 2048}}}),
            )
        },
        change: "roll vm dns1 (201)",
        trouble: |world| {
            let attempt = json!({"target": "", "count": 1, "at": world.now, "cloudInit": ""});
            world.vm("dns2").plain_mark.as_mut().unwrap().restart =
                serde_json::from_value(attempt).unwrap();
            world.stop_vm("dns2");
        },
        says: "dns2 goes first",
        guard: Refuses("dns2 is down or being changed"),
    },
    // What Proxmox refuses only at the start
    Row {
        checks: "host_fit::host_fits host_fit::capacity",
        given: |world| world.commit(json!({"vm": {"cores": 12, "sockets": 2}})),
        change: "roll node cp1",
        trouble: |world| inventory(world).capacities = capacities(),
        says: "it could not start with 24 vCPUs, since pve1 has 16",
        guard: Permits(HALTS),
    },
    Row {
        checks: "host_fit::capacity",
        given: |world| world.commit_proxmox(json!({"vms": {"dns1": {"memory": "128GiB"}}})),
        change: "roll vm dns1 (201)",
        trouble: |world| inventory(world).capacities = capacities(),
        says: "it could not start with 131072 MiB of memory",
        guard: Permits(HALTS),
    },
    Row {
        checks: "host_fit::settings_agree",
        given: |world| world.commit(json!({"vm": {"pci": {"hostpci0": {"mapping": "gpu"}}}})),
        change: "roll node cp1",
        trouble: |world| world.commit(json!({"vm": {"pci": {"hostpci0": {"pcie": true}}}})),
        says: "hostpci0 is PCI Express, and its machine has none",
        guard: Permits(HALTS),
    },
    Row {
        checks: "host_fit::pci_mapping",
        given: |world| world.commit(json!({"vm": {"pci": {"hostpci0": {"mapping": "gpu"}}}})),
        change: "roll node cp1",
        trouble: |world| {
            inventory(world).pci_mappings =
                Some(Ok([("gpu".into(), ["pve2".into()].into())].into()))
        },
        says: "the PCI mapping gpu has no device on pve1",
        guard: Permits(HALTS),
    },
    Row {
        checks: "host_fit::bridge",
        given: |world| {
            world.commit(json!({"vm": {"nics": {"net1": {"bridge": "vmbr1", "mtu": 9000}}}}))
        },
        change: "roll node cp1",
        trouble: |world| {
            inventory(world)
                .bridges
                .insert("pve1".into(), Ok([("vmbr1".into(), Some(1500))].into()));
        },
        says: "a NIC of MTU 9000, since vmbr1 has 1500",
        guard: Permits(HALTS),
    },
    Row {
        checks: "host_fit::zone_mtu",
        given: |world| {
            with_vnet(world);
            world.commit_proxmox(json!({"sdn": {"zones": {"lan": {"mtu": 9000}}}}));
            world.commit(json!({"vm": {"nics": {"net1": {"bridge": "pods"}}}}));
        },
        change: "roll node cp1",
        trouble: |world| inventory(world).zone_mtus = Some(Ok([("lan".into(), 1450)].into())),
        says: "the zone lan gets the MTU 9000 first",
        guard: Permits(HALTS),
    },
    Row {
        checks: "host_fit::would_start_again start::vm_would_start",
        given: |world| {
            with_ha(world);
            world.commit(json!({"vm": {"memory": 8192}}));
            world.take(1, "roll node cp1");
        },
        change: "roll node cp1",
        trouble: |world| inventory(world).manager.disarmed = Some(Disarmed::Freeze),
        says: "HA is frozen",
        guard: Permits("the executor asks the HA manager just before the power cycle"),
    },
    // The SDN
    Row {
        checks: "provisioner::vnets_are_up vm_diff::vnets_are_up",
        given: |world| {
            with_vnet(world);
            world.commit(json!({"nodes": {"w1": {"vm": {"nics": {"net1": {"bridge": "pods"}}}}}}));
        },
        change: "roll node w1",
        trouble: |world| world.observed.proxmox_state.inventory.vnets.clear(),
        says: "the VNet pods comes to pve1 first",
        guard: Permits(HALTS),
    },
    Row {
        checks: "sdn::may_apply",
        given: declare_vnet,
        change: "update sdn",
        trouble: |world| world.sdn.edited_hosts.push("pve2".into()),
        says: "what someone has staged for the network of pve2",
        guard: Refuses("what is staged for the network of pve2"),
    },
    Row {
        checks: "sdn::type",
        given: declare_vnet,
        change: "update sdn",
        trouble: |world| {
            let applied = Some([("type".into(), "vlan".into())].into());
            world.sdn.objects.insert(
                SdnId::Zone("lan".into()),
                SdnObject {
                    applied,
                    ..SdnObject::default()
                },
            );
        },
        says: "a zone's type cannot change",
        guard: Permits(PROXMOX_REFUSES),
    },
    // HA
    Row {
        checks: "spread::ha_is_at_rest",
        given: colocated,
        change: "separate ha-rule kedge-home-demo-controlplane",
        trouble: |world| {
            world
                .observed
                .proxmox_state
                .inventory
                .manager
                .in_maintenance
                .insert("pve2".into());
        },
        says: "pve2 is in maintenance",
        guard: Permits("a live migration interrupts nothing"),
    },
    Row {
        checks: "rules::proxmox_takes",
        given: |world| {
            with_ha(world);
            world.observed.proxmox_state.ha_rules = Arc::new(Some(Vec::new()));
        },
        change: "create ha-rule kedge-home-demo-controlplane",
        trouble: |world| {
            let theirs = HaRule {
                name: "theirs".into(),
                affinity: kedge_model::Affinity::Together,
                resources: ["vm:111".into(), "vm:112".into()].into(),
                disabled: false,
                notes: Notes::default().with_mark(&Owner::new("office", Some(CLUSTER))),
                errors: None,
                digest: None,
            };
            world.observed.proxmox_state.ha_rules = Arc::new(Some(vec![theirs]));
        },
        says: "it contradicts the rule theirs",
        guard: Permits(PROXMOX_REFUSES),
    },
];
