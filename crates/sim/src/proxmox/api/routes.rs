//! Every route, with its parameters and the privilege that it needs. Handlers check further
//! privileges.

use super::formats::{
    BRIDGE_ID, CONFIG_ID, DNS_NAME, HA_NODE, HA_RESOURCE, HA_RESOURCE_OR_VMID, IP, NEW_SIZE, NODE,
    SDN_ID, STORAGE_ID, VMID,
};
use super::schema::Kind::{Boolean, Format, Integer, ListOf, OneOf, Text};
use super::schema::{ANY_TEXT, NATURAL, POSITIVE, Parameter, new_in_9, optional, required};
use super::vm_options::OPTIONS;
use super::{Call, Reply, Rows};
use crate::Pve;
use crate::proxmox::Proxmox as P;
use Handler::{List, Page, Read, Whole, Write};
use Need::{Login, OnRoot, OnSdn, OnVm};

pub struct Route {
    pub method: &'static str,
    pub path: &'static str,
    pub since: Pve,
    pub need: Need,
    pub handler: Handler,
    pub parameters: Table,
}

#[derive(Clone, Copy)]
pub enum Need {
    Login,
    OnRoot(&'static str),
    OnSdn(&'static str),
    OnVm(&'static str),
}

#[derive(Clone, Copy)]
pub enum Handler {
    Read(fn(&P, &Call) -> Reply),
    /// Gives `data` together with what stands beside it.
    Whole(fn(&P, &Call) -> Reply),
    /// Its rows come in no fixed order.
    List(fn(&P, &Call) -> Rows),
    /// Its rows are cut by `start` and `limit`.
    Page(fn(&P, &Call) -> Rows),
    Write(fn(&mut P, &Call) -> Reply),
}

type Group = &'static [Parameter];
type Table = &'static [Group];

const fn route(line: &'static str, need: Need, handler: Handler, parameters: Table) -> Route {
    let mut space = 0;
    while line.as_bytes()[space] != b' ' {
        space += 1;
    }
    Route {
        method: line.split_at(space).0,
        path: line.split_at(space + 1).1,
        since: Pve::V8,
        need,
        handler,
        parameters,
    }
}

const fn route_in_9(line: &'static str, need: Need, handler: Handler, parameters: Table) -> Route {
    Route {
        since: Pve::V9,
        ..route(line, need, handler, parameters)
    }
}

pub static ROUTES: [&[Route]; 7] = [CLUSTER, ACCESS, HOSTS, VMS, HA, POOLS, SDN];

const AUDIT: Need = OnRoot("Sys.Audit");
const CONSOLE: Need = OnRoot("Sys.Console");
const VM_AUDIT: Need = OnVm("VM.Audit");
const POWER: Need = OnVm("VM.PowerMgmt");

const HOST: Group = &[required("node", Format(NODE))];
const VM: Group = &[
    required("node", Format(NODE)),
    required("vmid", Format(VMID)),
];
const ANY_VM: Group = &[optional("vmid", Format(VMID))];
const STORAGE: Group = &[required("storage", Format(STORAGE_ID))];
const TASK: Group = &[required("upid", ANY_TEXT)];
const PAGED: Group = &[optional("start limit", NATURAL)];
const SKIP_LOCK: Group = &[optional("skiplock", Boolean)];
const TIMEOUT: Group = &[optional("timeout", NATURAL)];

#[rustfmt::skip]
const CLUSTER: &[Route] = &[
    route("GET /version", Login, Read(P::read_version), &[]),
    route("GET /access/permissions", Login, Read(P::read_permissions), &[&[optional("path userid", ANY_TEXT)]]),
    route("GET /cluster/status", AUDIT, List(P::list_cluster_status), &[]),
    route("GET /cluster/resources", Login, List(P::list_resources), &[
        &[optional("type", OneOf("vm storage node sdn"))],
    ]),
    route("GET /cluster/nextid", Login, Read(P::read_next_id), &[ANY_VM]),
    route("GET /cluster/tasks", Login, List(P::list_cluster_tasks), &[]),
    route("GET /cluster/log", Login, Read(P::read_cluster_log), &[&[optional("max", POSITIVE)]]),
];

#[rustfmt::skip]
const HOSTS: &[Route] = &[
    route("GET /nodes", Login, List(P::list_hosts), &[]),
    route("GET /nodes/{node}/version", Login, Read(P::read_version), &[HOST]),
    route("GET /nodes/{node}/network", Login, Whole(P::read_interfaces), &[HOST, &[
        optional("type", OneOf("eth bond bridge vlan alias vnet any_bridge any_local_bridge include_sdn")),
    ]]),
    route("GET /nodes/{node}/storage", Login, List(P::list_storages), &[HOST, &[
        optional("content", ListOf(CONFIG_ID)),
        optional("enabled format", Boolean),
        optional("storage", Format(STORAGE_ID)),
        optional("target", Format(NODE)),
    ]]),
    route("GET /nodes/{node}/storage/{storage}/status", Login, Read(P::read_storage_status), &[HOST, STORAGE]),
    route("GET /nodes/{node}/storage/{storage}/content", Login, List(P::list_volumes), &[
        HOST, STORAGE, ANY_VM, &[optional("content", Format(CONFIG_ID))],
    ]),
    route("POST /nodes/{node}/storage/{storage}/download-url", Login, Write(P::download), &[HOST, STORAGE, &[
        required("content", OneOf("iso vztmpl import")),
        required("filename", Text(255)),
        required("url", ANY_TEXT),
        optional("checksum compression", ANY_TEXT),
        optional("checksum-algorithm", OneOf("sha256 sha512")),
        optional("verify-certificates", Boolean),
    ]]),
    route("GET /nodes/{node}/tasks", Login, Page(P::list_host_tasks), &[HOST, ANY_VM, PAGED, &[
        optional("source", OneOf("archive active all")),
        optional("errors", Boolean),
        optional("since until", NATURAL),
        optional("statusfilter typefilter userfilter", ANY_TEXT),
    ]]),
    route("GET /nodes/{node}/tasks/{upid}/status", Login, Read(P::read_task_status), &[HOST, TASK]),
    route("GET /nodes/{node}/tasks/{upid}/log", Login, Page(P::list_task_log), &[HOST, TASK, PAGED]),
];

const ROLE: Group = &[required("roleid", Format(BRIDGE_ID))];
const USB_ID: Group = &[required("id", Format(CONFIG_ID))];
const USB: Group = &[
    required("map", ANY_TEXT),
    optional("description", Text(4096)),
];

#[rustfmt::skip]
const ACCESS: &[Route] = &[
    route("GET /access/roles", Login, List(P::list_roles), &[]),
    route("POST /access/roles", OnRoot("Sys.Modify"), Write(P::add_role), &[ROLE, &[optional("privs", ANY_TEXT)]]),
    route("PUT /access/roles/{roleid}", OnRoot("Sys.Modify"), Write(P::edit_role), &[ROLE, &[optional("privs", ANY_TEXT), optional("append", Boolean)]]),
    route("DELETE /access/roles/{roleid}", OnRoot("Sys.Modify"), Write(P::remove_role), &[ROLE]),
    route("GET /access/acl", Login, List(P::list_grants), &[]),
    route("PUT /access/acl", Login, Write(P::edit_grants), &[&[required("path", ANY_TEXT), required("roles", ANY_TEXT), optional("users groups tokens", ANY_TEXT), optional("propagate delete", Boolean)]]),
    route("GET /cluster/mapping/pci", Login, List(P::list_pci_mappings), &[]),
    route("GET /cluster/mapping/usb", Login, List(P::list_usb_mappings), &[]),
    route("POST /cluster/mapping/usb", OnRoot("Mapping.Modify"), Write(P::add_usb_mapping), &[USB_ID, USB]),
    route("GET /cluster/mapping/usb/{id}", Login, Read(P::read_usb_mapping), &[USB_ID]),
    route("PUT /cluster/mapping/usb/{id}", OnRoot("Mapping.Modify"), Write(P::edit_usb_mapping), &[USB_ID, USB, SECTION_EDIT]),
    route("DELETE /cluster/mapping/usb/{id}", OnRoot("Mapping.Modify"), Write(P::remove_usb_mapping), &[USB_ID]),
    route_in_9("POST /cluster/ha/status/disarm-ha", CONSOLE, Write(P::disarm_ha), &[&[required("resource-mode", OneOf("freeze ignore"))]]),
    route_in_9("POST /cluster/ha/status/arm-ha", CONSOLE, Write(P::arm_ha), &[]),
    route_in_9("GET /cluster/sdn/prefix-lists", Login, List(P::list_prefix_lists), &[VIEW, &[optional("verbose", Boolean)]]),
    route_in_9("GET /cluster/sdn/route-maps/entries", Login, List(P::list_route_map_entries), &[VIEW]),
    route("DELETE /nodes/{node}/tasks/{upid}", Login, Write(P::stop_task), &[HOST, TASK]),
    route("POST /nodes/{node}/vzdump", Login, Write(P::back_up_vms), &[HOST, &[optional("vmid exclude", ListOf(VMID)), optional("storage pool mode", ANY_TEXT), optional("all", Boolean)]]),
    route("POST /nodes/{node}/storage/{storage}/content", OnRoot("Datastore.AllocateSpace"), Write(P::add_volume), &[VM, STORAGE, &[required("filename", ANY_TEXT), required("size", ANY_TEXT), optional("format", ANY_TEXT)]]),
    route("GET /nodes/{node}/storage/{storage}/content/{volume}", Login, Read(P::read_volume), &[HOST, STORAGE, &[required("volume", ANY_TEXT)]]),
    route("DELETE /nodes/{node}/storage/{storage}/content/{volume}", Login, Write(P::remove_volume), &[HOST, STORAGE, &[required("volume", ANY_TEXT), optional("delay", Integer(1, 30))]]),
    route("GET /nodes/{node}/qemu/{vmid}/migrate", OnVm("VM.Migrate"), Read(P::read_migration_preconditions), &[VM, &[optional("target", Format(NODE))]]),
    route("POST /nodes/{node}/qemu/{vmid}/move_disk", OnVm("VM.Config.Disk"), Write(P::move_disk), &[VM, &[required("disk", ANY_TEXT), optional("storage digest target-digest target-disk target-vmid", ANY_TEXT), optional("delete", Boolean)]]),
    route("POST /nodes/{node}/qemu/{vmid}/status/suspend", POWER, Write(P::suspend_vm), &[VM, SKIP_LOCK]),
    route("POST /nodes/{node}/qemu/{vmid}/status/resume", POWER, Write(P::resume_vm), &[VM, SKIP_LOCK]),
    route("GET /nodes/{node}/qemu/{vmid}/snapshot", VM_AUDIT, List(P::list_snapshots), &[VM]),
    route("POST /nodes/{node}/qemu/{vmid}/snapshot", OnVm("VM.Snapshot"), Write(P::take_snapshot), &[VM, SNAPSHOT, &[optional("description", ANY_TEXT), optional("vmstate", Boolean)]]),
    route("DELETE /nodes/{node}/qemu/{vmid}/snapshot/{snapname}", OnVm("VM.Snapshot"), Write(P::remove_snapshot), &[VM, SNAPSHOT]),
    route("POST /nodes/{node}/qemu/{vmid}/snapshot/{snapname}/rollback", OnVm("VM.Snapshot"), Write(P::roll_back_vm), &[VM, SNAPSHOT, &[optional("start", Boolean)]]),
];

const SNAPSHOT: Group = &[required("snapname", Format(CONFIG_ID))];
const EDIT: Group = &[
    optional("delete revert", ListOf(CONFIG_ID)),
    optional("digest", Text(40)),
    optional("force skiplock", Boolean),
];
const PLACE: Group = &[
    optional("pool", ANY_TEXT),
    optional("storage", Format(STORAGE_ID)),
    optional("bwlimit", NATURAL),
];

#[rustfmt::skip]
const VMS: &[Route] = &[
    route("GET /nodes/{node}/qemu", Login, List(P::list_vms), &[HOST, &[optional("full", Boolean)]]),
    route("POST /nodes/{node}/qemu", OnVm("VM.Allocate"), Write(P::create_vm), &[
        VM, OPTIONS, PLACE, &[optional("start force unique", Boolean), optional("archive", Text(255))],
    ]),
    route("DELETE /nodes/{node}/qemu/{vmid}", OnVm("VM.Allocate"), Write(P::destroy_vm), &[
        VM, &[optional("purge destroy-unreferenced-disks skiplock", Boolean)],
    ]),
    route("GET /nodes/{node}/qemu/{vmid}/config", VM_AUDIT, Read(P::read_config), &[
        VM, &[optional("current", Boolean), optional("snapshot", Format(CONFIG_ID))],
    ]),
    route("PUT /nodes/{node}/qemu/{vmid}/config", Login, Write(P::put_config), &[VM, OPTIONS, EDIT]),
    route("POST /nodes/{node}/qemu/{vmid}/config", Login, Write(P::post_config), &[
        VM, OPTIONS, EDIT, &[optional("background_delay", Integer(1, 30))],
    ]),
    route("GET /nodes/{node}/qemu/{vmid}/pending", VM_AUDIT, List(P::list_pending), &[VM]),
    route("GET /nodes/{node}/qemu/{vmid}/cloudinit", VM_AUDIT, List(P::list_cloud_init), &[VM]),
    route("PUT /nodes/{node}/qemu/{vmid}/cloudinit", OnVm("VM.Config.Cloudinit"), Write(P::rebuild_cloud_init), &[VM]),
    route("PUT /nodes/{node}/qemu/{vmid}/resize", OnVm("VM.Config.Disk"), Write(P::resize_disk), &[VM, SKIP_LOCK, &[
        required("disk", Format(CONFIG_ID)),
        required("size", Format(NEW_SIZE)),
        optional("digest", Text(40)),
    ]]),
    route("POST /nodes/{node}/qemu/{vmid}/clone", OnVm("VM.Clone"), Write(P::clone_vm), &[VM, PLACE, &[
        required("newid", Format(VMID)),
        optional("name", Format(DNS_NAME)),
        optional("description", ANY_TEXT),
        optional("full", Boolean),
        optional("format", OneOf("raw qcow2 vmdk")),
        optional("target", Format(NODE)),
    ]]),
    route("POST /nodes/{node}/qemu/{vmid}/template", OnVm("VM.Allocate"), Write(P::make_template), &[VM]),
    route("POST /nodes/{node}/qemu/{vmid}/migrate", OnVm("VM.Migrate"), Write(P::migrate_vm), &[VM, &[
        required("target", Format(NODE)),
        optional("online force with-local-disks", Boolean),
        new_in_9("with-conntrack-state", Boolean),
        optional("bwlimit", NATURAL),
    ]]),
    route("GET /nodes/{node}/qemu/{vmid}/agent/network-get-interfaces", Login, Read(P::read_guest_interfaces), &[VM]),
    route("GET /nodes/{node}/qemu/{vmid}/status/current", VM_AUDIT, Read(P::read_vm_status), &[VM]),
    route("POST /nodes/{node}/qemu/{vmid}/status/start", POWER, Write(P::start_vm), &[VM, SKIP_LOCK, TIMEOUT]),
    route("POST /nodes/{node}/qemu/{vmid}/status/stop", POWER, Write(P::stop_vm), &[
        VM, SKIP_LOCK, TIMEOUT, &[optional("overrule-shutdown", Boolean)],
    ]),
    route("POST /nodes/{node}/qemu/{vmid}/status/shutdown", POWER, Write(P::shut_down_vm), &[
        VM, SKIP_LOCK, TIMEOUT, &[optional("forceStop", Boolean)],
    ]),
    route("POST /nodes/{node}/qemu/{vmid}/status/reboot", POWER, Write(P::reboot_vm), &[VM, TIMEOUT]),
];

const SECTION_EDIT: Group = &[
    optional("delete", ListOf(CONFIG_ID)),
    optional("digest", Text(64)),
];
const SID: Group = &[required("sid", Format(HA_RESOURCE_OR_VMID))];
const RESOURCE_TYPE: Group = &[optional("type", OneOf("vm ct"))];
const RESOURCE: Group = &[
    optional("state", OneOf("started stopped enabled disabled ignored")),
    optional("max_restart max_relocate", NATURAL),
    optional("group", Format(CONFIG_ID)),
    optional("comment", Text(4096)),
    new_in_9("failback", Boolean),
];
const RULE_ID: Group = &[required("rule", Format(CONFIG_ID))];
const RULE_TYPES: &str = "node-affinity resource-affinity";
const RULE: Group = &[
    required("type", OneOf(RULE_TYPES)),
    optional("affinity", OneOf("positive negative")),
    optional("nodes", ListOf(HA_NODE)),
    optional("disable strict", Boolean),
    optional("comment", Text(4096)),
];
const GROUP_ID: Group = &[required("group", Format(CONFIG_ID))];
const GROUP: Group = &[
    optional("restricted nofailback", Boolean),
    optional("comment", Text(4096)),
];

#[rustfmt::skip]
const HA: &[Route] = &[
    route("GET /cluster/ha/status/current", AUDIT, Read(P::read_ha_status), &[]),
    route("GET /cluster/ha/status/manager_status", AUDIT, Read(P::read_manager_status), &[]),
    route("GET /cluster/ha/resources", AUDIT, List(P::list_ha_resources), &[RESOURCE_TYPE]),
    route("POST /cluster/ha/resources", CONSOLE, Write(P::add_ha_resource), &[SID, RESOURCE, RESOURCE_TYPE]),
    route("GET /cluster/ha/resources/{sid}", AUDIT, Read(P::read_ha_resource), &[SID]),
    route("PUT /cluster/ha/resources/{sid}", CONSOLE, Write(P::edit_ha_resource), &[SID, RESOURCE, SECTION_EDIT]),
    route("DELETE /cluster/ha/resources/{sid}", CONSOLE, Write(P::remove_ha_resource), &[
        SID, &[new_in_9("purge", Boolean)],
    ]),
    route("POST /cluster/ha/resources/{sid}/migrate", CONSOLE, Write(P::migrate_ha_resource), &[SID, HOST]),
    route_in_9("GET /cluster/ha/rules", AUDIT, Read(P::read_rules), &[
        &[optional("type", OneOf(RULE_TYPES)), optional("resource", ANY_TEXT)],
    ]),
    route_in_9("POST /cluster/ha/rules", CONSOLE, Write(P::add_rule), &[
        RULE_ID, RULE, &[required("resources", ListOf(HA_RESOURCE))],
    ]),
    route_in_9("GET /cluster/ha/rules/{rule}", AUDIT, Read(P::read_rule), &[RULE_ID]),
    route_in_9("PUT /cluster/ha/rules/{rule}", CONSOLE, Write(P::edit_rule), &[
        RULE_ID, RULE, SECTION_EDIT, &[optional("resources", ListOf(HA_RESOURCE))],
    ]),
    route_in_9("DELETE /cluster/ha/rules/{rule}", CONSOLE, Write(P::remove_rule), &[RULE_ID]),
    route("GET /cluster/ha/groups", AUDIT, List(P::list_groups), &[]),
    route("POST /cluster/ha/groups", CONSOLE, Write(P::add_group), &[
        GROUP_ID, GROUP, &[required("nodes", ListOf(HA_NODE)), optional("type", OneOf("group"))],
    ]),
    route("GET /cluster/ha/groups/{group}", AUDIT, Read(P::read_group), &[GROUP_ID]),
    route("PUT /cluster/ha/groups/{group}", CONSOLE, Write(P::edit_group), &[
        GROUP_ID, GROUP, SECTION_EDIT, &[optional("nodes", ListOf(HA_NODE))],
    ]),
    route("DELETE /cluster/ha/groups/{group}", CONSOLE, Write(P::remove_group), &[GROUP_ID]),
];

const POOL: Group = &[
    required("poolid", Format(BRIDGE_ID)),
    optional("comment", ANY_TEXT),
];

#[rustfmt::skip]
const POOLS: &[Route] = &[
    route("GET /pools", Login, List(P::list_pools), &[]),
    route("POST /pools", Login, Write(P::add_pool), &[POOL]),
    route("PUT /pools", Login, Write(P::edit_pool), &[
        POOL, &[optional("vms", ListOf(VMID)), optional("delete allow-move", Boolean)],
    ]),
    route("GET /nodes/{node}/ceph/pool", Login, List(P::list_ceph_pools), &[HOST]),
    route("POST /nodes/{node}/ceph/pool", OnRoot("Sys.Modify"), Write(P::add_ceph_pool), &[HOST, &[
        required("name", Format(STORAGE_ID)),
        optional("size min_size", Integer(1, 7)),
        optional("pg_num", Integer(1, 32_768)),
        optional("pg_autoscale_mode", OneOf("on off warn")),
        optional("add_storages", Boolean),
    ]]),
];

const ALLOCATE: Need = OnSdn("SDN.Allocate");
const VIEW: Group = &[optional("pending running", Boolean)];
const TOKEN: Group = &[new_in_9("lock-token", ANY_TEXT)];
const RELEASE: Group = &[new_in_9("release-lock", Boolean)];
const ZONE_ID: Group = &[required("zone", Format(SDN_ID))];
const ZONE: Group = &[
    optional("bridge ipam", ANY_TEXT),
    optional("peers", ListOf(IP)),
    optional("nodes", ListOf(NODE)),
    optional("mtu", POSITIVE),
];
const VNET_ID: Group = &[required("vnet", Format(SDN_ID))];
const VNET: Group = &[
    optional("tag", Integer(1, 16_777_215)),
    optional("alias", Text(256)),
    optional("vlanaware", Boolean),
];
const SUBNET: Group = &[
    required("subnet", ANY_TEXT),
    optional("gateway", Format(IP)),
    optional("snat", Boolean),
];

#[rustfmt::skip]
const SDN: &[Route] = &[
    route("PUT /cluster/sdn", ALLOCATE, Write(P::apply_sdn), &[TOKEN, RELEASE]),
    route_in_9("POST /cluster/sdn/lock", ALLOCATE, Write(P::lock_sdn), &[&[optional("allow-pending", Boolean)]]),
    route_in_9("DELETE /cluster/sdn/lock", ALLOCATE, Write(P::unlock_sdn), &[TOKEN, &[optional("force", Boolean)]]),
    route_in_9("POST /cluster/sdn/rollback", ALLOCATE, Write(P::roll_back_sdn), &[TOKEN, RELEASE]),
    route("GET /cluster/sdn/controllers", Login, List(P::list_controllers), &[VIEW]),
    route_in_9("GET /cluster/sdn/fabrics/all", Login, Read(P::read_fabrics), &[VIEW]),
    route("GET /cluster/sdn/zones", Login, List(P::list_zones), &[VIEW]),
    route("POST /cluster/sdn/zones", ALLOCATE, Write(P::add_zone), &[
        ZONE_ID, ZONE, TOKEN, &[required("type", OneOf("simple vlan vxlan"))],
    ]),
    route("PUT /cluster/sdn/zones/{zone}", ALLOCATE, Write(P::edit_zone), &[ZONE_ID, ZONE, TOKEN, SECTION_EDIT]),
    route("GET /cluster/sdn/vnets", Login, List(P::list_vnets), &[VIEW]),
    route("POST /cluster/sdn/vnets", ALLOCATE, Write(P::add_vnet), &[VNET_ID, ZONE_ID, VNET, TOKEN]),
    route("PUT /cluster/sdn/vnets/{vnet}", ALLOCATE, Write(P::edit_vnet), &[
        VNET_ID, VNET, TOKEN, SECTION_EDIT, &[optional("zone", Format(SDN_ID))],
    ]),
    route("DELETE /cluster/sdn/vnets/{vnet}", ALLOCATE, Write(P::remove_vnet), &[VNET_ID, TOKEN]),
    route("GET /cluster/sdn/vnets/{vnet}/subnets", Login, List(P::list_subnets), &[VNET_ID, VIEW]),
    route("POST /cluster/sdn/vnets/{vnet}/subnets", ALLOCATE, Write(P::add_subnet), &[
        VNET_ID, SUBNET, TOKEN, &[required("type", OneOf("subnet"))],
    ]),
    route("PUT /cluster/sdn/vnets/{vnet}/subnets/{subnet}", ALLOCATE, Write(P::edit_subnet), &[
        VNET_ID, SUBNET, TOKEN, SECTION_EDIT,
    ]),
    route("GET /nodes/{node}/sdn/zones/{zone}/content", Login, List(P::list_zone_content), &[HOST, ZONE_ID]),
];
