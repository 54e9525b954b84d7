//! The routes of VMs.

use super::Handler::{List, Read, Write};
use super::Need::{self, Login, On};
use super::{HOST, Route, VMID, route};
use crate::proxmox::Proxmox as P;
use crate::proxmox::api::formats;
use crate::proxmox::api::schema::{Group, flag, integer, text};
use crate::proxmox::api::vm_options::{MACHINE, OPTIONS};

const fn on_vm(privileges: &'static [&'static str]) -> Need {
    On("/vms/{vmid}", privileges)
}

const AUDIT: Need = on_vm(&["VM.Audit"]);
const ALLOCATE: Need = on_vm(&["VM.Allocate"]);
const POWER: Need = on_vm(&["VM.PowerMgmt"]);
const DISK: Need = on_vm(&["VM.Config.Disk"]);
const MIGRATE: Need = on_vm(&["VM.Migrate"]);
const SNAPSHOT: Need = on_vm(&["VM.Snapshot"]);
const ROLL_BACK: Need = on_vm(&["VM.Snapshot", "VM.Snapshot.Rollback"]);
const CONFIGURE: Need = on_vm(&[
    "VM.Config.Disk",
    "VM.Config.CDROM",
    "VM.Config.CPU",
    "VM.Config.Memory",
    "VM.Config.Network",
    "VM.Config.HWType",
    "VM.Config.Options",
    "VM.Config.Cloudinit",
]);

const VM: Group = &[HOST[0], VMID[0]];
const SKIP_LOCK: Group = &[flag("skiplock").for_root()];
const TIMEOUT: Group = &[integer("timeout").at_least(0)];
const EDIT: Group = &[
    text("delete revert").list_of(formats::config_id),
    text("digest").longest(40),
    flag("force").needs("delete"),
];
const COPY: Group = &[
    text("storage").is(formats::storage_id),
    integer("bwlimit").at_least(0),
];
const FORMAT: Group = &[text("format").one_of("raw qcow2 vmdk")];
const POOL: Group = &[text("pool").is(formats::pool_id)];
const EXTRACTION: Group = &[text("import-working-storage").is(formats::storage_id)];
const TUNNEL: Group = &[
    text("migration_network").is(formats::cidr).for_root(),
    text("migration_type").one_of("secure insecure").for_root(),
];
const SNAPSHOT_NAME: Group = &[text("snapname")
    .is(formats::config_id)
    .longest(40)
    .required()];

