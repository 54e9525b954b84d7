//! The routes of HA.

use super::Handler::{List, Read, Write};
use super::Need::{self, On};
use super::{AUDIT, HOST, Route, SECTION_EDIT, route, route_in_9};
use crate::proxmox::Proxmox as P;
use crate::proxmox::api::formats;
use crate::proxmox::api::schema::{Group, flag, integer, text};

const CONSOLE: Need = On("/", &["Sys.Console"]);

const COMMENT: Group = &[text("comment").longest(4096)];
const SID: Group = &[text("sid").is(formats::ha_resource_or_vmid).required()];
const RESOURCE_TYPE: Group = &[text("type").one_of("ct vm")];
const RESOURCE: Group = &[
    text("state").one_of("started stopped enabled disabled ignored"),
    integer("max_restart max_relocate").at_least(0),
    text("group").is(formats::config_id),
    flag("failback").in_9(),
];
const RULE_ID: Group = &[text("rule").is(formats::config_id).required()];
const RULE_TYPES: &str = "node-affinity resource-affinity";
const RULE: Group = &[
    text("type").one_of(RULE_TYPES).required(),
    text("affinity").one_of("positive negative"),
    text("nodes").list_of(formats::ha_node),
    flag("disable strict"),
];
const GROUP_ID: Group = &[text("group").is(formats::config_id).required()];
const GROUP: Group = &[flag("restricted nofailback")];

#[rustfmt::skip]
pub const ROUTES: &[Route] = &[
    route("GET /cluster/ha/status/current", AUDIT, Read(P::read_ha_status), &[]),
    route("GET /cluster/ha/status/manager_status", AUDIT, Read(P::read_manager_status), &[]),
    route_in_9("POST /cluster/ha/status/disarm-ha", CONSOLE, Write(P::disarm_ha), &[
        &[text("resource-mode").one_of("freeze ignore").required()],
    ]),
    route_in_9("POST /cluster/ha/status/arm-ha", CONSOLE, Write(P::arm_ha), &[]),

    route("GET /cluster/ha/resources", AUDIT, List(P::list_ha_resources), &[RESOURCE_TYPE]),
    route("POST /cluster/ha/resources", CONSOLE, Write(P::add_ha_resource), &[SID, RESOURCE, COMMENT, RESOURCE_TYPE]),
    route("GET /cluster/ha/resources/{sid}", AUDIT, Read(P::read_ha_resource), &[SID]),
    route("PUT /cluster/ha/resources/{sid}", CONSOLE, Write(P::edit_ha_resource), &[SID, RESOURCE, COMMENT, SECTION_EDIT]),
    route("DELETE /cluster/ha/resources/{sid}", CONSOLE, Write(P::remove_ha_resource), &[SID, &[flag("purge").in_9()]]),
    route("POST /cluster/ha/resources/{sid}/migrate", CONSOLE, Write(P::migrate_ha_resource), &[SID, HOST]),

    route_in_9("GET /cluster/ha/rules", AUDIT, Read(P::read_rules), &[&[text("type").one_of(RULE_TYPES), text("resource")]]),
    route_in_9("POST /cluster/ha/rules", CONSOLE, Write(P::add_rule), &[
        RULE_ID, RULE, COMMENT, &[text("resources").list_of(formats::ha_resource).required()],
    ]),
    route_in_9("GET /cluster/ha/rules/{rule}", AUDIT, Read(P::read_rule), &[RULE_ID]),
    route_in_9("PUT /cluster/ha/rules/{rule}", CONSOLE, Write(P::edit_rule), &[
        RULE_ID, RULE, COMMENT, SECTION_EDIT, &[text("resources").list_of(formats::ha_resource)],
    ]),
    route_in_9("DELETE /cluster/ha/rules/{rule}", CONSOLE, Write(P::remove_rule), &[RULE_ID]),

    route("GET /cluster/ha/groups", AUDIT, List(P::list_groups), &[]),
    route("POST /cluster/ha/groups", CONSOLE, Write(P::add_group), &[
        GROUP_ID, GROUP, COMMENT, &[text("nodes").list_of(formats::ha_node).required(), text("type").one_of("group")],
    ]),
    route("GET /cluster/ha/groups/{group}", AUDIT, Read(P::read_group), &[GROUP_ID]),
    route("PUT /cluster/ha/groups/{group}", CONSOLE, Write(P::edit_group), &[
        GROUP_ID, GROUP, COMMENT, SECTION_EDIT, &[text("nodes").list_of(formats::ha_node)],
    ]),
    route("DELETE /cluster/ha/groups/{group}", CONSOLE, Write(P::remove_group), &[GROUP_ID]),
];
