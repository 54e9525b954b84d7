//! The routes of a host, but for those of its VMs.

use super::Handler::{List, Page, Read, Whole, Write};
use super::Need::{self, Login, On};
use super::{ANY_VM, HOST, Route, VMID, route};
use crate::proxmox::Proxmox as P;
use crate::proxmox::api::formats;
use crate::proxmox::api::schema::{Group, flag, integer, number, text};

const INTERFACES: Group = &[
    text("type").in_8().one_of("bridge bond eth alias vlan OVSBridge OVSBond OVSPort OVSIntPort vnet any_bridge any_local_bridge"),
    text("type").in_9().one_of("bridge bond eth alias vlan fabric OVSBridge OVSBond OVSPort OVSIntPort vnet any_bridge \
        any_local_bridge include_sdn"),
];

const SEE_STORAGE: Need = On(
    "/storage/{storage}",
    &["Datastore.Audit", "Datastore.AllocateSpace"],
);
const SEE_CEPH: Need = On("/", &["Sys.Audit", "Datastore.Audit"]);
const ADD_FILE: Need = On("/storage/{storage}", &["Datastore.AllocateTemplate"]);
const ADD_VOLUME: Need = On("/storage/{storage}", &["Datastore.AllocateSpace"]);
const STORAGE: Group = &[text("storage").is(formats::storage_id).required()];
const VOLUME: Group = &[text("volume").required()];
const FILE: Group = &[
    text("content")
        .is(formats::content)
        .one_of("iso vztmpl import")
        .required(),
    text("filename").longest(255).required(),
    text("checksum").needs("checksum-algorithm"),
    text("checksum-algorithm")
        .one_of("md5 sha1 sha224 sha256 sha384 sha512")
        .needs("checksum"),
];

const TASK: Group = &[text("upid").required()];
const PAGED: Group = &[integer("start limit").at_least(0)];

const RETENTION: Group = &[
    flag("keep-all"),
    integer("keep-last keep-hourly keep-daily keep-weekly keep-monthly keep-yearly").at_least(0),
];
const FLEECING: Group = &[
    flag("enabled").default_key(),
    text("storage").is(formats::storage_id),
];
const PERFORMANCE: Group = &[
    integer("max-workers").between(1, 256),
    integer("pbs-entries-max").at_least(1),
];
const BACKUP: Group = &[
    text("node").is(formats::node),
    text("vmid exclude").list_of(formats::vmid),
    text("pool"),
    text("storage").is(formats::storage_id),
    flag("all quiet remove stdexcludes stdout stop"),
    flag("protected").needs("storage"),
    integer("bwlimit lockwait stopwait").at_least(0),
    integer("ionice").between(0, 8),
    integer("pigz zstd"),
    text("mode").one_of("snapshot suspend stop"),
    text("compress").one_of("0 1 gzip lzo zstd"),
    text("dumpdir script tmpdir").for_root(),
    text("job-id").like(r"\S+").longest(50).for_root(),
    text("exclude-path").repeatable(),
    text("notes-template").longest(1024).needs("storage"),
    text("mailto").list_of(formats::mail_address),
    text("mailnotification").one_of("always failure"),
    text("notification-mode").one_of("auto legacy-sendmail notification-system"),
    text("pbs-change-detection-mode").one_of("legacy data metadata"),
    text("fleecing").fields(&[FLEECING]),
    text("performance").fields(&[PERFORMANCE]),
    text("prune-backups").fields(&[RETENTION]),
];

const ERASURE_CODING: Group = &[
    integer("k").at_least(2).required(),
    integer("m").at_least(1).required(),
    text("device-class failure-domain profile"),
];
const CEPH_POOL: Group = &[
    text("name").like(r"[^:/\s]+").required(),
    integer("size min_size").between(1, 7),
    integer("pg_num").between(1, 32_768),
    integer("pg_num_min").at_most(32_768),
    text("pg_autoscale_mode").one_of("on off warn"),
    text("application").one_of("rbd cephfs rgw"),
    text("crush_rule"),
    text("erasure-coding").fields(&[ERASURE_CODING]),
    text("target_size").like(r"\d+(\.\d+)?[KMGT]?"),
    number("target_size_ratio"),
    flag("add_storages"),
];

