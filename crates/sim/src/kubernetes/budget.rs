//! Disruption budgets, and the evictions that they allow.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::object::Object;
use super::selector::Selector;
use super::store::{BUDGETS, PODS, Store};
use super::workloads;

pub enum Refusal {
    Exhausted {
        budget: String,
        needs: u64,
        has: u64,
    },
    SeveralBudgets,
}

struct BudgetStatus {
    expected: u64,
    needs: u64,
    has: u64,
}

pub fn allows_eviction(store: &Store, pod: &Object) -> Result<(), Refusal> {
    if pod.parsed.terminating || pod.parsed.finished || pod.json["status"]["phase"] == "Pending" {
        return Ok(());
    }
    let mut budgets = store.all(BUDGETS).filter(|budget| covered_by(budget)(pod));
    let Some(budget) = budgets.next() else {
        return Ok(());
    };
    if budgets.next().is_some() {
        return Err(Refusal::SeveralBudgets);
    }
    let BudgetStatus { needs, has, .. } = budget_status(store, budget);
    let always = budget.json["spec"]["unhealthyPodEvictionPolicy"] == "AlwaysAllow";
    if has > needs || pod.parsed.ready != Some(true) && (always || has >= needs && needs > 0) {
        return Ok(());
    }
    Err(Refusal::Exhausted {
        budget: budget.name.clone(),
        needs,
        has,
    })
}

/// Keeps each budget's status true.
pub fn publish(store: &mut Store) {
    for budget in store.all(BUDGETS).cloned().collect::<Vec<_>>() {
        let BudgetStatus {
            expected,
            needs,
            has,
        } = budget_status(store, &budget);
        let status = json!({
            "observedGeneration": budget.json["metadata"]["generation"],
            "expectedPods": expected,
            "desiredHealthy": needs,
            "currentHealthy": has,
            "disruptionsAllowed": has.saturating_sub(needs),
        });
        if status != budget.json["status"] {
            store.amend(
                BUDGETS,
                &budget.namespace,
                &budget.name,
                &json!({"status": status}),
            );
        }
    }
}

fn covered_by(budget: &Object) -> impl Fn(&Object) -> bool {
    let selector = budget.json["spec"].get("selector").map(Selector::of);
    move |pod| {
        pod.namespace == budget.namespace
            && selector
                .as_ref()
                .is_some_and(|selector| selector.matches(&pod.json))
    }
}

fn budget_status(store: &Store, budget: &Object) -> BudgetStatus {
    let covers = covered_by(budget);
    let mut has = 0;
    let mut loose = 0;
    let mut scales = BTreeMap::new();
    for pod in store.all(PODS).filter(|pod| covers(pod)) {
        has += u64::from(pod.parsed.ready == Some(true) && !pod.parsed.terminating);
        match workloads::deployment_of(store, pod) {
            Some(deployment) => {
                scales.insert(&deployment.name, workloads::replicas(deployment));
            }
            None => loose += 1,
        }
    }
    let expected = loose + scales.values().sum::<u64>();
    let count = |amount: &Value| {
        let share = || {
            Some(
                (amount
                    .as_str()?
                    .strip_suffix('%')?
                    .parse::<u64>()
                    .ok()?
                    .min(100)
                    * expected)
                    .div_ceil(100),
            )
        };
        amount.as_u64().or_else(share)
    };
    let spec = &budget.json["spec"];
    let needs = count(&spec["maxUnavailable"])
        .map(|down| expected.saturating_sub(down))
        .or(count(&spec["minAvailable"]));
    BudgetStatus {
        expected,
        needs: needs.unwrap_or_default(),
        has,
    }
}
