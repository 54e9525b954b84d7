//! Resource pools and Ceph pools. Both are made, and never changed or deleted.

use std::collections::BTreeSet;

use crate::guest::Provisioner;
use kedge_base::problem::Problem;
use kedge_model::{
    Action, CephPool, Change, Field, FindingKind, Object, Plan, ProxmoxStep, Replicas, SharedState,
    VmSpec,
};

pub fn plan(provisioner: &Provisioner, shared: &SharedState, guests: &[&VmSpec]) -> Plan {
    let mut plan = Plan::default();
    for pool in guests
        .iter()
        .filter_map(|guest| guest.pool.as_ref())
        .collect::<BTreeSet<_>>()
    {
        let object = Object::Pool(pool.clone());
        plan.targets.insert(object.clone(), String::new());
        if let Some(problem) = shared.hidden_pools.get(pool) {
            plan.unread.insert(object.clone());
            plan.find(FindingKind::Unreadable, object, problem.clone());
        } else if !provisioner.proxmox_state.has_pool(pool) {
            let fields = vec![Field::added("name", pool)];
            plan.changes.push(Change::safe(
                object,
                Action::Create,
                fields,
                Ok(ProxmoxStep::CreatePool(pool.clone()).into()),
            ));
        }
    }
    let Some(live) = &shared.ceph_pools else {
        return plan;
    };
    for (name, pool) in &provisioner.settings.ceph_pools {
        let object = Object::CephPool(name.clone());
        plan.targets.insert(object.clone(), String::new());
        match live.as_ref().map(|live| (&live.host, live.pools.get(name))) {
            Err(problem) => {
                plan.unread.insert(object.clone());
                plan.find(FindingKind::Unreadable, object, problem.clone());
            }
            Ok((host, None)) => {
                let step = ProxmoxStep::CreateCephPool {
                    host: host.clone(),
                    name: name.clone(),
                    pool: *pool,
                };
                plan.changes.push(Change::safe(
                    object,
                    Action::Create,
                    ceph_fields(pool),
                    Ok(step.into()),
                ));
            }
            Ok((_, Some(live))) if *live != pool.replicas => {
                let problem = Problem::new(format!(
                    "its size is {} and its least size {}, unlike in Git",
                    live.size, live.min_size
                ));
                plan.find(
                    FindingKind::Notice,
                    object,
                    problem.hint("changing them moves data, so kedge leaves that to you"),
                );
            }
            Ok((_, Some(_)))
                if pool.is_storage && provisioner.proxmox_state.lacks_storage(name) =>
            {
                let problem = Problem::new(format!(
                    "it is not configured as a storage, or the token lacks Datastore.Audit on /storage/{name}"
                ));
                plan.find(
                    FindingKind::Refused,
                    object,
                    problem.hint(format!("run `pvesm add rbd {name} --pool {name}`")),
                );
            }
            Ok((_, Some(_))) => {}
        }
    }
    plan
}

pub fn ceph_fields(pool: &CephPool) -> Vec<Field> {
    let Replicas { size, min_size } = pool.replicas;
    vec![
        Field::added("size", size),
        Field::added("minSize", min_size),
        Field::added("storage", pool.is_storage),
    ]
}