#[rustfmt::skip]
pub const ROUTES: &[Route] = &[
    route("GET /nodes", Login, List(P::list_hosts), &[]),
    route("GET /nodes/{node}/version", Login, Read(P::read_version), &[HOST]),
    route("GET /nodes/{node}/network", Login, Whole(P::read_interfaces), &[HOST, INTERFACES]),

    route("GET /nodes/{node}/tasks", Login, Page(P::list_host_tasks), &[HOST, ANY_VM, PAGED, &[
        text("source").one_of("archive active all"),
        flag("errors"),
        integer("since until"),
        text("statusfilter").list_of(formats::task_status),
        text("typefilter userfilter"),
    ]]),
    route("GET /nodes/{node}/tasks/{upid}/status", Login, Read(P::read_task_status), &[HOST, TASK]),
    route("GET /nodes/{node}/tasks/{upid}/log", Login, Page(P::list_task_log), &[HOST, TASK, PAGED, &[flag("download")]]),
    route("DELETE /nodes/{node}/tasks/{upid}", Login, Write(P::stop_task), &[HOST, TASK]),

    route("GET /nodes/{node}/storage", Login, List(P::list_storages), &[HOST, &[
        text("content").list_of(formats::content),
        flag("enabled format"),
        text("storage").is(formats::storage_id),
        text("target").is(formats::node),
    ]]),
    route("GET /nodes/{node}/storage/{storage}/status", SEE_STORAGE, Read(P::read_storage_status), &[HOST, STORAGE]),
    route("GET /nodes/{node}/storage/{storage}/content", SEE_STORAGE, List(P::list_volumes), &[
        HOST, STORAGE, ANY_VM, &[text("content").is(formats::content)],
    ]),
    route("POST /nodes/{node}/storage/{storage}/content", ADD_VOLUME, Write(P::add_volume), &[HOST, STORAGE, VMID, &[
        text("filename").required(),
        text("size").like(r"\d+[MG]?").required(),
        text("format").one_of("raw qcow2 subvol vmdk").needs("size"),
    ]]),
    route("GET /nodes/{node}/storage/{storage}/content/{volume}", Login, Read(P::read_volume), &[HOST, STORAGE, VOLUME]),
    route("DELETE /nodes/{node}/storage/{storage}/content/{volume}", Login, Write(P::remove_volume), &[
        HOST, STORAGE, VOLUME, &[integer("delay").between(1, 30)],
    ]),
    route("POST /nodes/{node}/storage/{storage}/download-url", ADD_FILE, Write(P::download), &[HOST, STORAGE, FILE, &[
        text("url").like("https?://.*").required(),
        text("compression"),
        flag("verify-certificates"),
    ]]),
    route("POST /nodes/{node}/storage/{storage}/upload", ADD_FILE, Write(P::upload), &[
        HOST, STORAGE, FILE, &[text("tmpfilename").like("/var/tmp/pveupload-[0-9a-f]+")],
    ]),

    route("POST /nodes/{node}/vzdump", Login, Write(P::back_up_vms), &[BACKUP]),
    route("GET /nodes/{node}/vzdump/extractconfig", Login, Read(P::read_backed_up_config), &[HOST, VOLUME]),

    route("GET /nodes/{node}/ceph/osd", SEE_CEPH, Read(P::read_osd_tree), &[HOST]),
    route("GET /nodes/{node}/ceph/mon", SEE_CEPH, List(P::list_monitors), &[HOST]),
    route("GET /nodes/{node}/ceph/mds", SEE_CEPH, List(P::list_metadata_servers), &[HOST]),
    route("GET /nodes/{node}/ceph/cmd-safety", On("/", &["Sys.Audit"]), Read(P::read_ceph_safety), &[HOST, &[
        text("service").one_of("osd mon mds").required(),
        text("action").one_of("stop destroy").required(),
        text("id").required(),
    ]]),
    route("GET /nodes/{node}/ceph/pool", SEE_CEPH, List(P::list_ceph_pools), &[HOST]),
    route("POST /nodes/{node}/ceph/pool", On("/", &["Sys.Modify"]), Write(P::add_ceph_pool), &[HOST, CEPH_POOL]),
];
