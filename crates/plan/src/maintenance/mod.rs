//! Emptying the hosts that Git lists under `maintenance`, and filling them again.
//!
//! A VM that has a `destination` is migrated (`migration.rs`). Any other is shut down and kept off
//! (`power.rs`), a node only after its drain (`node_stop.rs`). What is to be undone afterwards is
//! in the VM's mark. No step here starts a VM: the usual one does, once `check_may_run_there`
//! passes.

mod destination;
mod migration;
mod node_stop;
mod power;
mod readiness;

use std::cell::OnceCell;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, CarriedState, Cause, Change, Edit, Evacuation, Field, FindingKind, LiveVm,
    MAINTENANCE_TARGET, NodeSpec, Object, Operator, Plan, PlanContext, ProxmoxState, Rule, Seen,
    VmSpec,
};
pub use node_stop::has_claimed;
pub use power::check_may_run_there;
pub use readiness::readiness;

use crate::guest::Provisioner;
use crate::ha::HaPlanner;
use crate::node::ManagedNode;
use crate::own_vms::{OwnVm, OwnVms};
use crate::view::ClusterView;

struct Maintenance<'a> {
    vms: &'a OwnVms<'a>,
    provisioner: &'a Provisioner<'a>,
    proxmox_state: &'a ProxmoxState,
    ha: &'a HaPlanner<'a>,
    /// Worked out only once a VM is to move.
    rules: OnceCell<Vec<Rule>>,
}

pub fn plan<'a>(vms: &'a OwnVms<'a>, ha: &'a HaPlanner<'a>, carried: &mut CarriedState) -> Plan {
    let maintenance = Maintenance {
        vms,
        provisioner: vms.provisioner,
        proxmox_state: vms.provisioner.proxmox_state,
        ha,
        rules: OnceCell::new(),
    };
    let mut plan = Plan::default();
    let stuck = maintenance.plan_migrations(&mut plan);
    match vms.view {
        Some(view) => maintenance.plan_node_stops(view, &stuck, &mut plan),
        None => maintenance.plan_plain_stops(&stuck, &mut plan),
    }
    for own in &vms.all {
        plan.changes.extend(maintenance.keep_off(own));
        plan.changes.extend(maintenance.record_start(own));
    }
    for guest in &vms.down_with_host {
        let host = &maintenance.proxmox_state.listed[&guest.vmid].host;
        let fields = vec![Field::new("status", Some("stopped"), "running")];
        let next = Err(Operator::HostIsListed(host.clone()).into());
        let change = Change::safe(guest.object(), Action::Start, fields, next);
        plan.changes.push(change.caused_by(Cause::Commit));
        plan.unread.insert(guest.object());
    }
    for change in plan.changes.clone() {
        plan.note_refusal(&change.object, &change.next);
    }
    maintenance.remember(carried);
    plan
}

pub fn refuse_unknown_hosts(provisioner: &Provisioner, plan: &mut Plan) {
    for host in &provisioner.settings.maintenance {
        if let Err(problem) = provisioner.proxmox_state.check_host(host) {
            let message = format!("`maintenance` lists {host}, but {}", problem.message);
            let object = Object::Proxmox(provisioner.settings.name.clone());
            plan.find(FindingKind::Refused, object, Problem { message, ..problem });
        }
    }
}

/// The VM cannot be read only because the host on which kedge has stopped it is being rebooted.
pub fn is_down_with_its_host(
    provisioner: &Provisioner,
    context: &PlanContext,
    guest: &VmSpec,
    seen: &Seen<LiveVm>,
) -> bool {
    is_unread_on_listed_host(provisioner, guest, seen)
        && context.record.carried.stopped_vms.contains(&guest.vmid)
}

fn is_unread_on_listed_host(
    provisioner: &Provisioner,
    guest: &VmSpec,
    seen: &Seen<LiveVm>,
) -> bool {
    let listed = provisioner.proxmox_state.listed.get(&guest.vmid);
    matches!(seen, Seen::Unknown(_))
        && listed.is_some_and(|listed| provisioner.is_listed(&listed.host))
}

impl ClusterView<'_> {
    pub fn is_on_listed_host(&self, node: &ManagedNode) -> bool {
        self.provisioner
            .zip(node.vm)
            .is_some_and(|(provisioner, vm)| provisioner.is_listed(&vm.host))
    }

    /// It is down, or going down, because Git says so.
    pub fn is_stopped_for_maintenance(&self, node: &ManagedNode) -> bool {
        self.is_on_listed_host(node) && node.vm.is_some_and(LiveVm::is_stopped_for_maintenance)
    }

    /// As for a plain VM. Without the journal, its Node's cordon tells the same.
    pub fn is_down_with_its_host(&self, spec: &NodeSpec) -> bool {
        let Some((provisioner, guest)) = self.provisioner.zip(spec.vm.as_ref()) else {
            return false;
        };
        let seen = &self.observed.vms[&guest.vmid];
        let is_cordoned = || {
            let mut nodes = self.kubernetes().into_iter().flat_map(|it| &it.nodes);
            nodes.any(|kube| {
                crate::members::is_host_name_of(spec, &kube.name)
                    && kube
                        .cordon_annotation
                        .as_ref()
                        .is_some_and(|cordon| cordon.target == MAINTENANCE_TARGET)
            })
        };
        is_down_with_its_host(provisioner, &self.context, guest, seen)
            || (is_unread_on_listed_host(provisioner, guest, seen) && is_cordoned())
    }
}

impl Maintenance<'_> {
    fn is_on_listed_host(&self, own: &OwnVm) -> bool {
        self.provisioner.is_listed(&own.vm.host)
    }

    /// It has come to a host that had been emptied already.
    fn has_strayed(&self, own: &OwnVm) -> bool {
        let emptied = &self.vms.context.record.carried.emptied_hosts;
        self.is_on_listed_host(own) && emptied.contains(&own.vm.host)
    }

    /// The one in its mark, or else the one to begin with.
    fn record(&self, own: &OwnVm) -> Evacuation {
        own.vm.evacuation().cloned().unwrap_or_else(|| Evacuation {
            from: own.vm.host.clone(),
            generation: own.vm.generation().map(String::from),
            was_unhealthy: self.vms.health(own).is_err(),
            ..Evacuation::default()
        })
    }

    fn remember(&self, carried: &mut CarriedState) {
        let vms = self.vms;
        let stopped = vms
            .all
            .iter()
            .map(|own| own.vm)
            .filter(|vm| vm.is_stopped_for_maintenance());
        let down = vms.down_with_host.iter().map(|guest| guest.vmid);
        carried.stopped_vms = stopped.map(|vm| vm.vmid).chain(down).collect();

        let is_empty = |host: &String| {
            self.ha.vms.keys().all(|vmid| {
                let listed = self.proxmox_state.listed.get(vmid);
                listed.is_none_or(|it| it.host != *host) || carried.stopped_vms.contains(vmid)
            })
        };
        let emptied = &vms.context.record.carried.emptied_hosts;
        let listed = self.provisioner.settings.maintenance.iter();
        carried.emptied_hosts = listed
            .filter(|host| emptied.contains(*host) || is_empty(host))
            .cloned()
            .collect();
    }
}

fn write(own: &OwnVm, record: Option<Evacuation>) -> Edit {
    own.edit(
        |mark| mark.evacuation = record.clone(),
        |mark| mark.evacuation = record.clone(),
    )
}
