//! What a Proxmox's clusters share: the SDN, pools, templates and plain VMs, and what clusters have left behind.

mod images;
mod layout;
mod orphans;
mod plain;
mod pools;
mod restart;
mod sdn;

pub use pools::ceph_fields;
pub use sdn::fields as sdn_fields;

use super::consent;
use super::guest::Yard;
use crate::model::*;

pub fn plan(desired: &Desired, settings: &Proxmox, commons: &Commons, controls: Controls) -> Plan {
    let (mut plan, yard, orders) = (Plan::default(), Yard::new(desired, settings, &commons.estate), controls.orders);
    if let Some(cluster) = &orders.release {
        super::release::of_orphan(&desired.site, cluster, &commons.estate, &mut plan);
        return plan;
    }
    // Nothing is made for a cluster that kedge only watches.
    let guests = desired.guests_on(settings).filter(|(_, policy)| !policy.observed_layers.contains(&Layer::Proxmox));
    let guests: Vec<_> = guests.map(|(guest, _)| guest).collect();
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
