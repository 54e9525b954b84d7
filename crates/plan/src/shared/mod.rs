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
use super::guest::{Provisioner, Stop, duplicates};
use kedge_model::*;

pub fn plan(desired: &Desired, settings: &ProxmoxSpec, shared: &SharedState, context: PlanContext) -> Plan {
    let (mut plan, provisioner, options) =
        (Plan::default(), Provisioner::new(desired, settings, &shared.proxmox_state), context.options);
    if let Some(cluster) = &options.release {
        super::release::of_orphan(&desired.site, cluster, &shared.proxmox_state, &mut plan);
        return plan;
    }
    // Nothing is made for a cluster that kedge only watches.
    let guests = desired.guests_on(settings).filter(|(_, policy)| !policy.observed_layers.contains(&Layer::Proxmox));
    let refused = refused_duplicates(desired, settings, &shared.proxmox_state);
    let guests: Vec<_> = guests.map(|(guest, _)| guest).filter(|guest| !refused.contains(&guest.vmid)).collect();
    if options.restore {
        images::plan(&provisioner, &guests, &context, &mut plan);
    } else if options.destroy.is_none() {
        sdn::plan(&provisioner, shared, &context, &mut plan);
        pools::plan(&provisioner, shared, &guests, &mut plan);
        // Before the first VM, nothing that is missing can have been lost.
        if guests.iter().all(|guest| !shared.proxmox_state.listed.contains_key(&guest.vmid))
            && context.record.last_synced.is_empty()
        {
            plan.changes.iter_mut().for_each(|change| change.cause = Cause::Commit);
        }
        images::plan(&provisioner, &guests, &context, &mut plan);
        plain::plan(desired, &provisioner, shared, context, &mut plan);
    }
    orphans::plan(desired, &settings.name, &shared.proxmox_state, &context, &mut plan);
    consent::enforce(&mut plan, &settings.policy, &context);
    sdn::release_if_held_up(shared, &mut plan);
    super::conclude(&mut plan, &settings.policy, &context);
    plan.layout = Some(layout::of(desired, settings, &shared.proxmox_state));
    plan
}

/// The VMs that will not be made, and so need no template or pool.
fn refused_duplicates(desired: &Desired, settings: &ProxmoxSpec, proxmox_state: &ProxmoxState) -> BTreeSet<VmId> {
    let is_refused = |outcome| matches!(outcome, Err(Stop::Refused(_)));
    let is_unmade = |guest: &&VmSpec| !proxmox_state.listed.contains_key(&guest.vmid);
    let plain = settings.vms.iter().filter(is_unmade);
    let plain =
        plain.filter(|guest| is_refused(duplicates::check_plain(&proxmox_state.marked_vms, &desired.site, guest)));
    let mut refused: BTreeSet<_> = plain.map(|guest| guest.vmid).collect();
    for cluster in desired.clusters_on(&settings.name) {
        for node in &cluster.nodes {
            if let Some(guest) = node.vm.as_ref().filter(is_unmade)
                && is_refused(duplicates::check_node(&proxmox_state.marked_vms, cluster, node, guest))
            {
                refused.insert(guest.vmid);
            }
        }
    }
    refused
}
