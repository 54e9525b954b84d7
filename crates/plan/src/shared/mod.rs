//! What a Proxmox's clusters share: the SDN, pools, templates and plain VMs, and what clusters have
//! left behind.

mod hotplug;
mod images;
mod layout;
mod old_templates;
mod orphans;
pub mod plain;
mod pools;
mod replace;
mod restart;
mod sdn;
mod seeds;

use std::collections::BTreeSet;

pub use pools::ceph_fields;
pub use sdn::{check_type as check_sdn_type, fields as sdn_fields};

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, Desired, FindingKind, Impact, Layer, Object, Plan, PlanContext,
    ProxmoxSpec, ProxmoxState, SharedState, VmId, VmSpec, Wait,
};

use crate::guest::{Provisioner, duplicates};
use crate::{consent, maintenance, queue, release};

/// Plans what one Proxmox's clusters share.
pub fn plan(
    desired: &Desired,
    settings: &ProxmoxSpec,
    shared: &SharedState,
    context: PlanContext,
) -> Plan {
    let proxmox_state = &shared.proxmox_state;
    if let Some(cluster) = &context.options.release {
        return release::of_orphan(&desired.site, cluster, proxmox_state);
    }
    let provisioner = Provisioner::new(desired, settings, proxmox_state);
    // Nothing is made for a cluster that kedge only watches.
    let guests = desired
        .guests_on(settings)
        .filter(|(_, policy)| !policy.observe_only_layers.contains(&Layer::Proxmox));
    let refused = refused_duplicates(desired, settings, proxmox_state);
    let guests: Vec<_> = guests
        .map(|(guest, _)| guest)
        .filter(|guest| !refused.contains(&guest.vmid))
        .collect();

    let mut plan = Plan::default();
    if context.options.destroy.is_none() {
        plan.append(sdn::plan(&provisioner, shared, &context));
        plan.append(pools::plan(&provisioner, shared, &guests));
        // Before the first VM, nothing that is missing can have been lost.
        let has_no_vm = guests
            .iter()
            .all(|guest| !proxmox_state.listed.contains_key(&guest.vmid));
        if has_no_vm && context.record.last_synced.is_empty() {
            for change in &mut plan.changes {
                change.cause = Cause::Commit;
            }
        }
        plan.append(images::plan(&provisioner, &guests, &context));
        let plain = plain::plan(desired, &provisioner, shared, context);
        plan.carried = plain.carried.clone();
        plan.append(plain);
        plan.append(old_templates::plan(desired, &provisioner));
        maintenance::refuse_unknown_hosts(&provisioner, &mut plan);
    }
    if context.options.restore {
        keep_only_what_is_missing(&mut plan);
    }
    plan.append(orphans::plan(
        desired,
        &settings.name,
        proxmox_state,
        &context,
    ));
    for upid in &shared.slow_tasks {
        let problem = Problem::new(format!("kedge has been waiting long for the task {upid}"));
        let hint = "see its log under its host's Task History; if it hangs, stop it there, and kedge tries again";
        plan.find(
            FindingKind::Notice,
            Object::Proxmox(settings.name.clone()),
            problem.hint(hint),
        );
    }

    consent::enforce(&mut plan, &settings.policy, &context);
    if context.options.destroy.is_none() {
        let mut sweep = seeds::sweep(&provisioner, shared, &context, &plan);
        consent::enforce(&mut sweep, &settings.policy, &context);
        plan.append(sweep);
        plan.carried.has_seeds = seeds::may_remain(&provisioner, &context);
    }
    let making = plain::being_replaced(&provisioner, shared, &context, &plan);
    replace::follow(context.options, &making, &mut plan);
    sdn::unlock_while_waiting(shared, &mut plan);
    queue::finalize(&mut plan, &context);
    plan.requeue_at = queue::requeue_at(&plan, &settings.policy, &context);
    plan.standing.trials = crate::staging::trials::abandoned(desired, proxmox_state);
    plan.layout = Some(layout::of(desired, settings, proxmox_state));
    plan
}

/// A restore builds what a new Proxmox lacks, and changes nothing that stands.
fn keep_only_what_is_missing(plan: &mut Plan) {
    let is_new = |change: &Change| {
        change.impact() == Impact::Safe
            && (change.action == Action::Create || change.object == Object::Sdn)
    };
    plan.changes.retain(is_new);
    let changes = &plan.changes;
    (plan.findings).retain(|finding| changes.iter().any(|it| it.object == finding.object));
    plan.unread.extend(plan.targets.keys().cloned());
}

/// The VMs that will not be made, and so need no template or pool.
fn refused_duplicates(
    desired: &Desired,
    settings: &ProxmoxSpec,
    proxmox_state: &ProxmoxState,
) -> BTreeSet<VmId> {
    let is_refused = |outcome| matches!(outcome, Err(Wait::Refused(_)));
    let is_unmade = |guest: &&VmSpec| !proxmox_state.listed.contains_key(&guest.vmid);
    let plain = settings.vms.iter().filter(is_unmade);
    let plain = plain.filter(|guest| {
        is_refused(duplicates::check_plain(
            &proxmox_state.marked_vms,
            &desired.site,
            guest,
        ))
    });
    let mut refused: BTreeSet<_> = plain.map(|guest| guest.vmid).collect();
    for cluster in desired.clusters_on(&settings.name) {
        for node in &cluster.nodes {
            if let Some(guest) = node.vm.as_ref().filter(is_unmade)
                && is_refused(duplicates::check_node(
                    &proxmox_state.marked_vms,
                    cluster,
                    node,
                    guest,
                ))
            {
                refused.insert(guest.vmid);
            }
        }
    }
    refused
}
