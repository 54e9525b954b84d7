//! Every route, with its parameters and the privilege that it needs. Handlers check further
//! privileges.

mod cluster;
mod ha;
mod hosts;
mod sdn;
mod vms;

use super::schema::{Group, Table, integer, text};
use super::{Call, Reply, Rows, formats};
use crate::Pve;
use crate::proxmox::Proxmox;

pub static ROUTES: [&[Route]; 5] = [
    vms::ROUTES,
    cluster::ROUTES,
    hosts::ROUTES,
    ha::ROUTES,
    sdn::ROUTES,
];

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
    /// Any of these privileges on a path, in which `{name}` stands for a parameter.
    On(&'static str, &'static [&'static str]),
}

#[derive(Clone, Copy)]
pub enum Handler {
    Read(fn(&Proxmox, &Call) -> Reply),
    /// Gives `data` together with what stands beside it.
    Whole(fn(&Proxmox, &Call) -> Reply),
    /// Its rows come in no fixed order.
    List(fn(&Proxmox, &Call) -> Rows),
    /// Its rows are cut by `start` and `limit`.
    Page(fn(&Proxmox, &Call) -> Rows),
    Write(fn(&mut Proxmox, &Call) -> Reply),
}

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

const AUDIT: Need = Need::On("/", &["Sys.Audit"]);

const HOST: Group = &[text("node").is(formats::node).required()];
const VMID: Group = &[integer("vmid").is(formats::vmid).required()];
const ANY_VM: Group = &[integer("vmid").is(formats::vmid)];
const SECTION_EDIT: Group = &[
    text("delete").list_of(formats::config_id).longest(4096),
    text("digest").longest(64),
];
