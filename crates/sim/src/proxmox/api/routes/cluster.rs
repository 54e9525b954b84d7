//! The routes of the cluster as a whole: its state, access, pools and mappings.

use super::Handler::{List, Read, Write};
use super::Need::{self, Login, On};
use super::{ANY_VM, AUDIT, Route, SECTION_EDIT, route};
use crate::proxmox::Proxmox as P;
use crate::proxmox::api::formats;
use crate::proxmox::api::schema::{Group, flag, integer, text};

const EDIT_ROLES: Need = On("/access", &["Sys.Modify"]);
const ROLE: Group = &[text("roleid").is(formats::role_id).required()];
const GRANT: Group = &[
    text("path").required(),
    text("roles").list_of(formats::role_id).required(),
    text("users groups tokens"),
    flag("propagate delete"),
];

const ALLOCATE_POOL: Need = On("/pool/{poolid}", &["Pool.Allocate"]);
const POOL: Group = &[text("poolid").is(formats::pool_id).required()];
const MEMBER_TYPES: &str = "qemu lxc storage";
const POOL_EDIT: Group = &[
    text("comment"),
    text("vms").list_of(formats::vmid),
    text("storage").list_of(formats::storage_id),
    flag("delete allow-move"),
];

const EDIT_USB: Need = On("/mapping/usb", &["Mapping.Modify"]);
const CHECK_HOST: Group = &[text("check-node").is(formats::node)];
const USB_ID: Group = &[text("id").is(formats::config_id).required()];
const USB_DEVICE: Group = &[
    text("node").is(formats::node).required(),
    text("id")
        .like("[[:xdigit:]]{4}:[[:xdigit:]]{4}")
        .required(),
    text("path").like(r"\d+-\d+(\.\d+)*"),
    text("description").longest(4096),
];
const USB: Group = &[
    text("map").fields(&[USB_DEVICE]).repeatable().required(),
    text("description").longest(4096),
];

#[rustfmt::skip]
pub const ROUTES: &[Route] = &[
    route("GET /version", Login, Read(P::read_version), &[]),
    route("GET /cluster/status", AUDIT, List(P::list_cluster_status), &[]),
    route("GET /cluster/resources", Login, List(P::list_resources), &[&[text("type").one_of("vm storage node sdn")]]),
    route("GET /cluster/nextid", Login, Read(P::read_next_id), &[ANY_VM]),
    route("GET /cluster/tasks", Login, List(P::list_cluster_tasks), &[]),
    route("GET /cluster/log", Login, Read(P::read_cluster_log), &[&[integer("max").at_least(1)]]),

    route("GET /access/permissions", Login, Read(P::read_permissions), &[&[
        text("path"),
        text("userid").like(r"[^\s:/]+@[[:alpha:]][\w.-]+(![[:alpha:]][\w.-]+)?"),
    ]]),
    route("GET /access/roles", Login, List(P::list_roles), &[]),
    route("POST /access/roles", EDIT_ROLES, Write(P::add_role), &[ROLE, &[text("privs")]]),
    route("PUT /access/roles/{roleid}", EDIT_ROLES, Write(P::edit_role), &[
        ROLE, &[text("privs"), flag("append").needs("privs")],
    ]),
    route("DELETE /access/roles/{roleid}", EDIT_ROLES, Write(P::remove_role), &[ROLE]),
    route("GET /access/acl", Login, List(P::list_grants), &[]),
    route("PUT /access/acl", Login, Write(P::edit_grants), &[GRANT]),

    route("GET /pools", Login, List(P::list_pools), &[
        &[text("poolid").is(formats::pool_id), text("type").one_of(MEMBER_TYPES).needs("poolid")],
    ]),
    route("POST /pools", ALLOCATE_POOL, Write(P::add_pool), &[POOL, &[text("comment")]]),
    route("PUT /pools", ALLOCATE_POOL, Write(P::edit_pool), &[POOL, POOL_EDIT]),
    route("DELETE /pools", ALLOCATE_POOL, Write(P::remove_pool), &[POOL]),
    route("GET /pools/{poolid}", On("/pool/{poolid}", &["Pool.Audit"]), Read(P::read_pool), &[
        POOL, &[text("type").one_of(MEMBER_TYPES)],
    ]),
    route("PUT /pools/{poolid}", ALLOCATE_POOL, Write(P::edit_pool), &[POOL, POOL_EDIT]),
    route("DELETE /pools/{poolid}", ALLOCATE_POOL, Write(P::remove_pool), &[POOL]),

    route("GET /cluster/mapping/pci", Login, List(P::list_pci_mappings), &[CHECK_HOST]),
    route("GET /cluster/mapping/usb", Login, List(P::list_usb_mappings), &[CHECK_HOST]),
    route("POST /cluster/mapping/usb", EDIT_USB, Write(P::add_usb_mapping), &[USB_ID, USB]),
    route("GET /cluster/mapping/usb/{id}", Login, Read(P::read_usb_mapping), &[USB_ID]),
    route("PUT /cluster/mapping/usb/{id}", On("/mapping/usb/{id}", &["Mapping.Modify"]), Write(P::edit_usb_mapping), &[
        USB_ID, USB, SECTION_EDIT,
    ]),
    route("DELETE /cluster/mapping/usb/{id}", EDIT_USB, Write(P::remove_usb_mapping), &[USB_ID]),
];
