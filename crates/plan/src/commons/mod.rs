//! What a Proxmox's clusters share: the SDN, pools, templates and plain VMs, and what clusters have left behind.

mod images;
mod layout;
mod orphans;
pub mod plain;
mod pools;
mod restart;
mod sdn;

use std::collections::BTreeSet;

pub use pools::ceph_fields;
pub use sdn::{check_type as check_sdn_type, fields as sdn_fields};

use super::consent;
use super::guest::{Stop, Yard, twins};
use kedge_model::*;

pub fn plan(desired: &Desired, settings: &Proxmox, commons: &Commons, controls: Controls) -> Plan {
    let (mut plan, yard, orders) = (Plan::default(), Yard::new(desired, settings, &commons.estate), controls.orders);
    if let Some(cluster) = &orders.release {
        super::release::of_orphan(&desired.site, cluster, &commons.estate, &mut plan);
        return plan;
    }
    // Nothing is made for a cluster that kedge only watches.
    let guests = desired.guests_on(settings).filter(|(_, policy)| !policy.observed_layers.contains(&Layer::Proxmox));
    let refused = refused_twins(desired, settings, &commons.estate);
    let guests: Vec<_> = guests.map(|(guest, _)| guest).filter(|guest| !refused.contains(&guest.vmid)).collect();
    if orders.restore {
        images::plan(&yard, &guests, &controls, &mut plan);
    } else if orders.destroy.is_none() {
        sdn::plan(&yard, commons, &controls, &mut plan);
        pools::plan(&yard, commons, &guests, &mut plan);
        // Before the first VM, nothing that is missing can have been lost.
        if guests.iter().all(|guest| !commons.estate.listed.contains_key(&guest.vmid))
            && controls.record.settled.is_empty()
        {
            plan.changes.iter_mut().for_each(|change| change.cause = Cause::Commit);
        }
        images::plan(&yard, &guests, &controls, &mut plan);
        plain::plan(desired, &yard, commons, controls, &mut plan);
    }
    orphans::plan(desired, &settings.name, &commons.estate, &controls, &mut plan);
    consent::enforce(&mut plan, &settings.policy, &controls);
    sdn::release_if_held_up(commons, &mut plan);
    super::conclude(&mut plan, &settings.policy, &controls);
    plan.layout = Some(layout::of(desired, settings, &commons.estate));
    plan
}

/// The VMs that will not be made, and so need no template or pool.
fn refused_twins(desired: &Desired, settings: &Proxmox, estate: &Estate) -> BTreeSet<VmId> {
    let is_refused = |outcome| matches!(outcome, Err(Stop::Refused(_)));
    let is_unmade = |guest: &&Guest| !estate.listed.contains_key(&guest.vmid);
    let plain = settings.vms.iter().filter(is_unmade);
    let plain = plain.filter(|guest| is_refused(twins::check_plain(&estate.holders, &desired.site, guest)));
    let mut refused: BTreeSet<_> = plain.map(|guest| guest.vmid).collect();
    for cluster in desired.clusters_on(&settings.name) {
        for node in &cluster.nodes {
            if let Some(guest) = node.vm.as_ref().filter(is_unmade)
                && is_refused(twins::check_node(&estate.holders, cluster, node, guest))
            {
                refused.insert(guest.vmid);
            }
        }
    }
    refused
}
