//! A person's `reboot` or `replace`, as the daemon and the commands on their own both take it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::reconcile::{self, Context, Input};
use crate::report::Report;
use chrono::TimeDelta;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{Chore, Desired, FindingKind, Order, Orders, Scope};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub chore: Chore,
    pub nodes: Vec<String>,
    /// Stands for all its nodes.
    pub cluster: Option<String>,
    pub is_agreed: bool,
    pub is_urgent: bool,
    pub cancels: bool,
}

/// All that can be given an order.
pub fn names(desired: &Desired) -> BTreeSet<&str> {
    let nodes = desired.nodes().map(|node| node.name.as_str());
    nodes.chain(plain_vms(desired)).collect()
}

fn plain_vms(desired: &Desired) -> impl Iterator<Item = &str> {
    let guests = desired.proxmox.values().flat_map(|proxmox| &proxmox.vms);
    guests.map(|guest| guest.name.as_str())
}

impl Request {
    /// Gives the nodes that it is for. One unknown name refuses them all.
    pub fn carry_into(
        &self,
        orders: &mut Orders,
        desired: &Desired,
    ) -> Result<Vec<String>, Problem> {
        let nodes = self.nodes_in(desired)?;
        if self.cancels {
            let is_named = |node: &String, order: &mut Order| {
                order.chore == self.chore && nodes.contains(node)
            };
            let cancelled = Vec::from_iter(orders.0.extract_if(.., is_named).map(|(node, _)| node));
            if cancelled.is_empty() {
                let problem = Problem::new(format!("nothing of that is waiting to {}", self.chore));
                return Err(problem.hint("`kedge status` lists what has been asked for"));
            }
            return Ok(cancelled);
        }
        for node in &nodes {
            let order = Order {
                chore: self.chore,
                instance: None,
                is_agreed: self.is_agreed,
                is_urgent: self.is_urgent,
            };
            orders.give(node, order);
        }
        Ok(nodes.into_iter().collect())
    }

    fn nodes_in(&self, desired: &Desired) -> Result<BTreeSet<String>, Problem> {
        let known = names(desired);
        if let Some(typo) = self.nodes.iter().find(|it| !known.contains(it.as_str())) {
            let problem = Problem::new(format!("the site has no node `{typo}`"));
            return Err(
                if desired.clusters.contains_key(typo) && self.chore == Chore::Reboot {
                    problem.hint(format!("for a whole cluster, give `--cluster {typo}`"))
                } else {
                    problem.suggest(typo, known)
                },
            );
        }
        let is_named =
            |name: &&str| self.chore == Chore::Reboot && self.nodes.iter().any(|it| it == name);
        if let Some(name) = plain_vms(desired).find(is_named) {
            let problem = Problem::new(format!(
                "`{name}` is a plain VM, which has nothing to drain"
            ));
            return Err(problem.hint("reboot it in Proxmox"));
        }
        let mut nodes = BTreeSet::from_iter(self.nodes.iter().cloned());
        if let Some(name) = &self.cluster {
            nodes.extend(
                desired
                    .cluster(name)?
                    .nodes
                    .iter()
                    .map(|it| it.name.clone()),
            );
        }
        Ok(nodes)
    }
}

/// The same command within this time carries on with the one that was cut short.
const RESUMABLE: TimeDelta = TimeDelta::days(1);

/// The orders of a command that runs on its own.
pub struct Batch {
    pub orders: Orders,
    pub scopes: Vec<Scope>,
    /// When the same command began, and did not end.
    pub resumed: Option<Time>,
}

impl Batch {
    /// Reads the nodes, to learn which boots or VMs the orders are for.
    pub async fn of(
        request: &Request,
        context: &Arc<Context>,
        input: &Input,
    ) -> Result<Self, Problem> {
        let mut orders = Orders::default();
        request.carry_into(&mut orders, &input.desired)?;
        let clusters = input.desired.clusters.values();
        let proxmoxes = (input.desired.proxmox.values())
            .filter(|proxmox| proxmox.vms.iter().any(|it| orders.0.contains_key(&it.name)))
            .map(|proxmox| Scope::Proxmox(proxmox.name.clone()));
        let scopes: Vec<_> = clusters
            .filter(|cluster| {
                cluster
                    .nodes
                    .iter()
                    .any(|it| orders.0.contains_key(&it.name))
            })
            .map(|cluster| Scope::Cluster(cluster.name.clone()))
            .chain(proxmoxes)
            .collect();
        let is_same = |(began, earlier): &(Time, Orders)| {
            (context.clock.now() - began).abs() < RESUMABLE
                && earlier.0.keys().eq(orders.0.keys())
                && earlier.0.values().all(|order| order.chore == request.chore)
        };
        let unfinished = context.journal.unfinished_orders().filter(is_same);
        for (node, earlier) in unfinished.iter().flat_map(|(_, earlier)| &earlier.0) {
            orders
                .0
                .get_mut(node)
                .expect("the nodes are the same")
                .instance = earlier.instance.clone();
        }
        if unfinished.is_none() {
            let mut input = input.clone();
            input.options = input.options.with_orders(&orders);
            let report = Report::of_all(&reconcile::plan(context, &input, scopes.clone()).await);
            orders.follow(&report.orders);
            if let Some((node, _)) = orders.0.iter().find(|(_, order)| order.instance.is_none()) {
                let problem = Problem::new(format!(
                    "the VM of {node} cannot be read, or is not kedge's"
                ));
                return Err(problem.hint("`kedge plan` says why"));
            }
        }
        Ok(Self {
            orders,
            scopes,
            resumed: unfinished.map(|(began, _)| began),
        })
    }

    pub fn begin(&self, context: &Context) {
        let began = self.resumed.unwrap_or(context.clock.now());
        context
            .journal
            .set_unfinished_orders(Some(&(began, self.orders.clone())));
    }

    /// Each order has been carried out, whatever else is due.
    pub fn is_spent(&self, remaining: &Report) -> bool {
        let mut open = self.orders.clone();
        open.follow(&remaining.orders);
        open.is_empty() || Self::is_done(remaining)
    }

    /// A node that cannot be read may yet have its turn.
    pub fn is_done(remaining: &Report) -> bool {
        let is_in_the_way = |kind| !matches!(kind, FindingKind::Notice | FindingKind::Degraded);
        remaining.changes.is_empty() && !remaining.findings.iter().any(|it| is_in_the_way(it.kind))
    }
}