#[rustfmt::skip]
pub const ROUTES: &[Route] = &[
    route("GET /nodes/{node}/qemu/{vmid}/pending", AUDIT, List(P::list_pending), &[VM]),
    route("GET /nodes/{node}/qemu", Login, List(P::list_vms), &[HOST, &[flag("full")]]),
    route("POST /nodes/{node}/qemu", Login, Write(P::create_vm), &[VM, OPTIONS, COPY, POOL, EXTRACTION, &[
        flag("start live-restore"),
        flag("ha-managed").in_9(),
        text("archive").longest(255),
        flag("force unique").needs("archive"),
    ]]),
    route("DELETE /nodes/{node}/qemu/{vmid}", ALLOCATE, Write(P::destroy_vm), &[
        VM, SKIP_LOCK, &[flag("purge destroy-unreferenced-disks")],
    ]),
    route("GET /nodes/{node}/qemu/{vmid}/config", AUDIT, Read(P::read_config), &[
        VM, &[flag("current"), text("snapshot").is(formats::config_id).longest(40)],
    ]),
    route("PUT /nodes/{node}/qemu/{vmid}/config", CONFIGURE, Write(P::put_config), &[VM, OPTIONS, EDIT, SKIP_LOCK]),
    route("POST /nodes/{node}/qemu/{vmid}/config", CONFIGURE, Write(P::post_config), &[
        VM, OPTIONS, EDIT, SKIP_LOCK, EXTRACTION, &[integer("background_delay").between(1, 30)],
    ]),
    route("GET /nodes/{node}/qemu/{vmid}/cloudinit", AUDIT, List(P::list_cloud_init), &[VM]),
    route("PUT /nodes/{node}/qemu/{vmid}/cloudinit", on_vm(&["VM.Config.Cloudinit"]), Write(P::rebuild_cloud_init), &[VM]),
    route("PUT /nodes/{node}/qemu/{vmid}/resize", DISK, Write(P::resize_disk), &[VM, SKIP_LOCK, &[
        text("disk").one_of(formats::DRIVES).required(),
        text("size").like(r"\+?\d+(\.\d+)?[KMGT]?").required(),
        text("digest").longest(40),
    ]]),
    route("POST /nodes/{node}/qemu/{vmid}/move_disk", DISK, Write(P::move_disk), &[VM, COPY, FORMAT, &[
        text("disk").one_of(formats::DRIVES_AND_UNUSED).required(),
        text("target-disk").one_of(formats::DRIVES_AND_UNUSED),
        integer("target-vmid").is(formats::vmid),
        text("digest target-digest").longest(40),
        flag("delete"),
    ]]),
    route("POST /nodes/{node}/qemu/{vmid}/clone", on_vm(&["VM.Clone"]), Write(P::clone_vm), &[VM, COPY, FORMAT, POOL, &[
        integer("newid").is(formats::vmid).required(),
        text("name").is(formats::dns_name),
        text("description"),
        flag("full"),
        text("snapname").is(formats::config_id).longest(40),
        text("target").is(formats::node),
    ]]),
    route("POST /nodes/{node}/qemu/{vmid}/template", ALLOCATE, Write(P::make_template), &[
        VM, &[text("disk").one_of(formats::DRIVES)],
    ]),
    route("GET /nodes/{node}/qemu/{vmid}/migrate", MIGRATE, Read(P::read_migration_preconditions), &[
        VM, &[text("target").is(formats::node)],
    ]),
    route("POST /nodes/{node}/qemu/{vmid}/migrate", MIGRATE, Write(P::migrate_vm), &[VM, TUNNEL, &[
        text("target").is(formats::node).required(),
        flag("online with-local-disks"),
        flag("force").for_root(),
        flag("with-conntrack-state").in_9(),
        text("targetstorage").list_of(formats::storage_pair),
        integer("bwlimit").at_least(0),
    ]]),
    route("GET /nodes/{node}/qemu/{vmid}/agent/network-get-interfaces", Login, Read(P::read_guest_interfaces), &[VM]),

    route("GET /nodes/{node}/qemu/{vmid}/status/current", AUDIT, Read(P::read_vm_status), &[VM]),
    route("POST /nodes/{node}/qemu/{vmid}/status/start", POWER, Write(P::start_vm), &[VM, SKIP_LOCK, TIMEOUT, TUNNEL, &[
        text("machine").fields(MACHINE),
        text("force-cpu").for_root(),
        text("migratedfrom").is(formats::node).for_root(),
        text("nets-host-mtu").like(r"net\d+=\d+(,net\d+=\d+)*").for_root(),
        text("stateuri").longest(128).for_root(),
        text("targetstorage").list_of(formats::storage_pair).for_root(),
        flag("with-conntrack-state").in_9().for_root(),
    ]]),
    route("POST /nodes/{node}/qemu/{vmid}/status/stop", POWER, Write(P::stop_vm), &[VM, SKIP_LOCK, TIMEOUT, &[
        flag("overrule-shutdown"),
        flag("keepActive").for_root(),
        text("migratedfrom").is(formats::node).for_root(),
    ]]),
    route("POST /nodes/{node}/qemu/{vmid}/status/shutdown", POWER, Write(P::shut_down_vm), &[
        VM, SKIP_LOCK, TIMEOUT, &[flag("forceStop"), flag("keepActive").for_root()],
    ]),
    route("POST /nodes/{node}/qemu/{vmid}/status/reboot", POWER, Write(P::reboot_vm), &[VM, TIMEOUT]),
    route("POST /nodes/{node}/qemu/{vmid}/status/suspend", POWER, Write(P::suspend_vm), &[
        VM, SKIP_LOCK, &[flag("todisk"), text("statestorage").is(formats::storage_id).needs("todisk")],
    ]),
    route("POST /nodes/{node}/qemu/{vmid}/status/resume", POWER, Write(P::resume_vm), &[
        VM, SKIP_LOCK, &[flag("nocheck").for_root()],
    ]),

    route("GET /nodes/{node}/qemu/{vmid}/snapshot", AUDIT, List(P::list_snapshots), &[VM]),
    route("POST /nodes/{node}/qemu/{vmid}/snapshot", SNAPSHOT, Write(P::take_snapshot), &[
        VM, SNAPSHOT_NAME, &[text("description"), flag("vmstate")],
    ]),
    route("DELETE /nodes/{node}/qemu/{vmid}/snapshot/{snapname}", SNAPSHOT, Write(P::remove_snapshot), &[
        VM, SNAPSHOT_NAME, &[flag("force")],
    ]),
    route("POST /nodes/{node}/qemu/{vmid}/snapshot/{snapname}/rollback", ROLL_BACK, Write(P::roll_back_vm), &[
        VM, SNAPSHOT_NAME, &[flag("start")],
    ]),
];
