//! The routes of the SDN.

use super::Handler::{List, Read, Write};
use super::Need::{self, Login, On};
use super::{HOST, Route, SECTION_EDIT, route, route_in_9};
use crate::proxmox::Proxmox as P;
use crate::proxmox::api::formats;
use crate::proxmox::api::schema::{Group, flag, integer, text};

const ALLOCATE: Need = On("/sdn", &["SDN.Allocate"]);
const IN_ZONE: Need = On("/sdn/zones/{zone}", &["SDN.Allocate"]);

const VIEW: Group = &[flag("pending running")];
const TOKEN: Group = &[text("lock-token").in_9()];
const RELEASE: Group = &[flag("release-lock").in_9()];
const ID: &str = "[[:alpha:]][[:alnum:]]+";
const MOST_VNI: i64 = 16_777_215;

const ZONE_ID: Group = &[
    text("zone").is(formats::zone_id).required().in_8(),
    text("zone").like(ID).longest(8).required().in_9(),
];
const ZONE_TYPES: &str = "evpn faucet qinq simple vlan vxlan";
const ZONE: Group = &[
    text("bridge controller dns ipam reversedns"),
    flag(
        "advertise-subnets bridge-disable-mac-learning disable-arp-nd-suppression exitnodes-local-routing",
    ),
    text("dhcp").one_of("dnsmasq"),
    text("dnszone").is(formats::dns_name),
    integer("dp-id mtu"),
    text("exitnodes nodes").list_of(formats::node),
    text("exitnodes-primary").is(formats::node),
    text("fabric")
        .like("[[:alnum:]][[:alnum:]-]{0,6}[[:alnum:]]?")
        .in_9(),
    text("mac").is(formats::mac),
    text("peers").list_of(formats::ip),
    text("rt-import").list_of(formats::route_target),
    integer("tag").at_least(0),
    text("vlan-protocol").one_of("802.1q 802.1ad"),
    integer("vrf-vxlan").in_8(),
    integer("vrf-vxlan").between(1, MOST_VNI).in_9(),
    integer("vxlan-port").between(1, 65536),
];

const VNET_ID: Group = &[
    text("vnet").is(formats::vnet_id).required().in_8(),
    text("vnet").like(ID).longest(8).required().in_9(),
];
const VNET: Group = &[
    integer("tag").in_8(),
    integer("tag").between(1, MOST_VNI).in_9(),
    // Upstream's class has a range from `)` to `_`, which lets most punctuation in.
    text("alias").like(r"[(-_a-z\s]*").longest(256),
    flag("isolate-ports vlanaware"),
];

const SUBNET_ID: Group = &[text("subnet").is(formats::subnet_id).required()];
const DHCP_RANGE: Group = &[
    text("start-address").required(),
    text("end-address").required(),
];
const SUBNET: Group = &[
    text("vnet").required(),
    text("gateway dhcp-dns-server").is(formats::ip),
    text("dhcp-range").fields(&[DHCP_RANGE]).repeatable(),
    text("dnszoneprefix").is(formats::dns_name),
    flag("snat"),
];

#[rustfmt::skip]
pub const ROUTES: &[Route] = &[
    route("PUT /cluster/sdn", ALLOCATE, Write(P::apply_sdn), &[TOKEN, RELEASE]),
    route_in_9("POST /cluster/sdn/lock", ALLOCATE, Write(P::lock_sdn), &[&[flag("allow-pending")]]),
    route_in_9("DELETE /cluster/sdn/lock", ALLOCATE, Write(P::unlock_sdn), &[TOKEN, &[flag("force")]]),
    route_in_9("POST /cluster/sdn/rollback", ALLOCATE, Write(P::roll_back_sdn), &[TOKEN, RELEASE]),
    route("GET /cluster/sdn/controllers", Login, List(P::list_controllers), &[
        VIEW, &[text("type").one_of("bgp evpn faucet isis")],
    ]),
    route_in_9("GET /cluster/sdn/fabrics/all", Login, Read(P::read_fabrics), &[VIEW]),
    route_in_9("GET /cluster/sdn/prefix-lists", Login, List(P::list_prefix_lists), &[VIEW, &[flag("verbose")]]),
    route_in_9("GET /cluster/sdn/route-maps/entries", Login, List(P::list_route_map_entries), &[VIEW]),

    route("GET /cluster/sdn/zones", Login, List(P::list_zones), &[VIEW, &[text("type").one_of(ZONE_TYPES)]]),
    route("POST /cluster/sdn/zones", On("/sdn/zones", &["SDN.Allocate"]), Write(P::add_zone), &[
        ZONE_ID, ZONE, TOKEN, &[text("type").is(formats::config_id).one_of(ZONE_TYPES).required()],
    ]),
    route("GET /cluster/sdn/zones/{zone}", IN_ZONE, Read(P::read_zone), &[ZONE_ID, VIEW]),
    route("PUT /cluster/sdn/zones/{zone}", IN_ZONE, Write(P::edit_zone), &[ZONE_ID, ZONE, TOKEN, SECTION_EDIT]),
    route("DELETE /cluster/sdn/zones/{zone}", IN_ZONE, Write(P::remove_zone), &[ZONE_ID, TOKEN]),
    route("GET /nodes/{node}/sdn/zones/{zone}/content", On("/sdn/zones/{zone}", &["SDN.Audit"]), List(P::list_zone_content), &[
        HOST, ZONE_ID,
    ]),

    route("GET /cluster/sdn/vnets", Login, List(P::list_vnets), &[VIEW]),
    route("POST /cluster/sdn/vnets", IN_ZONE, Write(P::add_vnet), &[
        VNET_ID, VNET, TOKEN, &[text("zone").required(), text("type").one_of("vnet")],
    ]),
    route("GET /cluster/sdn/vnets/{vnet}", Login, Read(P::read_vnet), &[VNET_ID, VIEW]),
    route("PUT /cluster/sdn/vnets/{vnet}", Login, Write(P::edit_vnet), &[VNET_ID, VNET, TOKEN, SECTION_EDIT, &[text("zone")]]),
    route("DELETE /cluster/sdn/vnets/{vnet}", Login, Write(P::remove_vnet), &[VNET_ID, TOKEN]),

    route("GET /cluster/sdn/vnets/{vnet}/subnets", Login, List(P::list_subnets), &[VNET_ID, VIEW]),
    route("POST /cluster/sdn/vnets/{vnet}/subnets", Login, Write(P::add_subnet), &[
        SUBNET_ID, SUBNET, TOKEN, &[text("type").one_of("subnet").required()],
    ]),
    route("GET /cluster/sdn/vnets/{vnet}/subnets/{subnet}", Login, Read(P::read_subnet), &[VNET_ID, SUBNET_ID, VIEW]),
    route("PUT /cluster/sdn/vnets/{vnet}/subnets/{subnet}", Login, Write(P::edit_subnet), &[
        SUBNET_ID, SUBNET, TOKEN, SECTION_EDIT,
    ]),
    route("DELETE /cluster/sdn/vnets/{vnet}/subnets/{subnet}", Login, Write(P::remove_subnet), &[VNET_ID, SUBNET_ID, TOKEN]),
];
